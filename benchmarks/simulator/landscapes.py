"""Pairs of a main loss and a term, with their gradients, for many problems side by side.

Parameters and coefficients have the shape (parameters, problems). Each term is to be pushed down.
"""

from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    """A landscape's random coefficients."""

    a: np.ndarray  # the main loss's positive weights on each parameter
    b: np.ndarray  # and the term's
    best: np.ndarray  # where the main loss wants the parameters
    start: np.ndarray  # where training begins


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def _softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _square(x, s):
    away = x - s.best
    return s.a * away * away / 2, s.a * away


def _robust(x, s):
    away = x - s.best
    root = np.sqrt(away * away + 0.05)
    return s.a * root, s.a * away / root


def _margin(x, s):
    """A classifier's loss, whose gradient fades and never vanishes."""
    wrong = -3 * x * s.best
    return s.a * _softplus(wrong), -3 * s.a * s.best * _sigmoid(wrong)


def _reward(x, s):
    """A policy's reward with an entropy bonus. It saturates, so overshoot is slow to undo."""
    p, gain = _sigmoid(2 * x), s.a * s.best
    return 0.1 * (2 * x * p - _softplus(2 * x)) - gain * p, (0.2 * x - gain) * 2 * p * (1 - p)


def _stay(x, s):
    """Fine-tuning from the main loss's own minimum."""
    away = x - s.start
    return s.a * away * away / 2, s.a * away


def _norm(x, s):
    return s.b * x * x / 2, s.b * x


def _sparsity(x, s):
    root = np.sqrt(x * x + 0.003)
    return s.b * root, s.b * x / root


def _drift(x, s):
    """Like a KL to the first model: 0, with no gradient, at the start."""
    away = x - s.start
    return s.b * away * away / 2, s.b * away


def _kl(x, s):
    p, away = _sigmoid(2 * x), 2 * (x - s.start)
    kl = p * away - _softplus(2 * x) + _softplus(2 * s.start)
    return s.b * kl, s.b * 2 * p * (1 - p) * away


def _negative_entropy(x, s):
    p = _sigmoid(2 * x)
    return s.b * (2 * x * p - _softplus(2 * x)), s.b * 4 * x * p * (1 - p)


def _cost(x, s):
    p = _sigmoid(2 * x)
    return s.b * p, s.b * 2 * p * (1 - p)


def _linear(x, s):
    return s.b * x, s.b


def _residual(x, s):
    """A second fit that nearly agrees with the first, so it falls by orders of magnitude."""
    away = x - s.best - 0.3 * np.sign(s.start)
    return s.b * away * away / 2, s.b * away


def _forgetting(x, s):
    """Minus a loss that starts low and has no ceiling."""
    logit = 3 * (x - s.start) - 2.5
    return -s.b * _softplus(logit), -3 * s.b * _sigmoid(logit)


def _spread(x, s):
    """Minus a norm, which runs away under too much weight."""
    return -s.a * x * x / 2, -s.a * x


LANDSCAPES = [
    (_square, _norm),
    (_square, _sparsity),
    (_square, _linear),
    (_square, _residual),
    (_robust, _residual),
    (_robust, _drift),
    (_robust, _cost),
    (_margin, _norm),
    (_margin, _sparsity),
    (_margin, _negative_entropy),
    (_margin, _cost),
    (_reward, _kl),
    (_reward, _cost),
    (_reward, _negative_entropy),
    (_stay, _forgetting),
    (_stay, _norm),
    (_square, _spread),
]
# A user would state these as positive terms, to be pulled up.
NEGATED = np.array([term in (_negative_entropy, _forgetting, _spread) for _, term in LANDSCAPES])


def evaluate(x: np.ndarray, shape: Shape, kind: np.ndarray) -> np.ndarray:
    """Each parameter's part of (main loss, its gradient, term, its gradient). `kind` is sorted."""
    result = np.empty((4, *x.shape), x.dtype)
    ends = np.searchsorted(kind, np.arange(len(LANDSCAPES) + 1))
    for (main, term), begin, end in zip(LANDSCAPES, ends, ends[1:], strict=False):
        if begin < end:
            part, coefficients = x[:, begin:end], Shape(*(c[:, begin:end] for c in shape))
            result[:2, :, begin:end] = main(part, coefficients)
            result[2:, :, begin:end] = term(part, coefficients)
    return result

"""Terms that answer a `Controller`'s coefficient, which starts up to 30 times too high or too low.

The right coefficient and the target are both 1. Only the measurements are seen.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import numpy as np

from setpoint.objective.law import Constants, Observation

from .loop import new_law

POWER, SATURATING, DRIFTING, WANDERING = range(4)
POLICIES, END = [0.02, 0.03, 0.05], 1  # learning rates, and the token that ends a text
BANDITS = [(rate, first) for rate in (0.01, 0.03, 0.1, 0.15) for first in (0.1, 1.0)]


class Exact(NamedTuple):
    """A value without noise that tends to ((knee + 1) / (knee + weight)) ** power."""

    first: float
    power: float
    knee: float = 0.5
    lag: int = 1
    judged: range = range(500, 600)
    tolerance: float = 0.05


EXACT = [
    *(Exact(w, power, judged=range(600)) for w, power in product((0.99, 1, 1.01), (0.5, 1, 2))),
    *(Exact(first, power) for first, power in product((0.1, 0.5, 10), (0.5, 1, 2, 4))),
    *(
        Exact(first, *response, lag, range(95, 100), 0.07)
        for first, response, lag in product(
            (30, 1 / 30), [(0.5, 0), (1, 0), (2, 0), (1, 1)], (1, 5)
        )
    ),
]


@np.errstate(all="ignore")
def shortfalls(constants: Constants, copies: int, count: int, steps: int, seed: int) -> np.ndarray:
    """Each plant's late miss in tolerances of 10%, `copies` times in a row."""
    rng = np.random.default_rng(seed)

    def between(low, high):
        return np.exp(rng.uniform(np.log(low), np.log(high), count)).repeat(copies)

    def sometimes(chance):
        return (rng.random(count) < chance).repeat(copies)

    kind = rng.integers(4 if steps > 100 else 3, size=count).repeat(copies)
    elasticity, knee = between(0.3, 2), between(0.05, 2)
    lag = np.where(sometimes(0.3) & (kind < DRIFTING), 1, between(steps / 70, steps / 8))
    noise = sometimes(0.6) * between(0.02, 0.25)
    first = np.where(sometimes(0.6), np.where(sometimes(0.5), 30, 1 / 30), between(0.1, 10))
    side = np.where(sometimes(0.2), 0.0, 1.0)
    law = new_law(side, constants, first, has_loss=False)

    def settled(weight):
        saturating = ((knee + 1) / np.maximum(knee + weight, knee / 2)) ** elasticity
        return np.where(kind == POWER, np.maximum(weight, 1e-4) ** -elasticity, saturating)

    value = np.where(sometimes(0.5) | (kind == DRIFTING), 0.01, settled(first))
    late, peak, right = [], first, 1.0
    for step in range(steps):
        weight = law.weight
        # A KL in fine-tuning: the reward pushes it up, and the penalty back in proportion.
        drifted = value * np.exp((np.maximum(value, 0.05) ** -0.5 - weight).clip(-lag, lag) / lag)
        # A policy's cost: it moves by the imbalance, and by chance.
        right = right * np.exp(0.03 * rng.standard_normal(count).repeat(copies))
        chance = 0.05 * rng.standard_normal(count).repeat(copies)
        wandered = value * np.exp(np.tanh(right * value**-0.2 - weight) / 12 + chance)
        followed = value + (settled(weight) - value) / lag
        value = np.choose(kind, [followed, followed, drifted, wandered.clip(0.05, 5)])
        measured = value * (1 + noise * rng.standard_normal(count).repeat(copies))
        law.update(Observation(measured, np.ones(len(side)), measured, np.nan))
        peak = np.maximum(peak, weight)
        if step >= 0.9 * steps:
            is_plain = (lag < steps / 20) & (noise < 0.05) & (kind != WANDERING)
            late.append((value - 1, abs(value - 1) * (kind != WANDERING), (weight - 1) * is_plain))
    harm = np.log(peak / np.maximum(first, 1)) / np.log(20)  # 20 times too much counts as a miss
    return np.nan_to_num(np.maximum(abs(np.mean(late, 0)).max(0) / 0.1, harm), nan=1e3, posinf=1e3)


def bandit_shortfalls(constants: Constants, copies: int, seed: int) -> np.ndarray:
    """A softmax policy under Adam, with a limit of 0.8 on its cost. Misses are in units of 4%."""
    rng, reward, cost = np.random.default_rng(seed), np.array([0, 0.7, 1]), np.array([0, 1, 3.0])
    rate, first = np.repeat(BANDITS, copies, 0).T
    law = new_law(np.ones(len(rate)), constants, first, has_loss=False)
    logits, velocity, square, misses = np.zeros((len(rate), 3)), 0.0, 0.0, []
    for step in range(1, 401):
        policy = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        gain = reward - law.weight[:, None] * cost - 0.2 * np.log(policy)
        gradient = policy * (gain - (policy * gain).sum(1, keepdims=True))
        gradient += 0.005 * rng.standard_normal(3)
        velocity, square = 0.9 * velocity + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        logits += rate[:, None] * velocity / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
        value = policy @ cost / 0.8
        measured = value + 0.035 * rng.standard_normal()
        law.update(Observation(measured, np.ones(len(rate)), measured, np.nan))
        misses.append(abs(value - 1))
    return np.mean(misses[-150:], 0) / 0.04


def exact_shortfalls(constants: Constants, copies: int) -> np.ndarray:
    """The worst miss of each of `EXACT`, in its tolerances."""
    rows = [(*x[:4], x.judged.start, x.judged.stop, x.tolerance) for x in EXACT]
    first, power, knee, lag, start, stop, tolerance = np.repeat(rows, copies, 0).T
    law, worst = new_law(np.ones(len(first)), constants, first, has_loss=False), 0.0
    value = ((knee + 1) / (knee + first)) ** power
    for step in range(600):
        value = value + (((knee + 1) / (knee + law.weight)) ** power - value) / lag
        law.update(Observation(value, np.ones(len(first)), value, np.nan))
        worst = np.maximum(worst, abs(value - 1) * (start <= step) * (step < stop))
    return worst / tolerance


def language_shortfalls(constants: Constants, copies: int, seed: int) -> np.ndarray:
    """A policy over ten tokens under a KL budget and a length limit, which pull against each other.

    Its gradient is normalised, as in GRPO, and Adam bounds its pace, so a weight can wind up while
    its gap closes. Misses are in tolerances of 10%, for each learning rate in `POLICIES`.
    """
    rng, rate = np.random.default_rng(seed), np.repeat(POLICIES, copies)[:, None]
    laws = [new_law(np.ones(len(rate)), constants, first, has_loss=False) for first in (0.1, 0.05)]
    logits = np.tile(0.5 * rng.standard_normal(10) - 0.5 * (np.arange(10) == END), (len(rate), 1))
    reference, velocity, square, late = logits - _log_sum_exp(logits), 0.0, 0.0, []
    for step in range(1, 401):
        log_policy = logits - _log_sum_exp(logits)
        policy, draws = np.exp(log_policy), rng.random((64, 8, 1))
        tokens = (draws > policy.cumsum(1)[:, None, None, :-1]).sum(-1)
        is_counted = (tokens == END).cumsum(-1) <= (tokens == END)
        counts = ((tokens[..., None] == np.arange(10)) & is_counted[..., None]).sum(2)
        lengths, log_ratio = counts.sum(2), log_policy - reference
        reward = counts @ np.arange(10) / 20 - laws[1].weight[:, None] * lengths
        advantage = (reward - reward.mean(1, keepdims=True)) / (reward.std(1, keepdims=True) + 1e-4)
        score = counts - lengths[..., None] * policy[:, None]
        gradient = (advantage[..., None] * score).sum(1) / lengths.sum(1, keepdims=True)
        kl = (policy * log_ratio).sum(1, keepdims=True)
        gradient -= laws[0].weight[:, None] * policy * (log_ratio - kl)
        gradient /= np.maximum(np.linalg.norm(gradient, axis=1, keepdims=True), 1)
        velocity, square = 0.9 * velocity + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        logits += rate * velocity / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
        sampled_kl = (counts.sum(1) * log_ratio).sum(1) / lengths.sum(1)
        values = sampled_kl / 0.3, lengths.mean(1) / 5
        for law, value in zip(laws, values, strict=True):
            law.update(Observation(value, np.ones(len(rate)), value, np.nan))
        late += [values] * (step > 320)
    return abs(np.mean(late, 0) - 1).max(0) / 0.1


def _log_sum_exp(logits: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(logits, 1, keepdims=True)

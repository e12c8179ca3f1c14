"""What the rules for a group of terms share."""

import numpy as np

from setpoint.objective.rules._rule import Array, Rule

WIDEST = 60.0  # the largest log-ratio of two weights: float32 can still tell the smaller from 0
# A weight while its term's units are unknown. Even two steps at full weight can inflate the second
# moments of the model's Adam for thousands of steps.
WAITING = 1e-8


class GroupRule(Rule):
    """A rule for a tuple of terms.

    The published formulas take ratios or logarithms of the losses, so only a positive, finite loss
    is a measurement.
    """

    takes_one = False


def softmax(logits: Array, total: float) -> Array:
    """Positive numbers in proportion to `exp(logits)` that add up to `total`."""
    top = logits.max()
    shares = np.exp(np.where(logits == top, 0.0, np.maximum(logits - top, -WIDEST)))
    return total / shares.sum() * shares


def rate_weights(new: Array, old: Array, temperature: float) -> Array:
    """`N * softmax(new / old / temperature)`. A term that lacks either loss counts as unchanged."""
    rates = new / old
    return softmax(np.where(np.isnan(rates), 1.0, rates) / temperature, len(rates))

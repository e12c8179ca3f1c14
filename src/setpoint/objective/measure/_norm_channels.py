"""How gradient measurements are laid out in the accumulator, from its channel `GRADIENTS` on."""

import numpy as np

from setpoint.objective.measure import _count_sketch
from setpoint.objective.rules._rule import Array

TERM_SQUARE, MAIN_SQUARE, PARAMETER_SUM, NORMS = range(4)
SKETCHES = 2 * _count_sketch.CHANNELS  # the term's and the main loss's, if a rule may need them


def gradient_norms(means: Array, sketches: Array) -> tuple[Array, Array, Array] | None:
    """The pooled term_norm, main_norm and parameter_sum, or None if nothing was measured."""
    if np.isnan(means).all():
        return None
    squares = means[:PARAMETER_SUM].copy()
    if sketches.size:
        uncancelled = _count_sketch.uncancelled(sketches.reshape(2, _count_sketch.CHANNELS, -1))
        squares[:, : uncancelled.shape[1]] *= uncancelled
    term_norm, main_norm = np.sqrt(squares)
    return term_norm, main_norm, means[PARAMETER_SUM]

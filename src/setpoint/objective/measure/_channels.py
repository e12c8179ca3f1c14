"""How gradient measurements are laid out in the meter, from its channel `GRADIENTS` on."""

import numpy as np

from setpoint.objective.measure import _sketch
from setpoint.objective.rules._rule import Array

# From SKETCHES on there are two sketches, the term's and the main loss's, if a rule may need them.
TERM_SQUARE, MAIN_SQUARE, PARAMETER_SUM, SKETCHES = range(4)


def gradient_channels(with_sketches: bool) -> int:
    return SKETCHES + 2 * _sketch.CHANNELS * with_sketches


def gradient_norms(means: Array) -> tuple[Array, Array, Array] | None:
    """The pooled term_norm, main_norm and parameter_sum, or None if nothing was measured."""
    if np.isnan(means[:SKETCHES]).all():
        return None
    squares = means[:PARAMETER_SUM]
    if len(means) > SKETCHES:
        squares = squares * _sketch.uncancelled(means[SKETCHES:].reshape(2, _sketch.CHANNELS, -1))
    term_norm, main_norm = np.sqrt(squares)
    return term_norm, main_norm, means[PARAMETER_SUM]

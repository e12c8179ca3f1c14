"""What goes into the law, and what it says of itself."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Cause = Literal["max_weight", "gradient", "stability", "no gradient", "standstill"]


class Observation(NamedTuple):
    """One step's measurements, with an element for each goal. NaN means not measured.

    Attributes:
        value: What the target refers to.
        target: Where it should be.
        loss: What the weight multiplies, which may have other units than `value`.
        main: The weighted sum of the main terms.
        term_norm: The norm of the loss's gradient, or 0 if it certainly has none.
        main_norm: The norm of the main terms' gradient, at the parameters that the loss reaches.
        parameter_sum: A checksum of those parameters.
    """

    value: Array
    target: Array
    loss: Array
    main: Array | float
    term_norm: Array | None = None
    main_norm: Array | None = None
    parameter_sum: Array | None = None


class Period(NamedTuple):
    """The steps since the last retuning, as every stage sees them."""

    measurements: Array
    error: Array  # the filter's, at the end
    target: Array
    standing: Array  # the main loss, from 0 at its lowest so far to 1 at its highest
    weight: Array
    integral: Array  # the weight without its proportional part
    presence: Array | float = 1.0  # the share of the steps on which the weight has a loss to act on
    restraint: Array | float = 1.0  # divides the limit while the run is in its first descent
    is_collapsing: Mask | bool = False  # the term is losing its gradient before it has moved
    min_weight: Array | float = 0.0

    def is_acting(self) -> Mask:
        """Whether the weight is off its floor, where a slack bound rests and learns nothing."""
        return abs(self.weight) > self.min_weight


class Condition(NamedTuple):
    """What holds a missed goal's weight back, if anything, and for about how many steps it has."""

    limit: Cause | None
    steps_at_limit: float

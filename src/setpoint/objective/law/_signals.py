"""What goes into the law, and what its stages hand on. Arrays have an element for each goal."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]


class Observation(NamedTuple):
    """One step's measurements. NaN means not measured.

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


class Filtered(NamedTuple):
    """What the filter makes of a measurement. A term's "size" is its scale plus its gap."""

    steps: Array  # since the last measurement, or 0 if this step has none
    is_first: Mask
    error: Array  # asinh(gap / scale): relative near the target, and logarithmic far from it
    surprise: Array  # the measurement's distance from the filtered gap, in sizes
    noise: Array  # the root mean square of the earlier surprises

"""Checks of what a goal takes for each element of its term."""

import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from setpoint._validate import as_finite

Shape = tuple[int, ...]
PerElement = float | NDArray[np.float64]


def has_elements(value: object) -> bool:
    """Whether `value` is a list, or a tensor or array with at least one axis."""
    return isinstance(value, tuple | list) or (
        isinstance(value, Tensor | np.ndarray) and value.ndim > 0
    )


def as_array(value: Any, argument: str) -> NDArray[np.float64]:
    """A copy of a tensor, an array or a list of real numbers, in float64 on the host."""
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # ragged, or a list of live tensors
        array = np.array(None)
    if array.dtype.kind not in "fiu" or not array.size:
        raise TypeError(
            f"{argument} must hold numbers, got {reprlib.repr(value)}. Pass a number or a tensor."
        )
    return array.astype(float)


def per_element(
    value: Any, argument: str, shape: Shape, check: Callable[[Any, str], float] = as_finite
) -> PerElement:
    """One number for all elements, or an array of `shape`. `check` must accept an interval."""
    if not has_elements(value):
        return check(value, argument)
    array = as_array(value, argument)
    if not shape and array.size == 1:
        return check(array, argument)
    if array.shape != shape:
        wanted = f"a number or have the goal's shape {shape}" if shape else "a single number"
        raise ValueError(
            f"{argument} must be {wanted}, got shape {array.shape}. Pass one number, or one for "
            "each element of a goal that has that shape=."
        )
    for extreme in (array.min(), array.max()):
        check(extreme.item(), argument)
    return array

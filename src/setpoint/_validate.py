"""Checks of the numbers and choices that users pass. Each returns the value to use.

A boolean is never a number. NumPy scalars and one-element tensors become Python numbers.
"""

import math
import reprlib
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, TypeVar

T = TypeVar("T")


def as_float(value: Any, argument: str) -> float:
    """A real number, or a tensor or array of one element, as a float. It may be NaN."""
    if type(value) is float:
        return value
    if type(value) is int:
        return float(value)
    if hasattr(value, "shape") and hasattr(value, "item") and not isinstance(value, type):
        if math.prod(value.shape) != 1:
            raise ValueError(
                f"`{argument}` must be a single number, but got shape {tuple(value.shape)}. "
                "Reduce it first, for example with `.mean()`."
            )
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(
            f"`{argument}` must be a number, but got {reprlib.repr(value)}. "
            "Pass a float or a tensor of one element."
        )
    return float(value)


def as_finite(value: Any, argument: str) -> float:
    """Like `as_float`, and refuse NaN and infinity."""
    number = as_float(value, argument)
    # `math.isfinite` cannot be compiled for a number that changes between calls.
    if not -math.inf < number < math.inf:
        raise ValueError(f"`{argument}` must be finite, but got {number}. Pass a finite number.")
    return number


def positive_number(value: Any, argument: str) -> float:
    """A finite setting above 0."""
    number = _setting(value, argument)
    if number <= 0:
        raise ValueError(f"{argument} must be positive, got {value!r}. Pass a number above 0.")
    return number


def non_negative_number(value: Any, argument: str) -> float:
    """A finite setting of 0 or more."""
    number = _setting(value, argument)
    if number < 0:
        raise ValueError(f"{argument} must not be negative, got {value!r}. Pass 0 or more.")
    return number


def unit_interval(value: Any, argument: str, *, zero: bool = True, one: bool = True) -> float:
    """A setting from 0 to 1. `zero` and `one` say whether each end is allowed."""
    number = _setting(value, argument)
    if not (0 < number < 1 or (zero and number == 0) or (one and number == 1)):
        interval = f"{'[' if zero else '('}0, 1{']' if one else ')'}"
        raise ValueError(
            f"{argument} must be in {interval}, got {value!r}. Pass a number in that range."
        )
    return number


def in_range(value: Any, argument: str, low: float, high: float = math.inf) -> float:
    """A number from `low` to `high`, ends included, for bounds that other arguments set."""
    number = as_float(value, argument)
    if not low <= number <= high:
        allowed = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"`{argument}` must be {allowed}, but got {number:g}. Pass such a number.")
    return number


def whole_number(value: Any, argument: str, *, least: int | None = None) -> int:
    """An integer, of `least` or more if that is given."""
    is_whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not is_whole or (least is not None and value < least):
        remedy = "Pass an int." if least is None else f"Pass an int of {least} or more."
        raise ValueError(f"{argument} must be a whole number, got {reprlib.repr(value)}. {remedy}")
    return int(value)


def one_of(value: T, argument: str, choices: Collection[Any]) -> T:
    """One of a few names, or None where `choices` has it."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{argument} must be one of {tuple(choices)}, got {value!r}.")
    return value


def flag(value: Any, argument: str) -> bool:
    """True or False. A string such as "false" would otherwise count as true."""
    if value not in (True, False):
        raise TypeError(f"{argument} must be True or False, got {reprlib.repr(value)}.")
    return bool(value)


def _setting(value: Any, argument: str) -> float:
    if type(value) is not float and getattr(value, "requires_grad", False):
        raise TypeError(
            f"{argument} must be a constant, got a tensor that requires grad. It would not be "
            "learned: pass a float."
        )
    return as_finite(value, argument)

"""Checks of the options that rules are built with."""

from numbers import Integral

from setpoint.objective._targets import as_finite


def unit_interval(value: object, argument: str, *, zero: bool = True, one: bool = True) -> float:
    """`value` as a float from 0 to 1, or an error. `zero` and `one` say whether each is allowed."""
    number = as_finite(value, argument)
    if not (0 < number < 1 or (zero and number == 0) or (one and number == 1)):
        interval = f"{'[' if zero else '('}0, 1{']' if one else ')'}"
        raise ValueError(
            f"{argument} must be in {interval}, got {value!r}. Pass a number in that range."
        )
    return number


def positive_number(value: object, argument: str) -> float:
    """`value` as a float above 0, or an error that names `argument`."""
    number = as_finite(value, argument)
    if number <= 0:
        raise ValueError(f"{argument} must be positive, got {value!r}. Pass a number above 0.")
    return number


def whole_number(value: object, argument: str, *, least: int) -> int:
    """`value` as an int, or an error that names `argument`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(
            f"{argument} must be a number of steps, got {value!r}. Pass an int of {least} or more."
        )
    return int(value)

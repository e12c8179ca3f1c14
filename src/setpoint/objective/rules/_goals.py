"""Rules that steer a weight until its term reaches a target. One `Law` runs them all."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from setpoint._validate import as_finite, non_negative_number, positive_number, whole_number
from setpoint.objective._per_element import PerElement, Shape, as_array, has_elements, per_element
from setpoint.objective.rules._rule import Rule
from setpoint.objective.targets._target import Target, TargetLike, as_followed

_OPTIONS = "shape", "over", "tolerance", "initial_weight", "min_weight", "max_weight", "start"


class Goal(Rule):
    """The options of `Hold`, `AtMost` and `AtLeast`. Only the target is needed.

    Args:
        target: A number in the term's own units, a function of the step, or a `Target`. A tensor
            makes this a vector goal of its shape.
        shape: Makes this a vector goal: its term has this shape, and each element has a weight of
            its own. The weights and the tolerance below may then be tensors of that shape.
        over: Approach the target over this many steps, from the first value that is measured
            after `start`. A bound that already holds applies at once.
        tolerance: How far from the target the report counts as met, in the term's units. By
            default it is 5% of the target, or of the widest gap so far if that is less.
        initial_weight: The weight to begin with, instead of one derived from the first
            measurements. It is a size for `AtMost` and `AtLeast`, and signed for `Hold`.
        min_weight: A floor on the size of a bound's weight, which otherwise fades to 0.
        max_weight: A limit on the size of the weight.
        start: The step at which the term switches on. Until then it is only reported.
    """

    takes_group = False
    is_main = False
    target: Target
    # Here and not in `__init__`, for pickles that predate an option.
    shape: Shape = ()
    over: int = 0
    tolerance: PerElement = math.nan
    min_weight: PerElement = 0.0

    def __init__(
        self,
        target: TargetLike,
        *,
        shape: int | Sequence[int] | None = None,
        over: int | None = None,
        tolerance: float | Tensor | None = None,
        initial_weight: float | Tensor | None = None,
        min_weight: float | Tensor | None = None,
        max_weight: float | Tensor | None = None,
        start: int = 0,
    ) -> None:
        super().__init__(start=start)
        if shape is not None:
            sizes = shape if isinstance(shape, tuple | list) else (shape,)
            self.shape = tuple(whole_number(size, "shape", least=1) for size in sizes)
        elif has_elements(target):
            self.shape = as_array(target, "target").shape
        self.target = as_followed(target, "target", self.shape)
        if over is not None:
            self.over = whole_number(over, "over", least=0)
        self.tolerance = self._option(tolerance, "tolerance", positive_number, math.nan)
        self.min_weight = self._option(min_weight, "min_weight", non_negative_number, 0.0)
        self.max_weight = self._option(max_weight, "max_weight", positive_number, math.inf)
        self.initial_weight = self._option(initial_weight, "initial_weight", as_finite, 0.0)

        if self.side and np.any(self.initial_weight < 0):
            raise ValueError(
                f"initial_weight must not be negative, got {initial_weight!r}. "
                f"Pass its size: {type(self).__name__} supplies the sign."
            )
        if not self.side and np.any(self.min_weight):
            raise ValueError(
                f"min_weight needs a bound, got {min_weight!r} for Hold, whose weight must be free "
                "to change sign. Use AtMost or AtLeast, or leave it out."
            )
        size = np.abs(self.initial_weight)
        too_small = (size > 0) & (size < self.min_weight)
        floor, limit = f"at least min_weight={min_weight!r}", f"within max_weight={max_weight!r}"
        for name, given, is_wrong, wanted in (
            ("initial_weight", initial_weight, size > self.max_weight, limit),
            ("min_weight", min_weight, self.min_weight > self.max_weight, limit),
            ("initial_weight", initial_weight, too_small, floor),
        ):
            if np.any(is_wrong):
                raise ValueError(f"{name} must be {wanted}, got {given!r}. Change one of the two.")

    def __setattr__(self, name: str, value: object) -> None:
        if name in _OPTIONS and hasattr(self, "initial_weight"):  # the last that `__init__` sets
            raise AttributeError(
                f"The {name} of {self!r} cannot be assigned: an objective would not notice. Build "
                "a new objective with the new goal, and load the old one's state_dict into it."
            )
        super().__setattr__(name, value)

    def _option(
        self, value: object, argument: str, check: Callable[[Any, str], float], default: float
    ) -> PerElement:
        return default if value is None else per_element(value, argument, self.shape, check)

    def __repr__(self) -> str:
        shape = f", shape={self.shape}" if self.shape else ""
        over = f", over={self.over}" if self.over else ""
        return f"{type(self).__name__}({self.target!r}{shape}{over})"


class Hold(Goal):
    """Keep a term at its target, pulling it up (a negative weight) as well as down."""

    kind = "Hold"


class AtMost(Goal):
    """Keep a term at or below its target. The weight fades while that holds by itself."""

    kind = "AtMost"
    side = 1


class AtLeast(Goal):
    """Keep a term at or above its target, with a negative weight that fades when not needed."""

    kind = "AtLeast"
    side = -1

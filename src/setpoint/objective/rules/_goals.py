"""Rules that steer a weight until its term reaches a target. One `Law` runs them all."""

import math

from setpoint.objective._targets import Target, as_finite, as_target
from setpoint.objective.rules._options import positive_number
from setpoint.objective.rules._rule import Rule


class Goal(Rule):
    """The options of `Hold`, `AtMost` and `AtLeast`. Only the target is needed.

    Args:
        target: A number, in the term's own units, or a `Target`.
        initial_weight: The weight to begin with, instead of one derived from the first
            measurements. It is a size for `AtMost` and `AtLeast`, and signed for `Hold`.
        max_weight: A limit on the size of the weight.
        start: The step at which the term switches on. Until then it is only reported.
    """

    takes_group = False
    is_main = False
    target: Target

    def __init__(
        self,
        target: float | Target,
        *,
        initial_weight: float | None = None,
        max_weight: float | None = None,
        start: int = 0,
    ) -> None:
        super().__init__(start=start)
        self.target = as_target(target, "target")
        self.max_weight = math.inf
        if max_weight is not None:
            self.max_weight = positive_number(max_weight, "max_weight")
        self.initial_weight = 0.0
        if initial_weight is not None:
            self.initial_weight = as_finite(initial_weight, "initial_weight")
        if self.side and self.initial_weight < 0:
            raise ValueError(
                f"initial_weight must not be negative, got {initial_weight!r}. "
                f"Pass its size: {type(self).__name__} supplies the sign."
            )
        if abs(self.initial_weight) > self.max_weight:
            raise ValueError(
                f"initial_weight must be within max_weight={max_weight!r}, got "
                f"{initial_weight!r}. Lower the one or raise the other."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.target!r})"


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

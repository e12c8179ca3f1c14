"""Weights that are set, not steered."""

from setpoint.objective.rules._rule import Rule
from setpoint.objective.targets._target import RelativeTarget, TargetLike, as_followed


class Weight(Rule):
    """An unsteered weight that follows a schedule, for warm-ups and curricula.

    Args:
        schedule: A number, a function of the step or a `Target`. Optimizer step `n`, counted from
            0, uses its value at `n`.
        start: The step at which the term switches on. Until then it is only reported.
    """

    kind = "Weight"
    takes_group = False

    def __init__(self, schedule: TargetLike, *, start: int = 0) -> None:
        super().__init__(start=start)
        if isinstance(schedule, RelativeTarget):
            raise TypeError(
                f"schedule must depend on the step alone, got {schedule!r}. "
                "To keep two terms at a ratio, use Hold(RelativeTarget(...))."
            )
        self.schedule = as_followed(schedule, "schedule")

    def __repr__(self) -> str:
        return f"Weight({self.schedule!r})"


class Fixed(Weight):
    """What a plain number in the rules stands for."""

    def __init__(self, weight: float) -> None:
        super().__init__(weight)
        self.weight = weight

    def __repr__(self) -> str:
        return f"{self.weight:g}"

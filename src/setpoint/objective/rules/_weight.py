"""Weights that are set, not steered."""

from collections.abc import Sequence

from setpoint.objective._targets import RelativeTarget, Target, as_finite, as_target
from setpoint.objective.rules._rule import Reading, Rule, State


class Weight(Rule):
    """An unsteered weight that follows a schedule, for warm-ups and curricula.

    Args:
        schedule: A number or a `Target`. Optimizer step `n`, counted from 0, uses its value at `n`.
        start: The step at which the term switches on. Until then it is only reported.
    """

    kind = "weight"
    lookahead = 1
    target: Target

    def __init__(self, schedule: float | Target, *, start: int = 0) -> None:
        super().__init__(start=start)
        if isinstance(schedule, RelativeTarget):
            raise TypeError(
                f"schedule must depend on the step alone, got {schedule!r}. "
                "To keep two terms at a ratio, use Hold(RelativeTarget(...))."
            )
        self.target = as_target(schedule, "schedule")

    def initial_states(self, size: int) -> list[State]:
        return [(as_finite(self.target.get_target(step=0), "schedule at step 0"),)]

    def advance(self, states: list[State], slots: Sequence[int], reading: Reading) -> None:
        states[slots[0]] = (reading.targets[slots[0]],)

    def __repr__(self) -> str:
        return f"Weight({self.target!r})"


class Fixed(Rule):
    """What a plain number in the rules stands for."""

    kind = "weight"

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def initial_states(self, size: int) -> list[State]:
        return [(self.weight,)]

    def advance(self, states: list[State], slots: Sequence[int], reading: Reading) -> None:
        states[slots[0]] = (self.weight,)

    def __repr__(self) -> str:
        return f"{self.weight:g}"

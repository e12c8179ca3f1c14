"""What every weighting rule is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

from setpoint.objective._targets import Target, as_finite

State = tuple[float, ...]
"""All that a rule remembers about one term. Its length is fixed, and it begins with the weight."""

NEVER = -1.0  # as the step of a last measurement
TERM_NORM, REFERENCE_NORM = 0, 1  # the rows of `Reading.gradients`


@dataclass(slots=True)
class Reading:
    """One optimizer step's pooled measurements. Lists are by slot; NaN means not measured."""

    step: int
    losses: list[float]
    values: list[float]  # `Term.measured` where it was given, else the loss
    targets: list[float]
    gradients: list[list[float]]  # the joined batch's squared norms, if a rule measures gradients
    main: float  # the summed sizes of the weighted terms that the goals are traded against


class Rule(ABC):
    """How a term, or a group of terms, is weighted. A rule holds options and no state."""

    kind: ClassVar[str]  # names the layout of the state in a checkpoint
    takes_group: ClassVar[bool] = False
    is_main: ClassVar[bool] = True  # counts towards `Reading.main`
    lookahead: ClassVar[int] = 0  # 1 if the target is asked about the coming step

    target: Target | None = None

    def __init__(self, *, start: int = 0) -> None:
        self.start = whole_number(start, "start", least=0)

    @abstractmethod
    def initial_states(self, size: int) -> list[State]:
        """The states of this rule's `size` terms before anything is measured."""

    @abstractmethod
    def advance(self, states: list[State], slots: Sequence[int], reading: Reading) -> None:
        """Replace `states[slot]` for each of this rule's `slots`. It must not raise."""


class GradientRule(Rule):
    """A rule that reads gradient norms. Its states hold, second, the step of the last good one."""

    needs_reference: ClassVar[bool] = False  # the norm for the main terms' weighted sum, too

    def __init__(self, *, every: int = 1, start: int = 0) -> None:
        super().__init__(start=start)
        self.every = whole_number(every, "every", least=1)

    def is_due(self, step: int, state: State) -> bool:
        """Whether to measure at `step`: on schedule, or because the last try found nothing."""
        age = step - self.start
        if age < 0:
            return False
        newest_read = age - 2  # the step after it is still in flight
        scheduled = self.start + max(newest_read - newest_read % self.every, 0)
        return age % self.every == 0 or state[1] < scheduled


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

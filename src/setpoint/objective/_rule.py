"""What every weighting rule is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

from setpoint.objective._targets import Target, as_finite

State = tuple[float, ...]
"""All that a rule remembers about one term. Its length is fixed, and it begins with the weight."""


@dataclass(slots=True)
class Reading:
    """One optimizer step's pooled measurements. Lists are by slot; NaN means not measured."""

    step: int
    losses: list[float]
    values: list[float]  # `Term.measured` where it was given, else the loss
    targets: list[float]
    gradients: list[list[float]]  # the channels that `record_gradients` fills, if any
    main: float  # the summed sizes of the weighted terms that the goals are traded against


class Rule(ABC):
    """How a term, or a group of terms, is weighted. A rule holds options and no state."""

    kind: ClassVar[str]  # names the layout of the state in a checkpoint
    takes_group: ClassVar[bool] = False
    is_main: ClassVar[bool] = True  # counts towards `Reading.main`
    measures_gradients: ClassVar[bool] = False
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

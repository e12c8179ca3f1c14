"""What a weighting rule is given, and what it must provide."""

import inspect
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from setpoint._validate import whole_number
from setpoint.objective.targets._target import Target

Array = NDArray[np.float64]
State = dict[str, Array]
Fields = Mapping[str, ArrayLike]

PEAK_GROWTH = 1.1  # in one measurement


class Reading(NamedTuple):
    """One optimizer step's measurements, pooled over micro-batches and ranks.

    Each array has one float64 element for each of the rule's terms. NaN means not measured.

    Attributes:
        step: The optimizer step that was measured, counted from 0.
        main: The signed, weighted sum of all the objective's main terms. NaN if there is none.
        loss: The mean of the term's finite losses.
        value: The mean of `Term.measured` where that was given, and else the loss.
        finite: The fraction of the calls that had the term in which it was finite.
        weight: The weight that was applied to that loss.
        target: The value of the rule's `target`.
        term_norm: The norm of the term's unweighted gradient, for a rule that `needs_gradients`.
        main_norm: That of the main terms' weighted sum, for a rule that `needs_reference` too.
        parameter_sum: A checksum that stays the same while the term's parameters do not move.
        term_cosine: The cosine of the term's gradient with the validation loss's, for a rule that
            `needs_validation`. Its `main_norm` is that of all the terms under other rules.
        sum_cosine: Likewise, of the whole weighted sum's gradient.
        overlap: The cosine between the term's gradient and that sum's.
    """

    step: int
    main: float
    loss: Array
    value: Array
    finite: Array
    weight: Array
    target: Array
    term_norm: Array
    main_norm: Array
    parameter_sum: Array
    term_cosine: Array
    sum_cosine: Array
    overlap: Array

    def select(self, slots: range) -> "Reading":
        """A copy that holds only the terms in `slots`."""
        return Reading(self.step, self.main, *np.array(self[2:])[:, slots.start : slots.stop])


class Rule:
    """The base class of rules. Subclass it and write `update`.

    A rule holds only options. What changes during a run is its state: a dict of float64 arrays
    with one row for each of its terms. The objective keeps that state, and saves it in checkpoints.

    Args:
        start: The step at which the terms switch on. Until then they are only reported.

    Attributes:
        target: What the rule aims at, given as for a goal. The report judges the terms by it.
        side: 1 if the target is an upper bound, -1 if it is a lower bound, and 0 if neither.
        is_main: Whether the terms are part of the main loss, which goals and shares weigh against.
        needs_gradients: Whether to measure `Reading.term_norm`, at the call's `at=`.
        needs_reference: Whether to measure `Reading.main_norm` along with it.
        needs_validation: Whether to compare both with the call's `validation=`, at the parameters.
    """

    takes_one: ClassVar[bool] = True
    takes_group: ClassVar[bool] = True
    is_main: ClassVar[bool] = True
    needs_gradients: ClassVar[bool] = False
    needs_reference: ClassVar[bool] = False
    needs_validation: ClassVar[bool] = False
    side: ClassVar[int] = 0

    target: Target | float | None = None
    start: int = 0

    def __init__(self, *, start: int = 0) -> None:
        self.start = whole_number(start, "start", least=0)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "target" and name in vars(self):
            raise AttributeError(
                f"The target of {self!r} cannot be assigned: an objective would not notice. "
                "Call objective.set_target(name, target), or controller.set_target(target)."
            )
        super().__setattr__(name, value)

    def initial_state(self, size: int) -> Fields:
        """Every field of the state, `"weight"` among them, for `size` terms.

        A number stands for that value for each term. By default there is only a weight of 1.
        """
        return {"weight": 1.0}

    def update(self, state: State, reading: Reading) -> Fields:
        """The fields of `state` that `reading` changes. Called once a step, from `start` on.

        It runs on every rank, so it must depend on nothing but its arguments and the options.
        """
        raise NotImplementedError

    def metrics(self, state: State, reading: Reading) -> Fields:
        """More entries for `Objective.metrics()`, given the latest measurements. NaN omits one."""
        return {}

    def restore(self, state: State) -> Fields:
        """The fields of a checkpoint's `state` that this rule's options overrule."""
        return {}

    def is_due(self, step: int, state: State) -> ArrayLike:
        """Whether a rule that `needs_gradients` needs them at `step`. By default, always."""
        return step >= self.start

    @property
    def kind(self) -> str:
        """The name that a checkpoint knows the rule by. By default, that of its class."""
        return type(self).__name__

    def __repr__(self) -> str:
        options = [
            f"{name}={getattr(self, name)!r}"
            for name, parameter in inspect.signature(type(self)).parameters.items()
            if repr(getattr(self, name, parameter.default)) != repr(parameter.default)
        ]
        return f"{type(self).__name__}({', '.join(options)})"


class GradientRule(Rule):
    """A rule that reads gradient norms on a schedule. Its state has the field `measured_at`."""

    needs_gradients = True

    def __init__(self, *, every: int = 1, start: int = 0) -> None:
        super().__init__(start=start)
        self.every = whole_number(every, "every", least=1)

    def is_due(self, step: int, state: State) -> ArrayLike:
        """On schedule, or because the last try found nothing."""
        age = step - self.start
        if age < 0 or age % self.every == 0:
            return age >= 0
        newest_read = age - 2  # the step after it is still in flight
        scheduled = self.start + max(newest_read - newest_read % self.every, 0)
        return ~(state["measured_at"] >= scheduled)


def latest(new: Array, old: Array) -> Array:
    """`new`, with `old` where that is NaN."""
    return np.where(np.isnan(new), old, new)


def raise_peak(peak: Array, new: Array) -> Array:
    """The largest size that has lasted. It rises slowly, so that a few wild steps hardly count."""
    return np.fmax(peak, np.fmin(new, PEAK_GROWTH * peak))


def positive(numbers: Array) -> Array:
    """`numbers`, with NaN in place of any that has no finite logarithm."""
    return np.where((numbers > 0) & (numbers < np.inf), numbers, np.nan)

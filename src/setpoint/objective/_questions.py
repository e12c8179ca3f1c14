"""Asks the targets and the schedules for their values, once a step."""

import math
from operator import attrgetter

import numpy as np

from setpoint.objective._roster import Roster
from setpoint.objective._targets import ConstantTarget, LinearTrajectoryTarget, Target, as_finite
from setpoint.objective.rules._rule import Array
from setpoint.objective.rules._weight import Weight

TARGET, SET_WEIGHT = 0, 1  # the rows of the answers, and how many steps ahead each is asked for
_constant_value = attrgetter("target")


class Questions:
    """Which `Target` answers for which slots. One that several terms share is asked once."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._blank = np.full((2, len(roster.names)), np.nan)
        self._constants: list[Target] = []
        places: list[int] = []
        shared: dict[tuple[int, int], tuple[Target, int, list[int]]] = {}
        for slot, (rule, target) in enumerate(zip(roster.rules, roster.followed, strict=True)):
            row = SET_WEIGHT if isinstance(rule, Weight) else TARGET
            if type(target) is ConstantTarget:
                self._constants.append(target)
                places.append(row * len(roster.names) + slot)
            elif target is not None:
                shared.setdefault((id(target), row), (target, row, []))[2].append(slot)
        self._constant_places = np.array(places, int)
        self._moving = list(shared.values())

    def ask(self, step: int, values: Array, saved: Array | None = None) -> Array:
        """The targets at `step`, and the weights that are set for the step after: (2, terms).

        Args:
            values: The terms' last values, for a `RelativeTarget`.
            saved: A checkpoint's answers. They stand for the targets that keep state, which would
                take a second question for a new step.
        """
        answers = self._blank.copy()
        answers.put(self._constant_places, list(map(_constant_value, self._constants)))
        for target, row, slots in self._moving:
            if saved is not None and _counts_questions(target):
                answers[row, slots] = saved[row, slots]
            elif step + row >= 0:
                answers[row, slots] = self._answer(target, step + row, slots[0], values)
        return answers

    def _answer(self, target: Target, step: int, slot: int, values: Array) -> float:
        if (of := self._roster.references[slot]) is None:
            answer = target.get_target(step=step)
        elif math.isnan(reference := values.item(of)):
            return math.nan
        else:
            answer = target.get_target(step=step, target_reference_values=reference)
        if type(answer) is float and math.isfinite(answer):
            return answer
        attribute = "schedule" if isinstance(self._roster.rules[slot], Weight) else "target"
        return as_finite(answer, f"rules[{self._roster.names[slot]!r}].{attribute}")


def keeps_state(target: Target) -> bool:
    return type(target).state_dict is not Target.state_dict


def _counts_questions(target: Target) -> bool:
    # A ramp's state moves only when it is asked without a step, as a two-loss weighter does.
    return keeps_state(target) and type(target).state_dict is not LinearTrajectoryTarget.state_dict

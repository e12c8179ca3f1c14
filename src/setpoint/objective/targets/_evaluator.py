"""Asks the targets and the schedules for their values, once a step."""

import math
from collections.abc import Mapping

import numpy as np

from setpoint.objective._layout import Layout
from setpoint.objective._per_element import PerElement, per_element
from setpoint.objective.rules._rule import Array
from setpoint.objective.rules._weight import Weight
from setpoint.objective.targets._target import (
    ConstantTarget,
    ElementTargets,
    LinearTrajectoryTarget,
    RelativeTarget,
    Target,
)

TARGET, SET_WEIGHT = 0, 1  # the rows of the answers, and how many steps ahead each is asked for


class Evaluator:
    """Which `Target` answers for which slots. One that several terms share is asked once.

    Attributes:
        changed: By slot, the targets that `set_target` has put in place of the rules' own.
        followed: By slot, the target or schedule in force.
        references: By slot, the slot that its `RelativeTarget` refers to.
        is_constant: By column, whether the answer is the same at every step.
        is_relative: By column, whether it refers to another term.
    """

    def __init__(self, layout: Layout, changed: Mapping[int, Target]) -> None:
        self.layout, self.changed = layout, dict(changed)
        self.followed = [changed.get(slot, own) for slot, own in enumerate(layout.followed)]
        self.references = list(map(self._reference, layout.names, self.followed))
        self.is_constant = layout.by_column(map(is_constant, self.followed)) > 0
        self.is_relative = layout.by_column(x is not None for x in self.references) > 0
        shared: dict[tuple[int, int], tuple[Target, int, list[int]]] = {}
        for slot, (rule, target) in enumerate(zip(layout.rules, self.followed, strict=True)):
            row = SET_WEIGHT if isinstance(rule, Weight) else TARGET
            if target is not None:
                shared.setdefault((id(target), row), (target, row, []))[2].append(slot)
        self._asked = list(shared.values())

    def ask(self, step: int, values: Array, saved: Array | None = None) -> Array:
        """The targets at `step`, and the weights that are set for the step after: (2, columns).

        Args:
            values: The terms' last values, for a `RelativeTarget`.
            saved: A checkpoint's answers. They stand for the targets that keep state, which would
                take a second question for a new step.
        """
        answers, spans = np.full((2, self.layout.columns), np.nan), self.layout.spans
        for target, row, slots in self._asked:
            # A line's state moves only when it is asked without a step, as by a two-loss weighter.
            is_line = type(target).state_dict is LinearTrajectoryTarget.state_dict
            if saved is not None and keeps_state(target) and not is_line:
                for slot in slots:
                    answers[row, spans[slot]] = saved[row, spans[slot]]
                if not np.isnan(answers[row, spans[slots[0]]]).any():
                    continue
            if step + row >= 0 or is_constant(target):
                self.answer(step + row, slots, values, answers[row])
        return answers

    def answer(self, step: int, slots: list[int], values: Array, answers: Array) -> None:
        """Ask the target that `slots` share, and put its value in their columns of `answers`."""
        target, layout = self.followed[slots[0]], self.layout
        assert target is not None
        answer, is_known = math.nan, True
        if (of := self.references[slots[0]]) is None:
            answer = target.get_target(step=step)
        elif is_known := not math.isnan(reference := values.item(of)):
            answer = target.get_target(step=step, target_reference_values=reference)
        for slot in slots:
            checked: PerElement = answer
            if is_known and not (type(answer) is float and math.isfinite(answer)):
                attribute = "schedule" if isinstance(layout.rules[slot], Weight) else "target"
                argument = f"rules[{layout.names[slot]!r}].{attribute}"
                checked = np.ravel(per_element(answer, argument, layout.shapes[slot]))
            answers[layout.columns_of(slot)] = checked

    def _reference(self, name: str, target: Target | None) -> int | None:
        if not isinstance(target, RelativeTarget):
            return None
        names = self.layout.names[: self.layout.scalars]
        others = [other for other in names if other != name]
        if target.of not in others:
            raise ValueError(
                f"rules[{name!r}] has a RelativeTarget whose `of` must name another scalar term, "
                f"got {target.of!r}. Pass of= one of {others}, or use another kind of target."
            )
        return names.index(target.of)


def is_constant(target: Target | None) -> bool:
    return type(target) in (ConstantTarget, ElementTargets)


def keeps_state(target: Target) -> bool:
    return type(target).state_dict is not Target.state_dict

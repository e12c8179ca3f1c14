"""Advice that takes more than one row. Each function yields terms' names with a remark."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from setpoint.objective._history import WEIGHT
from setpoint.objective._steering import Steering
from setpoint.objective.report._report import TermReport
from setpoint.objective.rules._group import GroupRule
from setpoint.objective.rules._tune import EVERY, Tune, only_harms

RIVALS = 3  # the most that are named
DOMINANT = 20.0  # times any other term of its group
NEGATIVE = (
    "It is negative, and {} needs positive losses. Add a constant, or give it a fixed weight."
)
TAKEN_OVER = "It has taken over its group: {} {:.0f} times any other's. Try fixed weights."
UNUSED = "It has had no weight. Check that it and the validation loss have finite gradients, not 0."
HARMS = "In this run it only harms: its gradient opposes validation's. Try leaving it out."


def conflicts(rows: Collection[TermReport]) -> Iterator[tuple[str, str]]:
    """For each unreachable goal, the goals that push about as hard."""
    goals = [(row, row.target) for row in rows if row.target is not None and row.value == row.value]
    pushes = {x.name: abs(x.weight) * max(abs(x.value), abs(target)) for x, target in goals}
    hardest = sorted(pushes, key=pushes.__getitem__, reverse=True)[: RIVALS + 1]
    for row, target in goals:
        push = abs(row.weight * (row.value - target))
        rivals = [repr(x) for x in hardest if x != row.name and pushes[x] > push / 3 > 0][:RIVALS]
        if row.status == "unreachable" and rivals:
            yield row.name, f"It may conflict with {', '.join(rivals)}: relax one of these goals."


def group_remarks(steering: Steering, rows: Mapping[str, TermReport]) -> Iterator[tuple[str, str]]:
    """A term that its group's rule cannot weigh, or that has taken it over; a tuned weight."""
    for rule, slots in steering.layout.stateful:
        group = [rows[name] for name in steering.layout.names_of(slots)]
        if isinstance(rule, GroupRule):
            yield from ((x.name, NEGATIVE.format(x.rule)) for x in group if x.value < 0)
        course = steering.courses[0].history.blocks(steering.steps - 1, slots)[1][:, WEIGHT]
        course, weights = course[(course > 0).all(1)], np.abs([row.weight for row in group])
        if isinstance(rule, Tune) and len(course) >= 4:
            quarters = ", ".join(f"{part.mean():.2g}" for part in np.array_split(course, 4))
            yield group[0].name, f"Its mean weight in each quarter of the run: {quarters}."
            if only_harms(steering.states[slots]):
                yield group[0].name, HARMS
        elif isinstance(rule, Tune) and not weights[0] and steering.steps > rule.start + 2 * EVERY:
            yield group[0].name, UNUSED
        if len(group) > 1 and len(course):
            growth = weights / np.median(course[: len(course) // 10 + 1], 0)
            losses = weights * np.abs([row.value for row in group])
            for sizes, what in (growth, "its weight has grown"), (losses, "its weighted loss is"):
                *_, second, first = np.sort(sizes)
                if first > DOMINANT * second > 0:
                    yield group[sizes.argmax()].name, TAKEN_OVER.format(what, first / second)
                    break

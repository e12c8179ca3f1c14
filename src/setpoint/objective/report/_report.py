"""The table that `Objective.report()` returns."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from setpoint.objective._steering import Scale
from setpoint.objective.report._table import Table, printable

Status = Literal["met", "slack", "approaching", "oscillating", "unreachable", "diverged"]
COLUMNS = "term", "rule", "value", "target", "tolerance", "weight", "status", "extreme", "violated"


@dataclass(frozen=True)
class TermReport:
    """How one term is doing. For a vector goal, the row is that of its worst element.

    Attributes:
        name: The term's name.
        rule: The name of its rule's class, or `"Fixed"` for a plain number.
        value: Its mean over the last fifth of its measurements, 100 at most. NaN if it has had
            none, or has diverged.
        weight: The signed weight that the next call applies.
        target: Its target now, or None for a term that has none.
        status: `"met"`, `"slack"`, `"approaching"`, `"oscillating"`, `"unreachable"` or
            `"diverged"`. None for a term that has no target, unless it has diverged.
        advice: What is wrong and what to try, or an empty string.
        elements: How many elements a vector goal has. None for a scalar, as are the next two.
        met: How many of them are met or slack.
        worst: The index of the element that is furthest from that.
        scale: Where the weight's scale came from: `"initial_weight"` if a goal was given one,
            `"gradients"` once they have been measured, and else the losses' `"values"`, a rougher
            guide. None before the first measurement, and under a rule that needs no scale.
        error: The standard error of `value`.
        tolerance: How far from its target it may be and count as met.
        extreme: Its value furthest on the wrong side in the whole run, batch noise aside.
        violated: The share of its measurements so far at which it missed its target, likewise.
    """

    name: str
    rule: str
    value: float
    weight: float
    target: float | None = None
    status: Status | None = None
    advice: str = ""
    elements: int | None = None
    met: int | None = None
    worst: tuple[int, ...] | None = None
    scale: Scale | None = None
    error: float | None = None
    tolerance: float | None = None
    extreme: float | None = None
    violated: float | None = None


class Report(Table[TermReport]):
    """A printable table that maps each term's name to its `TermReport`."""

    _advises_step = True

    def __init__(self, rows: Iterable[TermReport], steps: int, advises_step: bool = True) -> None:
        self._rows = {row.name: row for row in rows}
        self.steps, self._advises_step = steps, advises_step

    def __repr__(self) -> str:
        table = [[*COLUMNS, ""]]
        for row in self.values():
            numbers = map(_number, (row.value, row.target, row.tolerance, row.weight))
            course = _number(row.extreme), "" if row.violated is None else f"{row.violated:.0%}"
            name, status = printable(row.name), row.status or ""
            table.append([name, row.rule, *numbers, status, *course, _notes(row)])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(
                f"{cell:{align}{width}}"
                for cell, align, width in zip(cells, "<<>>>><>><", widths, strict=True)
            ).rstrip()
            for cells in table
        ]
        advice = [f"{printable(row.name)}: {row.advice}" for row in self.values() if row.advice]
        if starts := list(filter(None, map(_next_start, self.values()))):
            advice.append(f"For a next run, initial_weight: {', '.join(starts)}")
        title = f"After {self.steps} step{'s' * (self.steps != 1)}"
        if not self.steps and self._advises_step:
            title += ": call objective.step() after each optimizer step"
        return "\n".join([title, *lines, *advice])


def _notes(row: TermReport) -> str:
    notes = [f"{row.met} of {row.elements} met, worst {list(row.worst)}"] if row.worst else []
    return "; ".join(notes + ["scale from values, not gradients"] * (row.scale == "values"))


def _next_start(row: TermReport) -> str:
    """The weight that meets a scalar goal, as its `initial_weight` takes it."""
    weight = abs(row.weight) if row.rule == "AtLeast" else row.weight
    is_found = row.status == "met" and row.scale and weight and not row.worst
    return f"{printable(row.name)} {weight:.3g}" if is_found else ""


def _number(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.4g}"

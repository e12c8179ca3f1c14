"""The table that `Objective.report()` returns."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from setpoint.objective.report._table import Table, printable

Status = Literal["met", "slack", "approaching", "oscillating", "unreachable", "diverged"]
Scale = Literal["gradients", "values", "initial_weight"]


@dataclass(frozen=True)
class TermReport:
    """How one term is doing. For a vector goal, the row is that of its worst element.

    Attributes:
        name: The term's name.
        rule: The name of its rule's class, or `"Fixed"` for a plain number.
        value: Its mean over the latest steady stretch. NaN if never measured, or diverged.
        weight: The signed weight that the next call applies.
        target: The target, averaged likewise if it moves, or None for a term that has none.
        status: `"met"`, `"slack"`, `"approaching"`, `"oscillating"`, `"unreachable"` or
            `"diverged"`. None for a term that has no target, unless it has diverged.
        advice: What is wrong and what to try, or an empty string.
        elements: How many elements a vector goal has. None for a scalar, as are the next two.
        met: How many of them are met or slack.
        worst: The index of the element that is furthest from that.
        scale: Where the weight's scale came from: `"initial_weight"` if a goal was given one,
            `"gradients"` once they have been measured, and else the losses' `"values"`, a rougher
            guide. None before the first measurement, and under a rule that needs no scale.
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


class Report(Table[TermReport]):
    """A printable table that maps each term's name to its `TermReport`."""

    _advises_step = True

    def __init__(self, rows: Iterable[TermReport], steps: int, advises_step: bool = True) -> None:
        self._rows = {row.name: row for row in rows}
        self.steps, self._advises_step = steps, advises_step

    def __repr__(self) -> str:
        table = [["term", "rule", "value", "target", "weight", "status", ""]]
        for row in self.values():
            numbers = [_number(x) for x in (row.value, row.target, row.weight)]
            table.append([printable(row.name), row.rule, *numbers, row.status or "", _notes(row)])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(
                f"{cell:{align}{width}}"
                for cell, align, width in zip(cells, "<<>>><<", widths, strict=True)
            ).rstrip()
            for cells in table
        ]
        advice = [f"{printable(row.name)}: {row.advice}" for row in self.values() if row.advice]
        title = f"After {self.steps} step{'s' * (self.steps != 1)}"
        if not self.steps and self._advises_step:
            title += ": call objective.step() after each optimizer step"
        return "\n".join([title, *lines, *advice])


def _notes(row: TermReport) -> str:
    notes = [f"{row.met} of {row.elements} met, worst {list(row.worst)}"] if row.worst else []
    return "; ".join(notes + ["scale from values, not gradients"] * (row.scale == "values"))


def _number(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.4g}"

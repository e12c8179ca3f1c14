"""The table that `Objective.gradients()` returns."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from setpoint.objective.report._gradient_plot import plot_gradients
from setpoint.objective.report._table import Table, printable
from setpoint.objective.rules._rule import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class TermGradient:
    """How hard one term pulls.

    Attributes:
        name: The term's name.
        norm: The norm of the gradient of the term times its weight.
        share: `norm` over the sum of every term's. It is 0 if they are all 0.
        note: Why the norm is 0 or not finite, or that the pass stopped short of `at`. Else empty.
    """

    name: str
    norm: float
    share: float
    note: str = ""


class GradientView(Table[TermGradient]):
    """A printable table that maps each term's name to its `TermGradient`."""

    def __init__(self, rows: Iterable[TermGradient], cosines: Array) -> None:
        self._rows = {row.name: row for row in rows}
        self._cosines = cosines

    def cosine(self, a: str, b: str) -> float:
        """The cosine between two weighted terms' gradients. Below 0, they conflict.

        A term whose weight is 0 counts with the direction that it would pull in. Where either
        term has no gradient, it is NaN.
        """
        first, second = (list(self).index(self[name].name) for name in (a, b))
        return self._cosines.item(first, second)

    def plot(self) -> "Figure":
        """A matplotlib figure of the shares and the cosines (`plot` extra)."""
        return plot_gradients(list(self.values()), self._cosines)

    def __repr__(self) -> str:
        names = list(map(printable, self))
        columns = [
            ["norm", *(f"{row.norm:.4g}" for row in self.values())],
            ["share", *(_cell(row.share, ".1%") for row in self.values())],
        ]
        for name, cosines in zip(names, self._cosines, strict=True):
            columns.append([f"cos({name})", *(_cell(x, "+.2f") for x in cosines)])
        aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        labels = [label.ljust(max(map(len, ["term", *names]))) for label in ["term", *names]]
        notes = ["", *(row.note for row in self.values())]
        return "\n".join("  ".join(x).rstrip() for x in zip(labels, *aligned, notes, strict=True))


def _cell(number: float, style: str) -> str:
    return "" if math.isnan(number) else format(number, style)

"""What `Objective.gradients()` returns: the weighted terms' gradients on one batch, compared."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from setpoint import _torch
from setpoint._messages import require_extra
from setpoint.objective._layout import Layout
from setpoint.objective.measure._at_argument import At
from setpoint.objective.measure._batch import Batch
from setpoint.objective.measure._inner_products import inner_products
from setpoint.objective.report._table import Table, printable
from setpoint.objective.rules._rule import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHORT = "stopped short of `at`, at a block that must not run twice"
LONGEST_NAME = 32  # in the figure
MOST_NUMBERED = 12  # with more terms, its cells are too small to hold their cosines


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
        return _draw(list(self.values()), self._cosines)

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


@_torch.never_compiled
def compare_gradients(
    layout: Layout, weights: Mapping[str, float | Tensor], batch: Batch, at: At
) -> GradientView:
    if not torch.is_grad_enabled():
        raise RuntimeError(
            "gradients() needs autograd, but grad is disabled. Compute the terms and call it "
            "outside torch.no_grad() and torch.inference_mode(), or within torch.enable_grad()."
        )
    slots = list(map(layout.names.index, weights))  # by row, in the user's order
    losses, size = [batch.losses[slot] for slot in slots], len(slots)
    sizes, pulls = np.zeros(size), {}
    for row, (weight, loss) in enumerate(zip(weights.values(), losses, strict=True)):
        if loss is not None and loss.requires_grad:
            sizes[row], direction = _split(weight, layout.rules[slots[row]].side)
            pulls[row] = loss, direction.to(loss.dtype).to(loss.device)
    products, reaches = np.zeros((size, size)), np.zeros(size, bool)
    live = np.array(list(pulls), int)
    products[np.ix_(live, live)], reaches[live], is_short = inner_products(list(pulls.values()), at)
    if not reaches.any() and all(loss is not None for loss in losses):
        raise ValueError(
            "No term depends on `at`. Leave it out, or pass tensors of the same forward pass."
            if pulls
            else "terms must have a loss that requires grad, got only detached ones. Compute them "
            "outside torch.no_grad(), and without .detach()."
        )

    with np.errstate(invalid="ignore", divide="ignore"):
        lengths = np.sqrt(products.diagonal())
        cosines = (products / lengths / lengths[:, None]).clip(-1, 1)
        cosines[~np.isfinite(lengths)] = cosines[:, ~np.isfinite(lengths)] = np.nan
        norms = np.where(np.take(batch.counted, slots), sizes * lengths, 0.0)
        shares = norms / (norms.sum() or 1.0)
    notes = (note or SHORT * is_short for note in map(_note, losses, reaches, norms, sizes))
    rows = map(TermGradient, weights, norms.tolist(), shares.tolist(), notes)
    return GradientView(rows, cosines)


def _split(weight: float | Tensor, side: int) -> tuple[float, Tensor]:
    """`weight` as a size and a direction. At a size of 0, that is the way it would pull."""
    weights = torch.as_tensor(weight, dtype=torch.float64, device="cpu")
    size = weights.abs().max().item()
    return size, weights / size if size else torch.full_like(weights, side or 1)


def _note(loss: Tensor | None, reaches: bool, norm: float, size: float) -> str:
    if loss is None:
        return "absent"
    if not loss.requires_grad:
        return "detached"
    if not reaches:
        return "does not reach `at`"
    if not np.isfinite(norm):
        return "gradient not finite"
    return "" if size else "weight 0"


def _draw(rows: list[TermGradient], cosines: Array) -> "Figure":
    require_extra("plot", "GradientView.plot()", "matplotlib")
    from matplotlib import pyplot

    places, names = range(len(rows)), [_shortened(printable(row.name)) for row in rows]
    side = min(1.6 + 0.5 * len(rows), 4.5 + 0.2 * len(rows))
    margin = 0.08 * max(map(len, names))
    figure, (bars, grid) = pyplot.subplots(
        1,
        2,
        figsize=(5.5 + side + margin, 0.4 + side + 0.7 * margin),
        width_ratios=(4, side),
        sharey=True,
        layout="constrained",
    )
    drawn = bars.barh(places, np.nan_to_num([100 * row.share for row in rows]), height=0.6)
    bars.bar_label(drawn, [row.note or f"norm {row.norm:.3g}" for row in rows], padding=4)
    bars.set(xlim=(0, 140), xticks=range(0, 101, 25))
    bars.set_title("share of the gradient, %", loc="left")
    bars.spines[["top", "right"]].set_visible(False)

    colours = pyplot.get_cmap("RdBu").with_extremes(bad="0.8")
    figure.colorbar(grid.imshow(cosines, cmap=colours, vmin=-1, vmax=1, aspect="auto"))
    grid.set_title("cosine: red is conflict", loc="left")
    if len(rows) <= MOST_NUMBERED:
        for (y, x), cosine in np.ndenumerate(cosines):
            if not np.isnan(cosine):
                colour = "white" if abs(cosine) > 0.6 else "black"
                grid.text(x, y, f"{cosine:+.2f}", ha="center", va="center", color=colour, size=9)
    as_text = {"parse_math": False, "usetex": False}
    bars.set_yticks(places, names, **as_text)
    grid.set_xticks(places, names, rotation=40, ha="right", rotation_mode="anchor", **as_text)
    return figure


def _shortened(name: str) -> str:
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"

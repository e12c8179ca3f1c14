"""Each term's share of the gradient, beside the cosines between the terms."""

from typing import TYPE_CHECKING

import numpy as np

from setpoint._messages import require_extra
from setpoint.objective.report._table import printable
from setpoint.objective.rules._rule import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from setpoint.objective.report._gradient_view import TermGradient

LONGEST_NAME = 32
MOST_NUMBERED = 12  # with more terms, the cells are too small to hold their cosines


def plot_gradients(rows: list["TermGradient"], cosines: Array) -> "Figure":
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

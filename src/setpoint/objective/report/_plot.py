"""Each term against its target, beside its weight."""

from typing import TYPE_CHECKING

import numpy as np

from setpoint._messages import require_extra
from setpoint.objective._steering import Steering
from setpoint.objective.report._history import TARGET, VALUE, WEIGHT
from setpoint.objective.report._report import printable
from setpoint.objective.rules._goals import Goal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_history(steering: Steering) -> "Figure":
    require_extra("plot", "Objective.plot()", "matplotlib")
    from matplotlib import pyplot

    roster = steering.roster
    steps, means = steering.history.blocks()
    figure, grid = pyplot.subplots(
        len(roster.names),
        2,
        figsize=(10, 0.6 + 2.0 * len(roster.names)),
        sharex=True,
        squeeze=False,
        layout="constrained",
    )
    for slot, (left, right) in enumerate(grid):
        name = printable(roster.names[slot])
        lines = [(left, VALUE, "value", "C0-"), (right, WEIGHT, "weight", "C1-")]
        if isinstance(roster.rules[slot], Goal):
            lines.append((left, TARGET, "target", "k--"))
        for axes, channel, label, style in lines:
            series = means[:, channel, slot]
            known = series == series
            axes.plot(steps[known].tolist(), series[known].tolist(), style, label=label, lw=1.3)
            if channel != TARGET and _spans_decades(series[known]):
                axes.set_yscale("log", nonpositive="mask")
        if len(left.lines) > 1:
            left.legend(frameon=False)
        _finish(left, name)
        _finish(right, f"{name}: weight")
    for axes in grid[-1]:
        axes.set_xlabel("step")
    return figure


def _finish(axes: "Axes", title: str) -> None:
    axes.set_title(title, loc="left", parse_math=False, usetex=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _spans_decades(series: np.ndarray) -> bool:
    """A large early transient would flatten the part that matters on a linear axis."""
    return len(series) > 0 and bool(series.min() >= 0 and series.max() > 10 * np.median(series) > 0)

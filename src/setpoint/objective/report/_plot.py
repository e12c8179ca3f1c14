"""Each term against its target, beside its weight."""

from typing import TYPE_CHECKING

import numpy as np

from setpoint._messages import require_extra
from setpoint.objective._steering import Steering
from setpoint.objective.report._findings import has_diverged
from setpoint.objective.report._history import TARGET, VALUE, WEIGHT
from setpoint.objective.report._report import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_history(steering: Steering) -> "Figure":
    require_extra("plot", "Objective.plot()", "matplotlib")
    from matplotlib import pyplot

    roster, diverged = steering.roster, has_diverged(steering)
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
        if roster.rules[slot].target is not None:
            lines.append((left, TARGET, "target", "k--"))
        for axes, channel, label, style in lines:
            series = means[:, channel, slot]
            known = ~np.isnan(series)
            is_sparse = known.sum() < 2 or np.diff(known.astype(int)).max() > 0
            marker = "." if is_sparse and channel == VALUE else ""
            axes.plot(steps[known], series[known], style, marker=marker, label=label, lw=1.3)
            if channel != TARGET and _spans_decades(series[known]):
                axes.set_yscale("log", nonpositive="mask")
        if len(left.lines) > 1:
            left.legend(frameon=False)
        if diverged[slot]:
            last_finite = steps[~np.isnan(means[:, VALUE, slot])].max(initial=0)
            left.axvspan(last_finite, steering.steps, color="C3", alpha=0.15, lw=0)
        _finish(left, f"{name} (diverged)" if diverged[slot] else name)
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

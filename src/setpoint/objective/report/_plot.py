"""Each term against its target, beside its weight."""

from typing import TYPE_CHECKING

import numpy as np

from setpoint._messages import require_extra
from setpoint.objective._history import TARGET, VALUE, WEIGHT
from setpoint.objective._steering import Steering
from setpoint.objective.report._findings import has_diverged
from setpoint.objective.report._table import printable
from setpoint.objective.rules._rule import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_history(steering: Steering) -> "Figure":
    require_extra("plot", "Objective.plot()", "matplotlib")
    from matplotlib import pyplot

    layout, diverged = steering.layout, has_diverged(steering)
    histories = {slot: course.history for course in steering.courses for slot in course.slots}
    slots = layout.in_given_order({name: slot for slot, name in enumerate(layout.names)})
    figure, grid = pyplot.subplots(
        len(layout.names),
        2,
        figsize=(10, 0.6 + 2.0 * len(layout.names)),
        sharex=True,
        squeeze=False,
        layout="constrained",
    )
    for slot, (left, right) in zip(slots.values(), grid, strict=True):
        name, span, history = printable(layout.names[slot]), layout.spans[slot], histories[slot]
        steps, means = history.blocks(steering.steps - 1)
        means = means if isinstance(span, slice) else means[..., span, None]
        means[:, WEIGHT] = steering.shown(means[:, WEIGHT])
        if isinstance(span, slice):
            title = f"{name}: {_draw_vector(left, right, steps, means, layout.sizes[slot])}"
        else:
            _draw_scalar(left, right, steps, means[..., 0], layout.rules[slot].target is not None)
            title = name
        if has_nan := diverged[span].any():
            is_finite = ~np.isnan(means[:, VALUE]).any(1)
            left.axvspan(
                steps[is_finite].max(initial=0), steering.steps, color="C3", alpha=0.15, lw=0
            )
        _finish(left, f"{title} (diverged)" if has_nan else title)
        _finish(right, f"{name}: weight")
    for axes in grid[-1]:
        axes.set_xlabel("step")
    return figure


def _draw_scalar(left: "Axes", right: "Axes", steps: Array, means: Array, has_target: bool) -> None:
    lines = [(left, VALUE, "value", "C0-"), (right, WEIGHT, "weight", "C1-")]
    if has_target:
        lines.append((left, TARGET, "target", "k--"))
    for axes, channel, label, style in lines:
        series = means[:, channel]
        known = ~np.isnan(series)
        is_sparse = known.sum() < 2 or np.diff(known.astype(int)).max() > 0
        marker = "." if is_sparse and channel == VALUE else ""
        axes.plot(steps[known], series[known], style, marker=marker, label=label, lw=1.3)
        if channel != TARGET and _spans_decades(series[known]):
            axes.set_yscale("log", nonpositive="mask")
    if has_target:
        left.legend(frameon=False)


def _draw_vector(left: "Axes", right: "Axes", steps: Array, means: Array, size: int) -> str:
    """Returns what the left panel shows."""
    values, weights, targets = means.transpose(1, 0, 2)
    shown = f"{size:,} element{'s' * (size != 1)}"
    shown += f", {values.shape[1]} of them drawn" if size > values.shape[1] else ""
    if (np.fmax.reduce(targets, 1) > np.fmin.reduce(targets, 1)).any():
        values, targets, shown = values - targets, 0 * targets, f"{shown}, minus their targets"
    for axes, series, color in ((left, values, "C0"), (right, weights, "C1")):
        for line in series.T:
            known = ~np.isnan(line)
            axes.plot(steps[known], line[known], color=color, alpha=0.6, lw=0.8)
    if _spans_decades(values[~np.isnan(values)]):
        left.set_yscale("log", nonpositive="mask")
    left.plot(steps, np.fmax.reduce(targets, 1), "k--", label="target", lw=1.3)
    left.legend(frameon=False)
    return shown


def _finish(axes: "Axes", title: str) -> None:
    axes.set_title(title, loc="left", parse_math=False, usetex=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _spans_decades(series: np.ndarray) -> bool:
    """A large early transient would flatten the part that matters on a linear axis."""
    return len(series) > 0 and bool(series.min() >= 0 and series.max() > 10 * np.median(series) > 0)

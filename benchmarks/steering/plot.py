"""One picture of how setpoint steers every task."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from .judge import TOLERANCE, judge
from .methods import Setpoint
from .swept import load_swept
from .task import Goal, Task, Terms, measurement, train

COLUMNS = 5
POINTS = 100  # each is a mean over consecutive steps
CAPTION = (
    "Upper: the term's distance from its final target, with the target dashed and ±5% shaded. "
    "Lower: its weight over the swept constant weight. Seed 0."
)


class _Recorder(Setpoint):
    def __init__(self, goals: dict[str, Goal], values: list[dict], weights: list[dict]) -> None:
        super().__init__(goals)
        self.values, self.weights = values, weights

    def combine(self, terms: Terms) -> Tensor:
        self.values.append({name: measurement(term).item() for name, term in terms.items()})
        self.weights.append(dict(self.objective.weights))
        return super().combine(terms)


def plot(tasks: list[Task], path: Path) -> None:
    """Train each task once, and save the grid of trajectories."""
    columns = min(COLUMNS, len(tasks))
    rows = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(2.4 * columns, 1.9 * rows + 0.3), layout="constrained")
    for task, cell in zip(tasks, figure.add_gridspec(rows, columns), strict=False):
        _draw(task, *cell.subgridspec(2, 1, height_ratios=(3, 2), hspace=0).subplots(sharex=True))
    figure.supxlabel(CAPTION, fontsize=8, wrap=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _draw(task: Task, upper: Axes, lower: Axes) -> None:
    value_rows: list[dict] = []
    weight_rows: list[dict] = []
    verdict = judge(task, train(task, lambda goals: _Recorder(goals, value_rows, weight_rows)))
    steps = _binned(range(len(value_rows)))
    values = {name: _binned([row[name] for row in value_rows]) for name in value_rows[0]}
    swept = load_swept(task).weights
    for name, goal in task.goals.items():
        upper.plot(steps, goal.error(name, values), linewidth=0.9)
        if goal.initial is not None:
            path = [goal.error(name, {name: goal.target({}, step)}) for step in steps]
            upper.plot(steps, path, "k--", linewidth=0.6)
        weights = _binned([row[name] for row in weight_rows])
        lower.plot(steps, weights / (goal.sign * swept[name]), linewidth=0.9)
    upper.axhspan(-TOLERANCE, TOLERANCE, color="0.88")
    _frame(upper, level=0, linear_within=0.2, ticks={-1: "−100%", 0: "0", 1: "+100%"})
    _frame(lower, level=1, linear_within=1, ticks={0: "0", 1: "1×", 10: "10×"})
    title = task.name if verdict.landed else f"{task.name} (missed)"
    upper.set_title(title, fontsize=8, pad=2, color="black" if verdict.landed else "firebrick")


def _frame(axes: Axes, level: float, linear_within: float, ticks: dict[int, str]) -> None:
    axes.axhline(level, color="black", linestyle="--", linewidth=0.6)
    axes.set_yscale("symlog", linthresh=linear_within)
    axes.autoscale()
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.minorticks_off()
    axes.tick_params(labelsize=6, length=2, pad=1)


def _binned(series: range | list[float]) -> np.ndarray:
    parts = np.array_split(np.asarray(series, dtype=float), min(POINTS, len(series)))
    return np.array([part.mean() for part in parts])

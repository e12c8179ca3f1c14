"""Search for the constant weights that meet a task's targets, as one would without feedback."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from .judge import TOLERANCE
from .swept import SEEDS, Swept, constant_run
from .task import Score, Task

CLOSE_ENOUGH = 0.01
MAX_RUNS = 30
DECADE = math.log(10)

# From log-weights to each goal's compressed error, positive while its weight is too small.
Trial = Callable[[np.ndarray], np.ndarray]


def sweep(task: Task) -> Swept:
    """Search on seed 0, then train the other seeds with the best weights.

    A first run without weights shows which way each term must move and suggests a first weight.
    The search goes on past the judge's tolerance, to give it a close reference, but the runs
    that this takes are not counted.
    """
    free = constant_run(task, dict.fromkeys(task.goals, 0.0))
    goals = task.goals.items()
    sides = np.sign([goal.error(name, free.reached) for name, goal in goals])
    signs = sides * [goal.sign for _, goal in goals]
    for (name, goal), sign in zip(goals, signs, strict=True):
        met = sign < 0 and goal.kind != "hold"
        if met or abs(goal.error(name, free.reached)) <= TOLERANCE:
            raise ValueError(f"{task.name}: {name!r} does not bind; it is met with no weight.")
    tried: list[tuple[dict[str, float], Score]] = []

    def trial(log_weights: np.ndarray) -> np.ndarray:
        values = (float(f"{w:.4g}") for w in signs * np.exp(log_weights))
        weights = dict(zip(task.goals, values, strict=True))
        score = constant_run(task, weights)
        tried.append((weights, score))
        if not math.isfinite(score.miss):
            return np.full(len(goals), -DECADE)
        return np.arcsinh(sides * [goal.error(name, score.reached) for name, goal in goals])

    sizes = [max(abs(free.reached[n]), g.scale or abs(g.target(free.reached))) for n, g in goals]
    first = np.log(0.1 * (abs(free.main) or 1.0) / np.array(sizes))
    for _ in (_bracket if len(goals) == 1 else _descend)(trial, first):
        if tried[-1][1].miss <= CLOSE_ENOUGH or len(tried) + 1 == MAX_RUNS:
            break
    weights, best = min(tried, key=lambda pair: pair[1].miss)
    runs = next((i for i, (_, s) in enumerate(tried, 2) if s.miss <= TOLERANCE), MAX_RUNS)
    return Swept(weights, runs, [best, *(constant_run(task, weights, s) for s in SEEDS[1:])])


def _bracket(trial: Trial, x: np.ndarray) -> Iterator[None]:
    """Step by decades until the target is passed, then interpolate. Yields after each run."""
    ends = {}
    while True:
        (error,) = trial(x)
        yield
        ends[error > 0] = x, error
        if len(ends) == 1:
            x = x + math.copysign(DECADE, error)
        else:
            (low, above), (high, below) = ends[True], ends[False]
            x = low + (high - low) * np.clip(above / (above - below), 0.2, 0.8)


def _descend(trial: Trial, x: np.ndarray) -> Iterator[None]:
    """Move every weight at once, each with a gain that grows until its term overshoots."""
    gain, previous = np.ones_like(x), np.zeros_like(x)
    while True:
        error = trial(x)
        yield
        overshot = error * previous < 0
        slow = np.abs(error) > 0.5 * np.abs(previous)
        gain *= np.where(slow, np.where(overshot, 0.4, 1.3), 1.0)
        x, previous = x + np.clip(gain * error, -DECADE, DECADE), error

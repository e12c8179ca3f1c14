"""How far each of several sets of constants falls short, in tolerances: a run lands up to 1.

Every function returns an array of shape (runs, candidates).
"""

from __future__ import annotations

from dataclasses import asdict

import numpy as np

from benchmarks.steering import DEVELOPMENT, TOLERANCE
from benchmarks.steering.events import EVENTS
from setpoint.objective.law import Constants

from . import bowls, ensemble, plants

TASKS = {task.name: task for task in DEVELOPMENT if task.name not in ensemble.UNSUPPORTED}


def closed_form(candidates: list[Constants]) -> np.ndarray:
    constants = _side_by_side(candidates, len(bowls.BOWLS))
    return bowls.shortfalls(constants, len(candidates)).reshape(-1, len(candidates))


def standalone(candidates: list[Constants], count: int, steps: int, seed: int) -> np.ndarray:
    """As a `Controller`, on `count` random plants."""
    constants = _side_by_side(candidates, count)
    return plants.shortfalls(constants, len(candidates), count, steps, seed).reshape(count, -1)


def bandits(candidates: list[Constants], seed: int) -> np.ndarray:
    """As a `Controller`, on policies that learn at several rates."""
    constants = _side_by_side(candidates, len(plants.BANDITS))
    return plants.bandit_shortfalls(constants, len(candidates), seed).reshape(-1, len(candidates))


def policies(candidates: list[Constants], seed: int) -> np.ndarray:
    """As two `Controller`s on one language policy."""
    constants = _side_by_side(candidates, len(plants.POLICIES))
    return plants.language_shortfalls(constants, len(candidates), seed).reshape(-1, len(candidates))


def exact(candidates: list[Constants]) -> np.ndarray:
    """As a `Controller`, on values without noise."""
    constants = _side_by_side(candidates, len(plants.EXACT))
    return plants.exact_shortfalls(constants, len(candidates)).reshape(-1, len(candidates))


def real(candidates: list[Constants], name: str, seed: int, event: str = "calm") -> np.ndarray:
    """On one run of a development task, judged against the swept weights under the same event."""
    task, goals = EVENTS[event](TASKS[name]), len(TASKS[name].goals)
    each = [c.shared_by(goals) for c in candidates for _ in range(goals)]
    found = ensemble.verdicts(task, _side_by_side(each, 1), len(candidates), seed)
    return np.fmin([[verdict.shortfall / TOLERANCE for verdict in found]], 1e3)


def _side_by_side(candidates: list[Constants], runs: int) -> Constants:
    columns = {name: [getattr(c, name) for c in candidates] for name in asdict(candidates[0])}
    return Constants(**{name: np.tile(column, runs) for name, column in columns.items()})

"""How far each of several sets of constants falls short, in tolerances: a run lands up to 1.

Every function returns an array of shape (runs, candidates).
"""

from __future__ import annotations

from dataclasses import asdict
from functools import cache

import numpy as np

from benchmarks.steering import DEVELOPMENT, TOLERANCE
from benchmarks.steering.events import EVENTS
from setpoint.objective.law import Constants

from . import bowls, ensemble, plants, problems

TASKS = {task.name: task for task in DEVELOPMENT if task.name not in ensemble.UNSUPPORTED}
# Steps, how many problems are drawn, and whether they are free of noise. About a quarter are kept.
GROUPS = [(150, 9000, False), (400, 7000, False), (1200, 5000, False), (3000, 1800, False)]
GROUPS += [(1400, 1500, True)]


@cache
def pool() -> list[problems.Problems]:
    return [problems.draw(*group[:2], seed, exact=group[2]) for seed, group in enumerate(GROUPS)]


def simulated(candidates: list[Constants], counts: list[int], seed: int) -> np.ndarray:
    """On a random choice of `counts` problems from each group."""
    rng, copies, found = np.random.default_rng(seed), len(candidates), []
    for group, count in zip(pool(), counts, strict=True):
        if not count:
            continue
        chosen = group[np.sort(rng.choice(len(group), count, replace=False)).repeat(copies)]
        ends = problems.train(chosen, seed, _side_by_side(candidates, count), copies)
        found.append(problems.shortfall(chosen, *ends).reshape(count, copies))
    return np.concatenate(found)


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


def real(candidates: list[Constants], name: str, seed: int, event: str = "calm") -> np.ndarray:
    """On one run of a development task, judged against the swept weights under the same event."""
    task, goals = EVENTS[event](TASKS[name]), len(TASKS[name].goals)
    each = [c.shared_by(goals) for c in candidates for _ in range(goals)]
    found = ensemble.verdicts(task, _side_by_side(each, 1), len(candidates), seed)
    return np.fmin([[verdict.shortfall / TOLERANCE for verdict in found]], 1e3)


def _side_by_side(candidates: list[Constants], runs: int) -> Constants:
    columns = {name: [getattr(c, name) for c in candidates] for name in asdict(candidates[0])}
    return Constants(**{name: np.tile(column, runs) for name, column in columns.items()})

"""Did a run land? It must reach its targets without paying for them in the main loss."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .swept import constant_run, load_swept
from .task import Score, Task

TOLERANCE = 0.05


@dataclass(frozen=True)
class Verdict:
    """A run lands when both of these fractions are within the tolerance."""

    miss: float  # the worst goal's |reached - target| / scale, slack bounds aside
    excess: float  # main loss above the swept weights' run, at equal term values

    @property
    def landed(self) -> bool:
        return self.within(TOLERANCE)

    @property
    def shortfall(self) -> float:
        return max(self.miss, self.excess)

    def within(self, tolerance: float) -> bool:
        """Did the run land, with every term within `tolerance` of its target?"""
        return self.miss <= tolerance and self.excess <= TOLERANCE


def judge(task: Task, score: Score, *, seed: int = 0) -> Verdict:
    """Judge a run against the swept weights' run on the same seed, training that if not stored."""
    swept = load_swept(task)
    stored = seed < len(swept.scores)
    reference = swept.scores[seed] if stored else constant_run(task, swept.weights, seed)
    return compare(task, swept.weights, reference, score)


def compare(task: Task, weights: dict[str, float], swept: Score, score: Score) -> Verdict:
    """The swept weights are the exchange rates between each term's loss and the main loss.

    A bound that holds with more room than the tolerance is no miss, but the room buys no main loss.
    """
    if not math.isfinite(score.miss):
        return Verdict(math.inf, math.inf)
    ours, theirs = score.reached | score.proxies, swept.reached | swept.proxies
    miss, cost = 0.0, score.main - swept.main
    for name, goal in task.goals.items():
        error = goal.sign * goal.error(name, score.reached)
        if goal.kind == "hold" or error >= -TOLERANCE:
            miss = max(miss, abs(error))
            cost += goal.sign * weights[name] * (ours[name] - theirs[name])
    size = max(abs(swept.main), sum(abs(w * theirs[name]) for name, w in weights.items()))
    return Verdict(miss, cost / size)

"""Did a run land? It must reach its targets without paying for them in the main loss."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .swept import load_swept, swept_score
from .task import Score, Task

TOLERANCE = 0.05
RUIN_OF_SPAN, RUIN_OF_SIZE = 0.5, 5.0  # see `ruined`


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
    """Judge a run against the swept weights' run on the same seed."""
    return compare(task, load_swept(task).weights, swept_score(task, seed), score)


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
    return Verdict(miss, cost / _size(weights, swept))


def ruined(weights: dict[str, float], untrained: float, swept: Score, score: Score) -> bool:
    """Did the run diverge, or end with a main loss far above that of the swept weights' run?

    Far is half of the span from the `untrained` main loss to the swept one, which holds for a loss
    of any sign. A run that starts near its end has no span, so the weighted terms are a floor
    under it. A first loss that is huge would excuse anything, so five times the size is far too.
    """
    if not math.isfinite(score.miss):
        return True
    span = max(abs(untrained - swept.main), _weighted_terms(weights, swept))
    far = min(RUIN_OF_SPAN * span, RUIN_OF_SIZE * _size(weights, swept))
    return score.main - swept.main > far


def _size(weights: dict[str, float], swept: Score) -> float:
    return max(abs(swept.main), _weighted_terms(weights, swept))


def _weighted_terms(weights: dict[str, float], swept: Score) -> float:
    losses = swept.reached | swept.proxies
    return sum(abs(weight * losses[name]) for name, weight in weights.items())

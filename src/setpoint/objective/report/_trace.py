"""One term's history, and the questions that a report asks of it."""

import math
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from setpoint.objective.report._history import History

TOLERANCE = 0.05


class Point(NamedTuple):
    """One step, or the mean over a block of steps."""

    value: float
    weight: float
    target: float

    @property
    def gap(self) -> float:
        return self.value - self.target


class Estimate(NamedTuple):
    """Where a term is now."""

    value: float
    target: float
    uncertainty: float  # the standard error of `gap`

    @property
    def gap(self) -> float:
        return self.value - self.target


class Trace:
    """The measured steps of the term in `slot`: the whole run in blocks, and the last ones."""

    def __init__(self, history: History, slot: int, newest: Point | None = None) -> None:
        self.steps = history.steps
        self.blocks = _points(history.blocks()[1][..., slot])
        recent = history.recent()[..., slot]
        self.recent = _points(recent)
        self._measured = [not math.isnan(value) for value in recent[:, 0].tolist()]
        if newest is not None and not math.isnan(newest.value):
            self.recent.append(newest)
            self._measured.append(True)

    def keep_targeted(self) -> None:
        """Drop the steps at which the target was not known yet."""
        self.blocks = [point for point in self.blocks if not math.isnan(point.target)]
        self.recent = [point for point in self.recent if not math.isnan(point.target)]

    def has_gone_silent(self) -> bool:
        """Whether it has been absent or non-finite for much longer than is usual for it."""
        pauses = [len(list(run)) for measured, run in groupby(self._measured) if not measured]
        return bool(pauses) and not self._measured[-1] and pauses[-1] > 4 * max([5, *pauses[:-1]])

    def mean_value(self) -> float:
        """The mean over the last hundredth of the run."""
        points = self.recent[-1 - self.steps // 100 :] or self.blocks[-1:]
        return fmean(point.value for point in points) if points else math.nan

    def scale(self) -> float:
        """What an error is a fraction of: the target, or for 0 a fifth of the term's peak."""
        points = self.recent or self.blocks
        if points[-1].target:
            return abs(points[-1].target)
        return max(abs(point.value) for point in self.blocks + self.recent) / 5

    def estimate(self) -> Estimate:
        """The mean over as few last steps as the noise allows, and at most a fifth of the run."""
        recent, scale = self.recent or self.blocks[-1:], self.scale()
        noise = _noise(recent[-max(self.steps // 5, 8) :])
        needed = math.ceil(min(100 * noise / scale, 1e6) ** 2) if scale else 1
        length = max(min(needed, self.steps // 5), 1)
        # A long mean would hide a sudden change.
        for short in (2, 8, 32):
            estimate = _mean(recent[-short:], noise)
            if short < length and abs(estimate.gap) > TOLERANCE * scale + 4 * estimate.uncertainty:
                return estimate
        if length <= len(recent) or len(self.blocks) < 10:
            return _mean(recent[-length:], noise)
        blocks = self.blocks[-math.ceil(length * len(self.blocks) / self.steps) :]
        return _mean(blocks, 0.0)._replace(uncertainty=noise / math.sqrt(length))

    def swing(self) -> float:
        """The size of a lasting swing about the target that is not batch noise, or 0."""
        last_third = self.blocks[-(len(self.blocks) // 3) :]
        return max(_swing(self.recent[-max(self.steps // 3, 1) :]), _swing(last_third))

    def is_closing(self, steps: float) -> bool:
        """Whether, at its pace over the last `steps`, the gap would close within a long run."""
        blocks = self.blocks[-max(round(steps * len(self.blocks) / self.steps), 2) :]
        half = len(blocks) // 2
        before, after = _mean(blocks[:half], 0.0), _mean(blocks[half:], _noise(blocks))
        progress = abs(before.gap) - abs(after.gap) - 3 * after.uncertainty
        return progress * max(5, 20_000 / self.steps) * len(self.blocks) / half > abs(after.gap)

    def is_missing(self) -> bool:
        """Whether the last steps, on average, are off target on the side that is pushed against."""
        recent = self.recent or self.blocks
        gap, weight = _mean(recent, 0.0).gap, fmean(point.weight for point in recent)
        return gap * weight > 0 and abs(gap) > TOLERANCE * self.scale()

    def best_value(self) -> float:
        return min(self.blocks or self.recent, key=lambda point: abs(point.gap)).value

    def futile_growth(self) -> float:
        """The factor by which the weight grew with no effect on the term, or 0."""
        pushing = [point for point in self.blocks if point.weight * point.gap > 0]
        if len(pushing) < 16 or not all(p.weight * p.gap > 0 for p in self.blocks[-16:]):
            return 0.0
        peak = max(abs(point.weight) for point in pushing)
        first_high = next(i for i, point in enumerate(pushing) if abs(point.weight) > peak / 3)
        low = [point for point in pushing[:first_high] if abs(point.weight) < peak / 10]
        high = pushing[first_high:]
        if len(low) < 2 or len(high) < 2:
            return 0.0
        growth = peak / fmean(abs(point.weight) for point in low)
        pace_low, pace_high = (
            (abs(part[0].gap) - abs(part[-1].gap)) / (len(part) - 1) for part in (low, high)
        )
        now = _mean(high, 0.0).gap
        unmoved = abs(_mean(low, 0.0).gap - now) < TOLERANCE * abs(now)
        same_pace = 0 < pace_low / 4 < pace_high < 4 * pace_low
        return growth if unmoved or same_pace else 0.0


def _points(rows: Tensor) -> list[Point]:
    return [Point(*row) for row in rows.tolist() if not math.isnan(row[0])]


def _mean(points: list[Point], noise: float) -> Estimate:
    value, target = fmean(p.value for p in points), fmean(p.target for p in points)
    return Estimate(value, target, noise / math.sqrt(len(points)))


def _noise(points: list[Point]) -> float:
    """The scatter of one point, from second differences, which a smooth change hardly enters."""
    steps = [b.gap - a.gap for a, b in pairwise(points)]
    bends = [b - a for a, b in pairwise(steps)]
    return math.hypot(*bends) / math.sqrt(6 * len(bends)) if bends else 0.0


def _swing(points: list[Point]) -> float:
    if len(points) < 24:
        return 0.0
    half = len(points) // 2
    gaps = [point.gap for point in points[half:]]
    lesser_side = min(math.hypot(*(gap for gap in gaps if gap * side > 0)) for side in (-1, 1))
    size = lesser_side * math.sqrt(2 / len(gaps))
    sides = [point.gap > 0 for point in points if abs(point.gap) > size / 2]
    crossings = sum(a != b for a, b in pairwise(sides))
    # The noise is near 0 for a slow wave, 1 times the whole for white noise, and 1.63 for flips.
    noise, whole = _noise(points[half:]), math.hypot(*gaps) / math.sqrt(len(gaps))
    return size if crossings >= 3 and not 0.5 * size <= noise <= 1.55 * whole else 0.0

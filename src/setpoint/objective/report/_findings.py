"""Where each term is now, by one estimator: the mean of its last measurements, with its error."""

from typing import NamedTuple

import numpy as np

from setpoint.objective._means import FINITE
from setpoint.objective._record import FAR, FRACTION, NOISE_PER_CHANGE, Record
from setpoint.objective._steering import Course, Steering
from setpoint.objective.rules._rule import Array, latest

FEWEST = 8  # measurements from which the noise is estimated
IN_A_ROW = 3  # so many last measurements that are all surely off overrule their mean


class Findings(NamedTuple):
    """For each column of one course. NaN stands for a number that is not known."""

    value: Array
    error: Array  # the standard error of value - target
    target: Array
    tolerance: Array
    excess: Array  # how far the value is on the wrong side
    is_missed: np.ndarray
    has_diverged: np.ndarray  # it was NaN or infinite throughout the last step that had it

    def worst(self) -> int:
        """The element of a vector goal that is doing worst, by its excess in tolerances."""
        excess = np.nan_to_num(self.excess / np.fmax(self.tolerance, 1e-100), nan=-np.inf)
        return int(np.lexsort((excess, self.is_missed, self.has_diverged))[-1])


@np.errstate(all="ignore")
def examine(steering: Steering, course: Course, record: Record) -> Findings:
    """The findings for a course, from its record in `steering.records()`."""
    own = course.columns
    values, targets = record.recent.astype(float)
    in_force, final = steering.targets[own], steering.final_targets[own]
    # A target that is a multiple of a term has that term's noise, so it is averaged too. Any other
    # is taken as it is now, and values that followed a moving one are carried along with it.
    is_relative = steering.evaluator.is_relative[own]
    is_constant = steering.evaluator.is_constant[own]
    values += np.nan_to_num(in_force - targets) * ~(is_relative | is_constant)
    targets = np.where(is_relative, targets + np.nan_to_num(final - in_force), final)

    age = np.arange(len(values), 0, -1)[:, None]
    count = np.clip(record.measurements // FRACTION, 1, len(values))
    value, target = _mean(values, age <= count), _mean(targets, age <= count)
    changes = np.nan_to_num(abs(np.diff(latest(values - targets, values), axis=0)))
    changes *= age[:-1] <= np.maximum(count, FEWEST)
    # A value that is passed again and again until the next evaluation is one measurement.
    distinct = np.maximum(np.count_nonzero(changes, 0), record.measurements.clip(2, FEWEST) - 1)
    noise = NOISE_PER_CHANGE * changes.sum(0) / distinct
    error = noise / np.sqrt(np.minimum(count, distinct + 1))

    aim = steering.aim(course, target)
    # Two errors. It takes more for the worst of many elements, one of which is always unlucky, and
    # where the noise is known from few measurements (Student's t).
    sure = np.sqrt(4 + 2 * np.log(steering.elements[own])) * (1 + 2 / np.maximum(distinct, FEWEST))
    excess, last = aim.excess(value - target), (values - targets)[-IN_A_ROW:]
    last_error = noise / np.where(np.ptp(last, axis=0) > 0, 2, 1)  # unless one was passed again
    least_gap = np.clip(0, last.min(0), last.max(0))  # 0 if they lie on both sides, as noise does
    has_left = aim.excess(least_gap) > aim.tolerance + sure * last_error
    # However large the noise, a term that is off by half its target is not known to have met it.
    most = np.where(abs(target) > aim.tolerance, FAR * abs(target), np.inf)
    is_missed = (excess > np.fmax(aim.tolerance, np.fmin(sure * error, most))) | has_left
    diverged = has_diverged(steering)[own]
    value[diverged] = np.nan
    return Findings(value, error, target, aim.tolerance, excess, is_missed | diverged, diverged)


def has_diverged(steering: Steering) -> np.ndarray:
    return latest(steering.newest.channels()[FINITE], steering.last[FINITE]) == 0


def swing(gaps: Array) -> float:
    """The size of a wave about the target, or 0.

    Unlike noise, or a term that restarts, a wave is the opposite of itself half a period later.
    """
    gaps = gaps[np.isfinite(gaps)]
    if len(gaps) < 3 * FEWEST:
        return 0.0
    centred, late = gaps - gaps.mean(), gaps[len(gaps) // 2 :]
    opposition = max(-(centred[lag:] * centred[:-lag]).mean() for lag in range(1, len(gaps) // 5))
    return min(late.max(), -late.min()) if opposition > 0.8 * centred.var() else 0.0


def has_no_effect(gaps: Array, weights: Array) -> bool:
    """Whether a gap closes at the same pace under a weight that has grown fourfold."""
    if len(gaps) < 2 * FEWEST:
        return False
    paces, sizes = np.gradient(abs(gaps)), abs(weights) * (gaps * weights > 0)
    early, late = paces[(sizes > 0) & (sizes < sizes[-1] / 4)], paces[sizes > sizes[-1] / 2]
    if len(early) < 2 or len(late) < len(gaps) / 4:
        return False
    return bool(abs(np.median(early) - np.median(late)) <= abs(np.median(late)) / 3)


def _mean(points: Array, chosen: np.ndarray) -> Array:
    """It is taken about the last point, so that a constant stays exact."""
    chosen, origin = chosen & (points == points), np.nan_to_num(points[-1])
    return origin + np.where(chosen, points - origin, 0.0).sum(0) / chosen.sum(0)

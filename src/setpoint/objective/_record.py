"""What is remembered of each term's measurements: the last ones, and how the whole run went."""

import math
from typing import NamedTuple

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective._history import TARGET, VALUE
from setpoint.objective.law._signals import Mask
from setpoint.objective.rules._rule import Array, latest

# For Gaussian noise, the standard deviation is this times the mean absolute change from one
# measurement to the next. A trend or a lone wild value inflates that far less than a variance.
NOISE_PER_CHANGE = math.sqrt(math.pi) / 2
TOLERANCE = 0.05  # of the target, or of the widest gap if that is less
TOLERANCE_AT_ZERO = 0.01  # of the widest gap
FRACTION = 5  # a mean is over the last fifth of the measurements,
LONGEST_MEAN = 100  # and at most this many
LONGEST_PAUSE = 25  # the most steps that one measurement counts for
FAR = 0.5  # of the target: a larger gap is far off
PROGRESS = 0.99  # a gap must narrow to this share of its narrowest so far to count as closing
WEIGHT_POWER = 0.025  # so must 1.5 times the weight, since that may yet close it


class Aim(NamedTuple):
    """What a measurement is judged against."""

    target: Array
    side: Array
    tolerance: Array

    def excess(self, gap: Array) -> Array:
        """How far `gap` is on the wrong side."""
        return where(self.side == 0, abs(gap), self.side * gap)


class Record(NamedTuple):
    """The last axis of each array is the columns. `after` makes a new record."""

    recent: Array  # the last values and their targets, oldest first: (2, window, columns)
    measurements: Array
    first_target: Array
    pause: Array  # steps since the last
    change: Array  # the mean absolute change of the gap between two of them
    gap: Array  # value - target, averaged until its noise is well within the tolerance
    missed: Array  # at how many measurements that was surely beyond the tolerance
    worst: Array  # its largest excess
    extreme: Array  # and the value then
    narrowest: Array  # the least excess of the present miss, discounted by the weight
    stalled: Array  # steps since then
    far_off: Array  # steps for which it has been far off

    @classmethod
    def empty(cls, columns: int, window: int, dtype: type) -> "Record":
        zeros: Array = np.zeros(columns, dtype)
        recent: Array = np.full((2, window, columns), np.nan, dtype)
        unknown = dict.fromkeys(["first_target", "worst", "extreme", "narrowest"], zeros + np.nan)
        return cls(**dict.fromkeys(cls._fields, zeros) | unknown | {"recent": recent})

    @classmethod
    @np.errstate(all="ignore")
    def from_history(cls, tally: Array, last_steps: Array, side: int) -> "Record":
        """As near as a `History.tally` and the last steps' rows tell, for an old checkpoint."""
        blocks, counts = tally[0] / tally[1], tally[1, :, VALUE]
        rows = np.concatenate([blocks, last_steps])[:, [VALUE, TARGET]]
        measured_last = np.argsort(np.isfinite(rows[:, :1]), axis=0, kind="stable")
        recent = np.take_along_axis(rows, measured_last, 0)[-LONGEST_MEAN:]
        values, targets = blocks[:, VALUE], blocks[:, TARGET]
        aim = Aim(targets, np.array(side), TOLERANCE * abs(targets))
        excess = np.fmax(aim.excess(values - targets), -np.inf)
        return cls.empty(tally.shape[-1], LONGEST_MEAN, float)._replace(
            recent=recent.swapaxes(0, 1),
            measurements=counts.sum(0),
            missed=(counts * (excess > aim.tolerance)).sum(0),
            worst=excess.max(0),
            extreme=np.take_along_axis(values, excess.argmax(0)[None], 0)[0],
        )

    @np.errstate(all="ignore")
    def after(self, value: Array, aim: Aim, weight: Array, is_on: Mask, can_move: Mask) -> "Record":
        """With one more step, at which a term may be off or frozen. NaN is no measurement."""
        is_measured = np.isfinite(value)
        gap, count = value - aim.target, self.measurements + 1
        last_value, last_target = self.recent[:, -1]
        jump = abs(gap - (last_value - last_target))
        change = self.change + (jump - self.change) / minimum(count - 1, LONGEST_MEAN / 2)
        change = where(jump == jump, change, 0.0)

        noise = NOISE_PER_CHANGE * change
        longest = minimum(count / FRACTION, LONGEST_MEAN)
        memory = np.fmax(minimum((2 * noise / aim.tolerance) ** 2, longest), 1)
        gap = where(memory > 1, self.gap + (gap - self.gap) / memory, gap)
        # While three errors of this mean exceed the tolerance, the rest could be noise.
        doubt = maximum(3 * noise / np.sqrt(2 * memory - 1) - aim.tolerance, 0)
        sure_gap = np.sign(gap) * maximum(abs(gap) - doubt, 0)
        excess = aim.excess(sure_gap)
        is_missed = excess > aim.tolerance
        is_worst = ~(excess <= self.worst) | (count == 2)  # one measurement cannot show its noise

        steps = minimum(self.pause + 1, LONGEST_PAUSE) * (is_missed & is_on)
        discounted = excess * where(weight == 0, np.inf, abs(weight) ** -WEIGHT_POWER)
        is_stalled = (steps > 0) & can_move & (discounted >= PROGRESS * self.narrowest)
        is_far = (steps > 0) & (excess > FAR * abs(aim.target))
        new = Record(
            recent=np.concatenate([self.recent[:, 1:], [[value], [aim.target]]], axis=1),
            measurements=count,
            first_target=latest(self.first_target, aim.target),
            pause=0 * count,
            change=change,
            gap=gap,
            missed=self.missed + is_missed,
            worst=where(is_worst, excess, self.worst),
            extreme=where(is_worst, aim.target + sure_gap, self.extreme),
            narrowest=where(is_stalled, self.narrowest, where(is_missed, discounted, np.nan)),
            stalled=(self.stalled + steps) * is_stalled,
            far_off=(self.far_off + steps) * is_far,
        )
        if not is_measured.all():
            old = self._replace(pause=self.pause + 1)
            new = Record(*[where(is_measured, *pair) for pair in zip(new, old, strict=True)])
        return Record(*[array.astype(self.gap.dtype, copy=False) for array in new])

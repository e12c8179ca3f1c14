"""The most weight that a goal may have, so that the main loss keeps a say."""

from dataclasses import dataclass

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import TINY, Constants
from setpoint.objective.law._filter import Filter
from setpoint.objective.law._pace import Move
from setpoint.objective.law._signals import Array, Filtered, Mask
from setpoint.objective.law._yardstick import Yardstick


@dataclass(slots=True)
class Limit:
    """The range of the weight's size. Each end gives way only while the goal is stuck at it."""

    ceiling: Array
    floor: Array  # what is left of a bound's `initial_weight`
    allowance: Array  # in gradient ratios
    stable: Array  # the most weight that is thought to keep training stable
    trail: Array  # the error a longer while ago than the pace's baseline

    def update(
        self,
        weight: Array,
        seen: Filtered,
        move: Move,
        term: Filter,
        yardstick: Yardstick,
        is_first_pull: Mask,
        is_unstable: Mask,
        c: Constants,
    ) -> None:
        """Follow the yardstick, but take no weight from a gap that is not closing."""
        size, direction, ratio = abs(weight), np.sign(seen.error), yardstick.mean_ratio()
        share = where(seen.is_first, 1, seen.steps / (seen.steps + c.quickest))
        self.trail = self.trail + (move.baseline - self.trail) * share
        closed = direction * (self.trail - move.baseline)
        # 0 for a gap that closes e-fold within the patience, 1 if it stays, and more if it widens.
        pace = closed / (maximum(c.quickest, seen.steps) * (abs(self.trail) + c.near))
        stall = minimum(maximum(1 - c.patience * pace, 0), c.alarm)
        giving, is_pushing = 1 + c.give * move.steps * stall, weight * direction > 0
        self.floor = where(is_pushing, self.floor, self.floor / giving)

        is_pressed = is_pushing & (size >= c.pressed * self.ceiling)
        # At an equilibrium the ratio is the weight, and an allowance below 1 would get nowhere.
        grown = maximum(self.allowance * giving, (size >= ratio) & (stall > c.pressed))
        grown = where(is_pressed & (yardstick.obstacle == 0), grown, self.allowance)
        least = c.least_allowance * where(is_first_pull, c.first_pull, 1)
        # The main gradient may have faded. The term may then pull as hard as that did at its peak.
        most = np.fmax(c.most_allowance, c.response / 10 * yardstick.peak_ratio() / ratio)
        self.allowance = minimum(maximum(grown, least), most)
        # Short of an unreachable target the term's gradient vanishes, and the ratio has no bound.
        # But closing a gap costs the main loss at least weight × gap (weak duality), and the peak
        # gradients say what the widest gap is worth.
        budget = c.budget * yardstick.peak_ratio()
        wanted = np.fmin(self.allowance * ratio, budget * term.widest() / (abs(term.level) + TINY))

        may_fall = ~is_pushing | ((stall == 0) & (closed > seen.noise))
        kept = minimum(self.ceiling, size / c.pressed) / (1 + c.haste * move.elapsed * may_fall)
        is_too_heavy = is_unstable & is_pressed & (size > c.pressed * ratio)
        self.stable = where(is_too_heavy, size / 2, self.stable * (1 + move.steps / c.slowest))
        self.ceiling = minimum(maximum(wanted, kept), self.stable)

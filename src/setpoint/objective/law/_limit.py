"""The most weight that a goal may have, so that the main loss keeps a say."""

from dataclasses import dataclass

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import ROUNDING, TINY, Constants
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
    ascent: Array  # the share of the ceiling that a held term's weight may have below 0
    stable: Array  # the most weight that is thought to keep training stable
    recovery: Array  # steps in which that grows e-fold again
    trail: Array  # the error a longer while ago than the pace's baseline

    def update(
        self,
        weight: Array,
        seen: Filtered,
        move: Move,
        term: Filter,
        yardstick: Yardstick,
        is_unstable: Mask,
        c: Constants,
    ) -> None:
        """Follow the yardstick, but take no weight from a gap that is not closing."""
        size, is_pushing = abs(weight), weight * seen.error > 0
        stall, closed = self._progress(seen, move, c)
        giving = 1 + c.give * seen.steps * stall
        self.floor = where(is_pushing, self.floor, self.floor / giving)

        can_move = is_pushing & (yardstick.obstacle == 0)
        is_ascending = can_move & (-weight >= c.pressed * self.ascent * self.ceiling)
        self.ascent = where(is_ascending, minimum(self.ascent * giving, 1), self.ascent)

        # At an equilibrium the ratio is the weight, and an allowance below 1 would get nowhere.
        ratio, is_at_ceiling = yardstick.mean_ratio(), size >= c.pressed * self.ceiling
        is_balanced = (size >= ratio) & (stall > c.pressed)
        grown = maximum(self.allowance * giving, where(is_balanced, 1.0, 0.0))
        grown = where(can_move & is_at_ceiling, grown, self.allowance)
        self.allowance = minimum(maximum(grown, c.least_allowance), c.most_allowance)
        # Short of an unreachable target the term's gradient vanishes, and the ratio has no bound.
        # But closing a gap costs the main loss at least weight × gap (weak duality), and the peak
        # gradients say what the widest gap is worth.
        budget = c.budget * yardstick.peak_ratio() * term.widest()
        wanted = np.fmin(self.allowance * ratio, budget / (abs(term.level) + TINY))

        # One leap may be a wild batch, and is soon forgotten. Each further one is kept for longer.
        is_too_heavy = is_unstable & is_pushing & is_at_ceiling & (size > c.pressed * ratio)
        self.recovery = minimum(self.recovery * (1 + c.alarm * is_too_heavy), c.slowest)
        self.stable = where(is_too_heavy, size / 2, self.stable * (1 + move.steps / self.recovery))

        may_fall = ~is_pushing | ((stall == 0) & (closed > seen.noise))
        # A weight that holds the ceiling up must count as being at it, however that is rounded.
        # An ascent that has passed its target holds nothing up, or the term would run away.
        in_use = size / where(is_pushing & (weight < 0), self.ascent, 1) / (c.pressed + ROUNDING)
        kept = minimum(self.ceiling, in_use) / (1 + c.haste * move.elapsed * may_fall)
        self.ceiling = minimum(maximum(wanted, kept), self.stable)

    def _progress(self, seen: Filtered, move: Move, c: Constants) -> tuple[Array, Array]:
        """The stall, and by how much the error has closed of late.

        The stall is 0 for a gap that closes e-fold within the patience, 1 for one that stays, and
        more for one that widens.
        """
        share = where(seen.is_first, 1, seen.steps / (seen.steps + c.quickest))
        self.trail = self.trail + (move.baseline - self.trail) * share
        closed = np.sign(seen.error) * (self.trail - move.baseline)
        rate = closed / (maximum(c.quickest, seen.steps) * (abs(self.trail) + c.near))
        return minimum(maximum(1 - c.patience * rate, 0), c.alarm), closed

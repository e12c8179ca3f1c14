"""Saturation: the most weight that a goal may have, so that the main loss keeps a say."""

from dataclasses import dataclass

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import BACK_OFF, LASTING, RETUNE, STEADY, TINY, Constants
from setpoint.objective.law._filter import Filter
from setpoint.objective.law._pace import Pace
from setpoint.objective.law._signals import Array, Mask, Period
from setpoint.objective.law._stage import Stage
from setpoint.objective.law._yardstick import STANDSTILL, Yardstick


@dataclass(slots=True)
class Limit(Stage):
    """The least of an allowance of gradient ratios, a budget and a ceiling for stability."""

    allowance: Array
    leeway: Array  # a factor on the allowance and the budget, for as long as it costs nothing
    progress: Array  # the share of the error that has lately closed in a measurement
    ceiling: Array
    low: Array  # the range of the weight
    high: Array
    at_limit: Array  # about how many steps the weight has been there, or behind an obstacle

    def is_pressed(self, period: Period) -> Mask:
        """Whether the goal is missed with its weight at the limit."""
        bound = where(period.error > 0, self.high, -self.low)
        return (abs(period.weight) >= 0.8 * bound) & (period.weight * period.error > 0)

    def is_free(self) -> Mask:
        return self.at_limit <= LASTING

    def count_steps(self, steps: Array, pressed: Mask, is_blocked: Mask) -> None:
        """`steps` are what the new measurements count for."""
        fading = np.floor(self.at_limit * maximum(1 - steps / (2 * LASTING), 0))
        counted = where(pressed, self.at_limit + steps, fading)
        self.at_limit = where(is_blocked, self.at_limit + RETUNE, counted)

    def follow_progress(self, period: Period, term: Filter, pace: Pace, c: Constants) -> None:
        closed = (pace.baseline - period.error) * np.sign(period.error)
        # A term that grows from near 0 is on its way long before its gap shows it.
        from_zero = abs(term.level + period.target) / term.scale
        from_zero = where(term.level * period.target < 0, from_zero, np.inf)
        distance = np.fmin(abs(pace.baseline), from_zero) + c.near
        spacing = pace.spacing(c)
        speed = closed * spacing / (c.baseline_lag * pace.time_scale * distance)
        gain = period.measurements * spacing / c.progress_memory
        self.progress = self.progress + where(gain > 0, gain * (speed - self.progress), 0.0)

    def restraint(self, descent: Array, age: Array, c: Constants) -> Array | float:
        """A divisor for the limit and its growth, while both the main loss and the gap still fall.

        The two are then not yet in conflict, and the run may just be slow, as in a warm-up. More
        weight would only bend its start. Both are judged over the run's `age`, in measurements.
        """
        if not np.count_nonzero(descent > c.steep):
            return 1.0
        both = maximum(minimum(c.closing_worth * self.progress * age, descent - c.steep), 0)
        return 1 + c.restraint * both * (self.allowance > c.modest) / (1 + (c.young / age) ** 2)

    def give_way(
        self,
        period: Period,
        pressed: Mask,
        term: Filter,
        pace: Pace,
        yardstick: Yardstick,
        share: Array,
        c: Constants,
    ) -> None:
        """Raise the allowance while the goal is stuck at it. A negative weight may use `share`."""
        spacing = 1 / maximum(pace.density, 1 / LASTING)
        closing = c.patience * self.progress / spacing
        stall = minimum(maximum(1 - closing, 0), c.alarm) * pressed
        # A noisy term that has not moved may be frozen in part, or in a warm-up. It gets only
        # enough for the ratio to rise and follow, as it does on a model that responds.
        has_moved = term.has_moved() | (closing < -1)
        may_grow = has_moved | (term.noise < c.quiet) | (share * self.allowance < c.unproven)
        growth = c.give * period.measurements * spacing * stall * may_grow / period.restraint
        grown = maximum(self.allowance * (1 + growth), c.rescue * period.is_collapsing)
        self._set_allowance(grown, stall > 0.8, period, yardstick, share, c)

        is_spent = (self.allowance >= c.most_allowance) & has_moved & (yardstick.obstacle == 0)
        self._stretch(period, pressed, minimum(stall, 1) * (is_spent & (term.noise > c.quiet)), c)

    def _set_allowance(
        self,
        wanted: Array,
        is_stalled: Mask,
        period: Period,
        yardstick: Yardstick,
        share: Array,
        c: Constants,
    ) -> None:
        """At least what a stalled goal is using, and at most what a blocked one is."""
        mean_weight = abs(period.integral) * period.presence
        used = mean_weight / (where(period.integral < 0, share, 1) * yardstick.ratio)
        # At an equilibrium the ratio follows the weight, and would take it down with it.
        least = minimum(used, c.unproven / share) * (is_stalled & ~self.is_free())
        most = where(
            yardstick.obstacle > 0, np.fmin(used, self.allowance), c.most_allowance / share
        )
        self.allowance = maximum(np.fmin(np.fmax(wanted, least), most), c.least_allowance)

    def _stretch(self, period: Period, pressed: Mask, need: Array, c: Constants) -> None:
        """A gradient that is mostly noise needs many ratios. The main loss shows if they harm."""
        change = where(pressed, where(period.standing < c.unharmed, need, -1), -0.2)
        leeway = self.leeway * (1 + c.leeway_give * period.measurements * change)
        self.leeway = minimum(maximum(leeway, 1), c.most_leeway)

    def back_off(self, is_unstable: Mask, weight: Array) -> None:
        """Put a ceiling well below a weight that has long been at its limit."""
        is_there = abs(weight) >= 0.8 * maximum(self.high, -self.low)
        is_cut = is_unstable & is_there & (self.at_limit > 2 * LASTING)
        self.ceiling = where(is_cut, abs(weight) / BACK_OFF, self.ceiling)
        self.low, self.high = maximum(self.low, -self.ceiling), minimum(self.high, self.ceiling)

    def watch_noise(
        self, period: Period, before: Array, after: Array, ratio: Array, c: Constants
    ) -> None:
        """Let the ceiling rise, and back off when a quiet term under a heavy weight shakes."""
        has_ceiling = self.ceiling < np.inf
        if not np.count_nonzero(has_ceiling | (self.at_limit > 2 * LASTING)):
            return  # the usual case, in which nothing below would change anything
        shakes = (before < STEADY) & (after > 1.3 * before + where(has_ceiling, 0.002, 0.02))
        is_heavy = abs(period.weight) > 0.9 * ratio
        # A quick model shakes with the weight's own moves, but then the gap is closing.
        is_stalled = c.patience * self.progress < 0.5
        self.ceiling = self.ceiling * (1 + c.recovery * period.measurements)
        self.back_off(shakes & is_heavy & is_stalled, period.weight)

    def budget(self, period: Period, term: Filter, yardstick: Yardstick, c: Constants) -> Array:
        """The limit on a term whose gradient vanishes short of its target. NaN without gradients.

        The ratio then grows without end. But closing a gap costs the main loss at least
        weight × gap (weak duality), and the peak gradients say what the whole span is worth.
        """
        slack = c.budget + c.budget_noise * term.noise * (self.ceiling == np.inf)
        slack = minimum(where(yardstick.has_faded(), slack, np.inf), c.most_allowance)
        # A term that has faded without moving, at no cost to the main loss, has collapsed instead.
        has_collapsed = ~term.has_moved() & (period.standing < c.unharmed)
        slack = where(has_collapsed | (yardstick.obstacle == STANDSTILL), np.inf, slack)
        spans = (term.span + term.scale / 5) / (abs(term.level) + TINY)
        return yardstick.main_peak / yardstick.term_peak * spans * slack

    def size(self, pressed: Mask, ratio: Array, budget: Array, c: Constants) -> Array:
        """The limit, before the user's options and the ceiling."""
        size = self.leeway * np.fmin(minimum(self.allowance, c.most_allowance) * ratio, budget)
        slewed = maximum(self.high, -self.low) * (1 + c.slew)
        return where(pressed & ~self.is_free(), minimum(size, slewed), size)

"""Saturation: the most weight that a goal may have, so that the main loss keeps a say."""

from dataclasses import dataclass

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import BACK_OFF, QUIET, RETUNE, TINY, Constants
from setpoint.objective.law._filter import Filter
from setpoint.objective.law._pace import Pace
from setpoint.objective.law._signals import Array, Mask, Period
from setpoint.objective.law._stage import Stage
from setpoint.objective.law._yardstick import Yardstick

LASTING = 25  # steps at the limit, after which that is no passing touch


@dataclass(slots=True)
class Limit(Stage):
    """The least of an allowance of gradient ratios, a budget, and a ceiling for stability."""

    allowance: Array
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

    def count_steps(self, period: Period, is_stuck: Mask) -> None:
        fading = np.floor(self.at_limit * (1 - period.measurements / (2 * LASTING)))
        self.at_limit = where(is_stuck, self.at_limit + RETUNE, fading)

    def give_way(
        self,
        period: Period,
        pressed: Mask,
        term: Filter,
        pace: Pace,
        yardstick: Yardstick,
        most: Array,
        c: Constants,
    ) -> None:
        """Raise the allowance while the goal is stuck at it, and lower it while the gap closes."""
        closed = (pace.baseline - period.error) * np.sign(period.error)
        # A term that grows from near 0 is on its way long before its gap shows it.
        from_zero = abs(term.level + period.target) / term.scale + c.near / 2
        from_zero = where(term.level * period.target < 0, from_zero, np.inf)
        distance = np.fmin(abs(pace.baseline) + c.near, from_zero)
        speed = closed / (c.baseline_lag * pace.time_scale * distance)
        spacing = pace.spacing(c)
        holds = pace.is_holding() & self.is_free() & (period.weight != 0)
        growth = where(holds, spacing, (spacing - c.patience * speed) * pressed)
        allowance = self.allowance * np.exp(minimum(c.give * period.measurements * growth, 1))
        # Without noise, a model may stand still only because its steps are lost in rounding.
        blocked = where(term.noise < QUIET, 3.0, abs(period.integral) / yardstick.ratio)
        most = where(yardstick.is_blocked(), blocked, most)
        self.allowance = maximum(np.fmin(allowance, most), c.least_allowance)

    def back_off(self, is_unstable: Mask, integral: Array) -> None:
        """Put a ceiling well below a weight that has long been at its limit."""
        is_cut = is_unstable & (self.at_limit > 2 * LASTING)
        self.ceiling = where(is_cut, abs(integral) / BACK_OFF, self.ceiling)
        self.low, self.high = maximum(self.low, -self.ceiling), minimum(self.high, self.ceiling)

    def recover(self, period: Period, is_noisier: Mask, ratio: Array, c: Constants) -> None:
        """Let the ceiling rise, until the term begins to shake again."""
        is_there = abs(period.integral) > 0.9 * maximum(self.ceiling, ratio)
        self.ceiling = self.ceiling * (1 + c.recovery * period.measurements)
        self.back_off(is_noisier & is_there, period.integral)

    def budget(self, term: Filter, yardstick: Yardstick, c: Constants) -> Array:
        """The limit on a term whose gradient vanishes short of its target. NaN without gradients.

        The ratio then grows without end. But closing a gap costs the main loss at least
        weight × gap (weak duality), and the peak gradients say what the whole span is worth.
        """
        slack = c.budget + c.budget_noise * term.noise * (self.ceiling == np.inf)
        peak_ratio = yardstick.main_peak / yardstick.term_peak
        return peak_ratio * spans_per_gap(term) * minimum(slack, c.most_allowance)

    def size(self, pressed: Mask, ratios: tuple[Array, Array], budget: Array, c: Constants) -> Array:
        """The limit, before the user's options and the ceiling. `ratios` are the last and the new."""
        last = maximum(self.high, -self.low)
        # A falling allowance is only owed: to lower the weight at once would start an oscillation.
        allowance = np.fmax(self.allowance, pressed * last / ratios[0])
        size = np.fmin(minimum(allowance, c.most_allowance) * ratios[1], budget)
        return where(pressed & ~self.is_free(), minimum(size, last * (1 + c.slew)), size)


def spans_per_gap(term: Filter) -> Array:
    return (term.span + term.scale / 5) / (abs(term.level) + TINY)

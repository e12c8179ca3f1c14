"""Follows the main loss, by differences alone, so that an added constant changes nothing."""

from dataclasses import dataclass

import numpy as np
from numpy import fmax, fmin, where

from setpoint.objective.law._constants import RETUNE, SETTLING, Constants
from setpoint.objective.law._signals import Array
from setpoint.objective.law._stage import Stage


@dataclass(slots=True)
class MainLoss(Stage):
    """Its range so far, and two running means whose memories grow with the run."""

    main_high: Array
    main_low: Array
    main_recent: Array
    main_earlier: Array  # it never rises, since recovering lost ground is no descent

    @classmethod
    def fresh(cls, goals: int) -> "MainLoss":
        return cls(*np.full((4, goals), np.nan))

    def update(self, main: Array | float, count: Array, step: int, c: Constants) -> Array:
        """Returns where `main` stood in the range, from 0 at the low end to 1."""
        high, low, width = self.main_high, self.main_low, self.width()
        reach = where((count > 2 * SETTLING) & (width > 0), width, np.inf)  # against wild values
        tamed = where(main == main, fmin(fmax(main, low - reach), high + reach), np.nan)
        self.main_high, self.main_low = fmax(high, tamed), fmin(low, tamed)

        retunings = step / RETUNE
        self.main_recent = _followed(self.main_recent, tamed, c.recent_share * retunings)
        earlier = _followed(self.main_earlier, self.main_recent, c.earlier_share * retunings)
        self.main_earlier = fmin(self.main_earlier, earlier)
        return (main - low) / width

    def width(self) -> Array:
        return self.main_high - self.main_low

    def descent(self) -> Array:
        """The share of its range by which it has lately fallen: 0.2 to 0.3 at first, then 0."""
        return fmax((self.main_earlier - self.main_recent) / self.width(), 0)


def _followed(mean: Array, value: Array, lag: Array | float) -> Array:
    """A running mean's next value. Where one of the two is NaN, the other."""
    moved = mean + (value - mean) / (1 + lag)
    return where(moved == moved, moved, fmax(mean, value))

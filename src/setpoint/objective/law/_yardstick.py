"""Estimates the gradient ratio: the weight at which a term pulls as hard as the main loss."""

import math
from dataclasses import dataclass

import numpy as np
from numpy import fmax, fmin, maximum, minimum, where

from setpoint.objective.law._constants import NEGLIGIBLE, ROUNDING, TINY, Constants
from setpoint.objective.law._filter import Filter
from setpoint.objective.law._signals import Array, Mask, Observation

NO_GRADIENT, STANDSTILL = 1.0, 2.0  # obstacles, which no weight can overcome


def is_measuring_step(age: float) -> bool:
    """Whether gradients are due, `age` steps after a goal's start: at 0, 3, 8, 15, 24, ..."""
    return age >= 0 and age + 1 == math.isqrt(int(age) + 1) ** 2


@dataclass(slots=True)
class Yardstick:
    """From gradients where they can be seen, and else from how much the main loss varies."""

    ratio: Array
    main_peak: Array  # the largest gradient norms so far
    term_peak: Array
    parameter_sum: Array
    obstacle: Array  # one of the two above, or 0
    presence: Array  # the share of the steps that have the term's loss
    main_high: Array  # the main loss's range
    main_low: Array
    loss_size: Array

    def read_gradients(
        self, seen: Observation, term: Filter, side: Array, weight: Array, c: Constants
    ) -> None:
        """`weight` is a size."""
        term_norm, main_norm, parameter_sum = seen.term_norm, seen.main_norm, seen.parameter_sum
        assert term_norm is not None and main_norm is not None and parameter_sum is not None
        # A term near 0, such as a KL at its start, has less gradient than it will have at its
        # target: for a quadratic, as the root of the value. A missed bound has no other to pull by.
        value, is_missed = abs(term.level + seen.target) + TINY, side * term.level > 0
        nearness = where(is_missed, 1, minimum(value / abs(seen.target), 1))
        is_telling = (nearness > NEGLIGIBLE) & (term.count > 0) & (term.outlying == 0)

        last_peak, pulls = self.main_peak, (main_norm, weight * term_norm)
        self.main_peak = where(term.outlying == 0, fmax(last_peak, main_norm), last_peak)
        has_converged = minimum(*pulls) > c.pressed * maximum(*pulls)
        has_converged |= main_norm <= c.converged * self.main_peak
        is_stopped = (parameter_sum == self.parameter_sum) & ~has_converged
        is_cut = (term_norm == 0) & is_telling & (seen.loss != 0)
        obstacle = where(is_cut, NO_GRADIENT, STANDSTILL * is_stopped)
        self.obstacle = where(term_norm == term_norm, obstacle, self.obstacle)
        self.parameter_sum = where(term_norm > 0, parameter_sum, self.parameter_sum)

        # What is left of a converged model's gradient is no measure of what it takes to move it.
        # If the model has never moved at all, even the peak may be no more than rounding residue.
        is_residue = is_stopped & (main_norm == last_peak)
        least = self.main_peak * where(is_residue, 1 / c.converged, c.converged)
        ratio = maximum(main_norm, least) / term_norm * np.sqrt(nearness)
        # At an equilibrium the ratio is the weight, so up to there no averaging is needed.
        blend = self.ratio * np.sqrt(ratio / self.ratio) ** nearness
        blend = maximum(blend, minimum(ratio, weight * self.presence))
        is_sound = is_telling & (ratio > 0) & (ratio < np.inf)
        self.ratio = where(is_sound, where(self.term_peak > 0, blend, ratio), self.ratio)
        self.term_peak = where(is_sound, maximum(self.term_peak, term_norm), self.term_peak)

    def follow_losses(self, seen: Observation, term: Filter, noise: Array, c: Constants) -> Mask:
        """Returns where the main loss is above its whole range: by a margin, if there is noise."""
        # A loss of 0 has no gradient, unless it only stands in for what is measured.
        is_present = (seen.loss == seen.loss) & ((seen.loss != 0) | (seen.value != 0))
        news = (is_present - self.presence) * (term.count > 0)
        self.presence = maximum(self.presence + news / c.memory, 1 / c.memory)
        # Once the range is known, a spike can widen it no more than e-fold.
        high, low = self.main_high, self.main_low
        is_known = (term.count > c.longest_spike) & (high > low)
        reach = (high - low) / c.longest_spike
        tamed = where(is_known, minimum(maximum(seen.main, low - reach), high + reach), seen.main)
        self.main_high, self.main_low = fmax(high, tamed), fmin(low, tamed)
        return seen.main > high + reach * (noise > c.leap)

    def read_values(
        self, seen: Observation, term: Filter, noise: Array, weight: Array, c: Constants
    ) -> None:
        """Set the ratio of the goals that have had no gradients. `weight` is a size."""
        loss, size = abs(seen.loss), abs(seen.target) + term.widest()
        mean = self.loss_size + (loss - self.loss_size) / np.clip(term.count, 1, c.memory)
        self.loss_size = where(seen.loss == seen.value, size, where(loss > 0, mean, self.loss_size))
        # A range ignores an added constant. A loss that is constant, or is 0 but for rounding as
        # GRPO's is, gives no hint: take 1.
        width = self.main_high - self.main_low
        width = where(width > ROUNDING * (self.main_high * self.main_low <= 0), width, 1.0)
        worth = width / self.loss_size
        # From its minimum, a main loss rises too slowly for its range to be a yardstick. But once
        # the term has responded, the cost vouches for the weight: for a quadratic, the weight is
        # twice the rise over the gap that was closed.
        closed = (term.widest() - abs(term.level)) / size
        vouched = where(closed > c.response * noise, minimum(weight, 2 * worth / closed), 0.0)
        ratio = maximum(c.variation * worth, vouched)
        is_known = (self.term_peak == 0) & (self.loss_size > 0) & (term.count > 1)
        self.ratio = where(is_known & (ratio < np.inf), ratio, self.ratio)

    def mean_ratio(self) -> Array:
        """A term that most batches lack needs more weight for the same mean pull."""
        return self.ratio / self.presence

    def peak_ratio(self) -> Array:
        """The same from the largest gradients so far. NaN without any."""
        return where(self.term_peak > 0, self.main_peak / (self.term_peak * self.presence), np.nan)

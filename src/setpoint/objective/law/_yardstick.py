"""Estimates the gradient ratio: the weight at which a term pulls as hard as the main loss."""

from dataclasses import dataclass

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import QUIET, RESIDUE, SIGNIFICANT, TINY, Constants
from setpoint.objective.law._filter import Filter
from setpoint.objective.law._main_loss import MainLoss
from setpoint.objective.law._signals import Array, Mask, Observation
from setpoint.objective.law._stage import Stage

NO_GRADIENT, STANDSTILL = 1.0, 2.0  # obstacles, which no weight can overcome


@dataclass(slots=True)
class Yardstick(Stage):
    """From gradients where they can be seen, and else from how much the main loss varies."""

    ratio: Array
    evidence: Array  # the summed trust in the gradients so far, up to 1
    main_peak: Array  # the largest gradient norms so far
    term_peak: Array
    term_norm: Array  # the last one
    parameter_sum: Array
    obstacle: Array  # one of the two above, or 0
    loss_size: Array

    def read_gradients(
        self, seen: Observation, weight: Array, level: Array, scale: Array, is_missed: Mask
    ) -> Mask:
        """Take in one measurement. Returns whose batch had nothing to show.

        `weight` is a size, `level` the filtered gap, and `is_missed` the bounds that do not hold.
        """
        term, main, parameter_sum = seen.term_norm, seen.main_norm, seen.parameter_sum
        assert term is not None and main is not None and parameter_sum is not None
        # A term near 0, such as a KL at its start or a batch without the rare case, has a smaller
        # gradient than it will have at its target, and a batch with that case a larger one. For a
        # quadratic, it goes as the root of the value.
        usual = abs(level + seen.target) + TINY
        value = where(seen.value == seen.loss, abs(seen.value) + TINY, usual)
        trust = minimum(value / maximum(abs(seen.target), usual), 1)
        ratio = main / term

        has_converged = (abs(weight * term - main) <= main / 10) | (main <= QUIET * self.main_peak)
        is_still = (parameter_sum == self.parameter_sum) & ~has_converged
        is_cut = (term == 0) & (trust > QUIET) & ((main != 0) | (self.obstacle == NO_GRADIENT))
        obstacle = where(is_cut, NO_GRADIENT, STANDSTILL * is_still)
        self.obstacle = where(term == term, obstacle, self.obstacle)
        self.parameter_sum = where(term > 0, parameter_sum, self.parameter_sum)

        good = (ratio > 0) & (ratio < np.inf) & (trust > QUIET)
        excess = np.clip(value / maximum(usual, scale), 1, SIGNIFICANT**2)
        # A term that must be pulled away from 0 has only its present gradient to be pulled by.
        expected = ratio * np.sqrt(where(is_missed, 1, trust) * excess)
        share = trust / (self.evidence + trust)
        blend = minimum(expected**share * self.ratio ** (1 - share), SIGNIFICANT * expected)
        # Once there is evidence, one batch may be wild. Before that, the earlier ones may.
        rise = where(self.evidence < 1, np.inf, SIGNIFICANT)
        blend = where(self.evidence < 1, maximum(blend, expected / SIGNIFICANT), blend)
        blend = np.fmin(blend, rise * self.ratio)
        # At an equilibrium the ratio is the weight, so up to there no averaging is needed.
        self.ratio = where(good, maximum(blend, minimum(ratio, weight)), self.ratio)
        self.evidence = where(good, minimum(self.evidence + trust, 1), self.evidence)
        self.main_peak = where(good, _raised(self.main_peak, main, rise), self.main_peak)
        self.term_norm = where(good, term, self.term_norm)
        self.term_peak = where(good, _raised(self.term_peak, term, rise), self.term_peak)
        return (term == term) & (trust <= QUIET)

    def has_faded(self) -> Mask:
        """Whether the term's gradient is clearly below its peak."""
        return self.term_norm < 0.8 * self.term_peak

    def discount_residue(self, seen: Observation, term: Filter) -> None:
        """Raise the ratio where a model may have converged to the last bit.

        Its gradient is then rounding residue, and a pull of that size cannot move it. The signs are
        a standstill, and a gap that has neither noise nor ever narrowed.
        """
        assert seen.main_norm is not None and seen.term_norm is not None
        is_untouched = abs(abs(seen.value - seen.target) - term.span) <= QUIET * term.span
        is_residue = (self.obstacle == STANDSTILL) & is_untouched & (term.noise < QUIET)
        raised = np.fmax(self.ratio, RESIDUE * seen.main_norm / seen.term_norm)
        self.ratio = where(is_residue & (seen.term_norm > 0), raised, self.ratio)

    def read_values(
        self,
        seen: Observation,
        weight: Array,
        main: MainLoss,
        term: Filter,
        jitter: Array,
        c: Constants,
    ) -> None:
        """Set the ratio of the goals without gradients. An added constant does not change it.

        `weight` is a size, and `jitter` the noise of the last few measurements.
        """
        # A loss that is constant, or 0 but for rounding as GRPO's is, gives no hint: take 1.
        width = main.width()
        width = where(width > 1e-6 * (main.main_high * main.main_low <= 0), width, 1.0)

        loss = abs(seen.loss)
        mean = where(self.loss_size > 0, self.loss_size + (loss - self.loss_size) / 5, loss)
        own_size = term.scale + abs(term.level)
        self.loss_size = where(
            seen.loss == seen.value, own_size, where(loss > 0, mean, self.loss_size)
        )

        # From its minimum, a main loss rises too slowly for its range to be a yardstick. But once
        # the term has responded, what that cost the main loss vouches for the weight in use.
        closed = (term.span - abs(term.level)) / own_size
        has_responded = (closed > c.response * jitter) & (self.obstacle == 0)
        worth = width / self.loss_size
        vouched = where(has_responded, minimum(weight, c.secant * worth / closed), 0.0)
        ratio = maximum(c.variation * worth, vouched)
        # Under a target of 0 the first value is the whole size, and it may be wild.
        has_size = (self.loss_size > 0) & ((term.count > 1) | (seen.target != 0))
        self.ratio = where((self.evidence == 0) & has_size, ratio, self.ratio)


def _raised(peak: Array, norm: Array, rise: Array) -> Array:
    return maximum(peak, np.fmin(norm, rise * peak))

"""Separates the gap between a term and its target from noise and spikes, by Holt's method."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import LONGEST_SPIKE, SETTLING, SIGNIFICANT, TINY, Constants
from setpoint.objective.law._signals import Array, Mask
from setpoint.objective.law._stage import Stage

ONE = np.array(1.0)  # NumPy converts a Python float anew in each operation


class FilterGains(NamedTuple):
    level: Array
    trend: Array
    outlier: Array  # in sizes
    scale: Array  # infinite while there is none, which makes every error 0


@dataclass(slots=True)
class Filter(Stage):
    """A term's "size" is `scale + abs(level)`, and its "error" is `asinh(level / scale)`."""

    level: Array  # the filtered gap, value - target
    trend: Array  # its change from one measurement to the next
    outliers: Array  # how many came last in a row
    pending: Array  # measurements since the last retuning
    squares: Array  # the sum of their squared residuals, in sizes
    count: Array  # measurements before those
    noise: Array  # the residuals' RMS, in sizes
    span: Array  # the widest gap so far
    scale: Array  # the gap that makes an error of about 1, or 0 while there is none

    def gains(self, c: Constants, spacing: Array = ONE) -> FilterGains:
        """A measurement counts for `spacing` steps, so rare ones are averaged less."""
        lag = (c.lag * np.sqrt(self.noise) + c.skew_lag * self.noise * self.noise) / spacing
        level = 1 / (1 + minimum(lag, c.lag_share * self.count))
        has_scale = self.scale > 0
        trend = c.trend_gain * level * (has_scale & (self.count > 1))
        outlier = c.outlier + c.outlier_noise * self.noise
        return FilterGains(level, trend, outlier, where(has_scale, self.scale + TINY, np.inf))

    def update(self, gap: Array, gains: FilterGains) -> tuple[Array, Array, Array | None]:
        """The error, its slope, and after any outlier each residual over its outlier threshold."""
        size = gains.scale + abs(self.level)
        expected = self.level + self.trend
        residual = gap - expected
        surprise, leap = residual / size, None
        is_outlier = abs(surprise) > gains.outlier
        if np.count_nonzero(is_outlier) or np.count_nonzero(self.outliers):
            is_outlier |= (self.outliers > 0) & (SIGNIFICANT**2 * abs(surprise) > gains.outlier)
            is_outlier &= abs(gap) > abs(self.level)  # towards the target, no value is wild
            self.outliers = (self.outliers + 1) * is_outlier
            leap = is_outlier * surprise / gains.outlier
            is_spike = self._is_spike()
            kept = ~is_spike / maximum(abs(leap), 1)
            residual, surprise = kept * residual, kept * surprise
            expected = where(is_spike, self.level, expected)
        self.squares = self.squares + surprise * surprise
        self.pending = self.pending + ONE
        correction = gains.level * residual
        self.level = expected + correction
        self.trend = self.trend + gains.trend * correction
        return np.arcsinh(self.level / gains.scale), self.trend / size, leap

    def retune(self, gap: Array, target: Array, c: Constants) -> None:
        """Learn the noise, span and scale. `gap` is the last measurement's, or NaN."""
        pending, variance = self.pending, self.noise * self.noise
        self.count = self.count + pending
        memory = minimum(self.count, c.noise_memory * (1 + c.skew_lag * variance)) + TINY
        squares = where((self.scale > 0) & ~self._is_spike(), self.squares, pending * variance)
        self.noise = np.sqrt(minimum(abs(variance + (squares - pending * variance) / memory), 100))
        self.squares = self.pending = 0 * pending

        size, reached = abs(target), np.fmin(abs(self.level), abs(gap))
        is_settled = (self.count > SETTLING) & (self.span > 0)
        span = where(
            is_settled, minimum(maximum(reached, self.span), 2 * self.span + size), reached
        )
        # Errors are relative to the target, unless it is next to 0 or far from all values.
        scale = where(size <= 1e-5 * span, span, minimum(size, c.span_scale * span + size / 100))
        is_new = (pending > 0) & (target == target)
        self.span, self.scale = where(is_new, span, self.span), where(is_new, scale, self.scale)

    def has_moved(self) -> Mask:
        """Whether the gap has closed by a good part of its span."""
        return abs(self.level) < 0.8 * self.span

    def error(self) -> Array:
        return np.arcsinh(self.level / (self.scale + TINY)) * (self.scale > 0)

    def _is_spike(self) -> Mask:
        """Only a run's first outlier counts, so a spike cannot widen the clip that stops it."""
        return (self.outliers > 1) & (self.outliers <= LONGEST_SPIKE)

"""Separates the gap between a term and its target from batch noise and wild values."""

from dataclasses import dataclass

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import NEGLIGIBLE, TINY, Constants
from setpoint.objective.law._signals import Array, Filtered


@dataclass(slots=True)
class Filter:
    """A running mean that is the longer the noisier the term is."""

    level: Array  # the filtered gap, value - target
    variance: Array  # of the surprises
    span: Array  # the widest gap that two measurements in a row have shown
    count: Array  # measurements so far
    idle: Array  # steps since the last
    outlying: Array  # steps for which they have been outliers

    def update(self, value: Array, target: Array, c: Constants) -> Filtered:
        """A goal that has no measurement stays as it is."""
        is_measured = abs(value - target) < TINY**-0.5  # or dividing it could overflow
        gap, target_size = where(is_measured, value - target, self.level), np.fmax(abs(target), 0)
        is_first, lasting_gap = is_measured & (self.count == 0), minimum(abs(self.level), abs(gap))
        steps = (self.idle * (self.count > 0) + 1) * is_measured
        self.idle = (self.idle + 1) * ~is_measured
        self.level = where(is_first, gap, self.level)

        scale, noise = self._scale(target_size, c), np.sqrt(self.variance)
        size = scale + abs(self.level) + TINY
        surprise = (gap - self.level) / size
        # An outlier is clipped, and those that follow it are dropped until they prove to be a real
        # change. A value that is nearer to the target can do no harm, so it is never an outlier.
        threshold = c.outlier + c.outlier_noise * noise
        is_outlier = (abs(surprise) > threshold) & (abs(gap) > abs(self.level)) & (scale > 0)
        is_dropped = is_outlier & (self.outlying > 0) & (self.outlying + steps <= c.longest_spike)
        self.outlying = (self.outlying + steps) * (is_outlier | ~is_measured)
        is_used = is_measured & ~is_dropped
        accepted = where(is_outlier, np.copysign(threshold, surprise), surprise) * is_used

        # Skewed noise must be averaged before asinh, or its rare large values lose their mean.
        lag = c.lag * noise / maximum(steps, 1)
        self.level = self.level + size * accepted / (1 + minimum(lag, self.count / c.memory))
        self.span = maximum(self.span, lasting_gap * is_used)
        self.count = self.count + is_used
        memory = minimum((self.count + 1) / 2, c.noise_memory)  # the first guess fades as count⁻²
        news = (accepted * accepted - self.variance) / memory
        self.variance = self.variance + where(is_used & ~is_first & (scale > 0), news, 0.0)
        error = np.arcsinh(self.level / (self._scale(target_size, c) + TINY))
        return Filtered(steps, is_first, error, surprise, noise)

    def widest(self) -> Array:
        """The widest gap so far, the present one included."""
        return maximum(self.span, abs(self.level))

    def _scale(self, target_size: Array, c: Constants) -> Array:
        """The target's size, unless that is next to 0, or is mostly an offset of all the values."""
        widest = self.widest()
        scale = minimum(target_size, c.span_scale * widest + NEGLIGIBLE * target_size)
        return where(target_size <= NEGLIGIBLE**2 * widest, widest, scale)

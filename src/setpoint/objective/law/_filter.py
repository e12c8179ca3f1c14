"""Separates a term's distance from its target from its noise."""

from dataclasses import dataclass

import numpy as np
from numpy import maximum, minimum

from setpoint.objective.law._constants import Constants
from setpoint.objective.law._signals import TINY, Array
from setpoint.objective.law._stage import Stage


@dataclass(slots=True)
class Filter(Stage):
    count: Array
    level: Array
    trend: Array
    noise: Array
    highest: Array
    lowest: Array
    scale: Array
    trim: Array

    def update(self, gap: Array, target: Array, memory: Array, c: Constants) -> None:
        self.count = count = self.count + 1
        young = count.min() <= 8
        if young:
            self.level = np.where(count == 1, gap, self.level)
        size = self.scale + abs(self.level) + TINY
        expected = self.level + self.trend
        widest = c.outlier + c.outlier_noise * self.noise
        surprise = minimum(maximum((gap - expected) / size, -widest), widest)
        share = 1 / minimum(count, c.noise_memory + memory)
        variance = self.noise * self.noise
        self.noise = minimum(np.sqrt(variance + share * (surprise * surprise - variance)), 10.0)
        gain = 1 / (1 + minimum(c.lag * np.sqrt(self.noise), c.lag_share * (count + 3)))
        correction = gain * surprise * size
        self.level = level = expected + correction
        self.trend = self.trend + c.trend_gain * gain * correction

        self.highest = maximum(self.highest, minimum(level, gap))
        self.lowest = minimum(self.lowest, maximum(level, gap))
        if young:
            self.highest = np.where(count <= 8, maximum(level, 0), self.highest)
            self.lowest = np.where(count <= 8, minimum(level, 0), self.lowest)
        span, size_of_target = self.highest - self.lowest, abs(target)
        scale = minimum(size_of_target, c.span_scale * span + 0.01 * size_of_target)
        signed = c.signed_scale * minimum(self.highest + target, -self.lowest - target)
        scale = maximum(maximum(scale, signed), span * (target == 0))
        self.scale = maximum(scale, minimum(c.noise_scale * self.noise, 0.8) * size) + TINY

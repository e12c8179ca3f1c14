"""Sets how fast the weight moves: slowly while the goal is held, quickly while it is missed."""

from dataclasses import dataclass

import numpy as np
from numpy import maximum, minimum

from setpoint.objective.law._constants import Constants
from setpoint.objective.law._signals import TINY, Array
from setpoint.objective.law._stage import Stage


@dataclass(slots=True)
class Pace(Stage):
    time_scale: Array
    baseline: Array
    above: Array
    below: Array
    half_period: Array
    since_crossing: Array

    def update(self, error, active, free, approach, steps, c: Constants):
        time_scale = self.time_scale
        lag = 1 + c.baseline_lag * (time_scale + approach)
        self.baseline = baseline = self.baseline + (error - self.baseline) / lag
        share = 1 / (1 + c.swing_memory * time_scale + c.period_memory * self.half_period)
        self.above = self.above + (maximum(error, 0) - self.above) * share
        self.below = self.below - (minimum(error, 0) + self.below) * share
        swing = minimum(self.above, self.below)

        crossed = np.sign(self.since_crossing) * baseline < -0.2 * maximum(self.above, self.below)
        if crossed.any():
            lasted = minimum(abs(self.since_crossing), 2000)
            self.half_period = self.half_period + 0.3 * crossed * (lasted - self.half_period)
            self.since_crossing = self.since_crossing * ~crossed
        side = np.sign(self.since_crossing + 0.5 * np.sign(baseline))
        self.since_crossing = self.since_crossing + side * (active & free)

        band = c.least_band + c.swing_band * swing
        size = abs(error) + TINY
        urgency = 1 + c.horizon * (error - baseline) * np.sign(error) / size
        urgency = minimum(maximum(urgency, -c.brake), c.haste)
        missed = abs(baseline) / (c.persistent * band + abs(baseline))
        stuck = maximum(missed * urgency - c.margin, 0)
        growth = c.growth * (time_scale / 100) ** c.growth_power
        growth = growth * (1 + c.swing_growth * swing / (swing + 0.02))
        change = growth - c.shrinkage * stuck * (time_scale - c.quickest)
        self.time_scale = minimum(maximum(time_scale + change * active, c.quickest), 2000)
        return c.integral * steps / time_scale * urgency * error / (band + size), swing

"""Schedules the gains: the weight moves slowly while a goal is held, and quickly while missed."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import RETUNE, TINY, Constants
from setpoint.objective.law._signals import Array, Mask, Period
from setpoint.objective.law._stage import Stage

ONE, NEAR_ZERO = np.array(1.0), np.array(TINY)


class PaceGains(NamedTuple):
    forgetting: Array  # the baseline's gain
    band: Array  # the error beyond which the integrator nears its full speed
    squared_band: Array
    rate: Array  # its speed
    reverse: float  # the least urgency
    lead: Array  # in measurements
    damping: Array  # the error at which the proportional part is at half strength


@dataclass(slots=True)
class Pace(Stage):
    """One time scale sets the gains, and the error's swing about 0 lowers them."""

    baseline: Array  # the error a short while ago
    time_scale: Array
    above: Array  # the recent mean of the error's positive part
    below: Array  # and of its negative part
    half_period: Array  # the usual number of steps between crossings of the target
    since_crossing: Array  # signed like the error
    density: Array  # measurements a step

    def gains(self, noise: Array, count: Array, has_scale: Mask, c: Constants) -> PaceGains:
        """`noise` was learnt from `count` measurements."""
        time_scale, spacing = self.time_scale, self.spacing(c)
        swing = minimum(self.above, self.below)
        damping = c.noise_damping * noise + c.held_damping * time_scale * time_scale
        damping = damping + c.first_damping / (count + ONE)
        # Rare measurements are a delay in the loop, which takes a lower gain near the target.
        band = (c.band * spacing + c.noise_band * noise * self.is_holding()) * time_scale
        band = band + c.swing_band * swing
        return PaceGains(
            forgetting=has_scale / (1 + c.baseline_lag * time_scale / spacing),
            band=band,
            squared_band=band * band,
            rate=has_scale * spacing / time_scale,
            reverse=-c.brake,
            lead=c.lead / spacing,
            damping=where(has_scale, damping, np.inf),
        )

    def update(
        self, error: Array, slope: Array, gains: PaceGains, c: Constants
    ) -> tuple[Array, Array]:
        """The integrator's move, and the proportional part. Both saturate, so both are bounded."""
        self.baseline = self.baseline + (error - self.baseline) * gains.forgetting
        # Linear to second order, so that skewed noise keeps its mean.
        saturated = error / np.sqrt(gains.squared_band + error * error)
        move = gains.rate * self._urgency(error, gains, c) * saturated
        ahead = error + gains.lead * slope
        return move, c.proportional * ahead / (gains.damping + abs(ahead))

    def retune(self, period: Period, is_free: Mask, gains: PaceGains, c: Constants) -> None:
        """Follow the swing, and adapt the time scale. `is_free` weights are not at a limit."""
        count, error = period.measurements * self.spacing(c), period.error
        acting = count * period.is_acting()
        density = self.density + (period.measurements - RETUNE * self.density) / c.noise_memory
        self.density = where(gains.rate > 0, density, 1.0)
        self.baseline = baseline = where(gains.rate > 0, self.baseline, error)

        share = count / (count + c.swing_memory * self.half_period + TINY)
        self.above = self.above + (maximum(error, 0) - self.above) * share
        self.below = self.below - (minimum(error, 0) + self.below) * share
        # With hysteresis, so that noise on top of a slow swing is not taken for a crossing.
        crossed = np.sign(self.since_crossing) * baseline < -0.2 * maximum(self.above, self.below)
        lasted = minimum(abs(self.since_crossing), c.slowest)
        self.half_period = self.half_period + 0.3 * crossed * (lasted - self.half_period)
        since = self.since_crossing * ~crossed
        self.since_crossing = since + np.sign(since + np.sign(baseline) / 2) * acting * is_free

        missed = abs(baseline) / (c.persistent * gains.band + abs(baseline))
        stuck = missed * maximum(self._urgency(error, gains, c), 0)
        change = c.growth - c.shrinkage * stuck * (self.time_scale - c.quickest)
        self.time_scale = minimum(maximum(self.time_scale + change * acting, c.quickest), c.slowest)

    def spacing(self, c: Constants) -> Array:
        """How many steps a measurement counts for."""
        return 1 / minimum(maximum(self.density, 1 / c.longest_gap), 1)

    def has_crossed(self) -> Mask:
        """Whether the weight has yet brought the term to its target."""
        return self.half_period >= RETUNE

    def is_holding(self) -> Mask:
        """Whether the term is about as much above its target as below."""
        return 3 * minimum(self.above, self.below) > maximum(self.above, self.below)

    def _urgency(self, error: Array, gains: PaceGains, c: Constants) -> Array:
        """Anti-windup: 1 while the error stands still, 0 or less while it closes quickly."""
        urgency = ONE + c.horizon * (error - self.baseline) / (error + NEAR_ZERO)
        return minimum(maximum(urgency, gains.reverse), c.haste)

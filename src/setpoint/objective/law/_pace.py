"""A proportional-integral controller that sets its own gains: high while a goal is missed."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import TINY, Constants
from setpoint.objective.law._signals import Array, Filtered, Mask


class Move(NamedTuple):
    """How to move the weight. Both parts are bounded, and are in e-folds."""

    integral: Array
    proportional: Array
    steps: Array  # what the measurement counts for
    elapsed: Array  # the same, in time scales
    baseline: Array
    is_stuck: Mask  # the error is hardly below its baseline


@dataclass(slots=True)
class Pace:
    """One time scale sets every gain, and the error's swing about 0 lowers them."""

    time_scale: Array  # steps in which a missed goal's weight changes e-fold
    baseline: Array  # the error a short while ago
    above: Array  # the recent mean of the error's positive part
    below: Array  # and of its negative part

    def update(self, seen: Filtered, is_acting: Mask, c: Constants) -> Move:
        """A weight that `is_acting` is off the floor, where a slack bound's rests."""
        error = seen.error
        # Rare measurements are a delay in the loop, which takes a longer time scale.
        time_scale = self.time_scale + c.delay * maximum(seen.steps - 1, 0)
        elapsed = seen.steps / time_scale
        share = where(seen.is_first, 1, elapsed / (elapsed + c.baseline_lag))
        self.baseline = self.baseline + (error - self.baseline) * share
        # Within the band the loop is linear, so that noise averages out. Ringing or noise widens
        # it, which lowers the gain. So does time, which ends the ringing of a weakly damped model.
        band = c.band * time_scale + c.swing_band * minimum(self.above, self.below)
        # One long miss is no swing, so an error counts only as far as the band and the noise.
        swing, share = minimum(abs(error), band + seen.noise), is_acting * elapsed
        share = share / (elapsed + c.swing_memory)
        self.above = self.above + (swing * (error > 0) - self.above) * share
        self.below = self.below + (swing * (error < 0) - self.below) * share

        # Anti-windup: 1 while the error stands still, and 0 or less while it closes quickly.
        urgency = 1 + c.horizon * (error - self.baseline) / (error + TINY)
        urgency = minimum(maximum(urgency, -c.brake), c.haste)
        integral = elapsed * urgency * error / np.hypot(band, error)
        damping = band + c.noise_damping * seen.noise + (time_scale / c.settled) ** 2
        proportional = c.proportional * error / (damping + abs(error))

        # The time scale grows while the goal is held, so the gains fall as a running mean's do.
        steps, offset = elapsed * self.time_scale, abs(self.baseline)
        missed = maximum(urgency, 0) * offset / (c.persistent * band + offset)
        surplus = self.time_scale - c.quickest + c.growth * steps
        surplus = surplus / (1 + c.shrinkage * missed * steps)
        self.time_scale = minimum(c.quickest + surplus, c.slowest)
        return Move(integral, proportional, steps, elapsed, self.baseline, urgency > c.pressed)

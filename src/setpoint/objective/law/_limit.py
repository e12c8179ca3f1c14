"""Limits the weight by the gradients."""

from dataclasses import dataclass

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import Constants
from setpoint.objective.law._signals import TINY, Array, Observation
from setpoint.objective.law._stage import Stage


@dataclass(slots=True)
class Limit(Stage):
    ratio: Array
    distance: Array
    budget: Array
    parameter_sum: Array
    frozen: Array  # 1 no gradient, 2 standstill
    asked_weight: Array
    since_asked: Array
    at_limit: Array
    main_mean: Array
    main_spread: Array
    exchange: Array

    def read_gradients(self, seen: Observation, weight, level, scale, count, c: Constants):
        term, main = seen.term_norm, seen.main_norm
        still = seen.parameter_sum == self.parameter_sum
        looked = term >= 0
        self.frozen = where(looked, where(still, 2, (term == 0) & (self.distance > 0)), self.frozen)
        self.parameter_sum = where(looked, seen.parameter_sum, self.parameter_sum)
        ratio = main / term
        size = maximum(abs(seen.target), abs(level + seen.target)) + TINY
        trust = np.fmin(abs(seen.value) / size, 1) ** c.discount
        trusted = maximum(trust * ratio, minimum(weight, ratio))
        good = (trusted > 0) & (ratio < np.inf) & (scale > TINY * 10)
        first = good & (self.distance == 0)
        distance = (abs(level) + scale) / term * trusted / ratio
        highest = where(count < 30, np.inf, maximum(4 * self.ratio, weight))
        mixed = minimum(
            where(
                trusted > self.ratio,
                maximum(np.sqrt(trusted * self.ratio), minimum(trusted, weight)),
                np.sqrt(trusted * self.ratio),
            ),
            highest,
        )
        self.ratio = where(first, trusted, where(good, mixed, self.ratio))
        distance = (abs(level) + scale) / term
        met = abs(level) < 0.1 * scale
        mixed = np.sqrt(distance * self.distance)
        self.distance = where(
            first, distance, where(good & (met | (mixed < self.distance)), mixed, self.distance)
        )
        budget = c.budget * minimum(main * self.distance, 2 * self.ratio * (abs(level) + scale))
        self.budget = where(first, budget, where(good, maximum(budget, self.budget), self.budget))

    def read_values(self, seen: Observation, level, scale, count, c: Constants):
        blind = self.distance == 0
        if seen.main == seen.main:
            self.main_mean = where(count <= 1, seen.main, self.main_mean)
            deviation = seen.main - self.main_mean
            widest = where(
                count < 10, np.inf, 2 * self.main_spread + 1e300 * (self.main_spread == 0)
            )
            deviation = np.clip(deviation, -widest, widest)
            self.main_mean = self.main_mean + deviation / (count + 10)
            self.main_spread = self.main_spread + maximum(abs(deviation) - self.main_spread, 0) / 10
        loss, value = abs(seen.loss), abs(seen.value)
        both = (loss > 0) & (value > 0)
        self.exchange = where(both & (self.exchange == 0), loss / value, self.exchange)
        change = (loss - self.exchange * value) / (value + 20 * (abs(level + seen.target) + scale))
        self.exchange = self.exchange + where(change == change, change, 0)
        spread = where(
            self.main_spread > 1e-6 * (abs(self.main_mean) <= 10 * self.main_spread),
            self.main_spread,
            1.0,
        )
        worth = c.spread * spread / where(self.exchange > 0, self.exchange, 1)
        ready = blind & (count > 3) & (scale > 10 * TINY)
        self.ratio = where(ready, worth / (abs(level) + scale), self.ratio)
        self.budget = where(ready, c.budget * worth, self.budget)

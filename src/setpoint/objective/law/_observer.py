"""Predicts a term between its rare measurements from its loss, where the two have moved in step."""

from dataclasses import dataclass

import numpy as np
from numpy import where

from setpoint.objective.law._constants import HUGE, Constants
from setpoint.objective.law._signals import Array, Mask
from setpoint.objective.law._stage import Stage


@dataclass(slots=True)
class Observer(Stage):
    """Regresses the value's change between two measurements on the loss's change."""

    is_waiting: Array  # 1 from a step with a loss alone until the next measurement
    last_value: Array
    last_loss: Array
    pairs: Array  # the fading count of changes, and their sums of squares and products
    loss_squares: Array
    value_squares: Array
    products: Array

    @classmethod
    def fresh(cls, goals: int) -> "Observer":
        return cls.filled(goals, last_value=np.nan, last_loss=np.nan)

    @np.errstate(all="ignore")
    def update(self, value: Array, loss: Array, c: Constants) -> Array:
        """`value`, with a prediction wherever it is missing and the loss is a good guide."""
        is_measured, has_loss = abs(value) < HUGE, abs(loss) < HUGE
        is_anchor = is_measured & has_loss & (self.is_waiting > 0)
        self.is_waiting = where(is_measured, 0.0, np.maximum(self.is_waiting, has_loss))
        rise, run = value - self.last_value, loss - self.last_loss
        if np.count_nonzero(is_anchor):
            self._learn(rise, run, is_anchor & (rise == rise), c)
            self.last_value = where(is_anchor, value, self.last_value)
            self.last_loss = where(is_anchor, loss, self.last_loss)

        slope = self.products / self.loss_squares
        unexplained = 1 - slope * self.products / self.value_squares
        # A few pairs can line up by chance, so they must fit more closely.
        allowed = c.unexplained ** (1 + c.pair_memory / (self.pairs - 1) ** 2)
        is_guide = (self.pairs > 1) & (slope > 0) & (unexplained < allowed)
        return where(is_guide & ~is_measured, self.last_value + slope * run, value)

    def has_waited(self) -> Mask:
        """Whether a loss has ever come without a measurement."""
        return (self.is_waiting > 0) | (self.last_value == self.last_value)

    def _learn(self, rise: Array, run: Array, chosen: Mask, c: Constants) -> None:
        def added(total: Array, news: Array | float) -> Array:
            return where(chosen, total * (1 - 1 / c.pair_memory) + news, total)

        self.pairs = added(self.pairs, 1.0)
        self.loss_squares = added(self.loss_squares, run * run)
        self.value_squares = added(self.value_squares, rise * rise)
        self.products = added(self.products, rise * run)

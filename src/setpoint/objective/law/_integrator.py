"""Turns the pace's moves into a weight, in a unit that makes the law the same in any units."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import maximum, minimum

from setpoint.objective.law._constants import TINY
from setpoint.objective.law._signals import Array
from setpoint.objective.law._stage import Stage


class Bounds(NamedTuple):
    """The range of the weight, and the same range of the position."""

    low: Array
    high: Array
    bottom: Array
    top: Array


@dataclass(slots=True)
class Integrator(Stage):
    """`weight = unit * sinh(position)`: linear near 0, where it can rest or change sign, and
    geometric beyond."""

    weight: Array
    position: Array
    unit: Array

    def bounds(self, low: Array, high: Array) -> Bounds:
        return Bounds(low, high, self._position_of(low), self._position_of(high))

    def update(self, move: Array, proportional: Array, bounds: Bounds) -> None:
        """The position stops where the weight does, so it cannot wind up."""
        self.position = minimum(maximum(self.position + move, bounds.bottom), bounds.top)
        weight = self.unit * np.sinh(self.position + proportional)
        self.weight = minimum(maximum(weight, bounds.low), bounds.high)

    def integral(self) -> Array:
        """The weight without its proportional part."""
        return self.unit * np.sinh(self.position)

    def rebase(self, integral: Array, unit: Array) -> None:
        """Go on from `integral` in another unit."""
        self.unit = unit
        self.position = self._position_of(integral)

    def _position_of(self, weight: Array) -> Array:
        return np.arcsinh(weight / (self.unit + TINY))

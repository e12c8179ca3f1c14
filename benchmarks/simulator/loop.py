"""The law with an objective's timing, and none of its cost."""

from __future__ import annotations

import numpy as np

from setpoint.objective.law import Constants, Law, Observation, is_measuring_step


def new_law(sides, constants: Constants, initial_weights=0.0, has_loss: bool = True) -> Law:
    """Goals with no bounds on their weights."""
    sides, zeros = np.asarray(sides, float), np.zeros(len(sides))
    return Law(sides, zeros + initial_weights, zeros, zeros + np.inf, constants, has_loss)


class Loop:
    """The law reads the first step's measurements at once, and each later step's one step late."""

    def __init__(self, sides, constants: Constants, initial_weights=0.0) -> None:
        self.law, self.steps = new_law(sides, constants, initial_weights), 0
        self._in_flight: Observation | None = None

    @property
    def wants_gradients(self) -> bool:
        return is_measuring_step(self.steps)

    def weights(self, seen: Observation) -> np.ndarray:
        """Those for the batch of `seen`."""
        return self.law.weight if self.steps else self.law.first_weight(seen)

    def step(self, seen: Observation) -> None:
        if self._in_flight:
            self.law.update(self._in_flight)
        if self.steps:
            self._in_flight = seen
        else:
            self.law.update(seen)
        self.steps += 1

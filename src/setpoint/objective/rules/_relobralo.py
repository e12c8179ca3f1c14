"""Relative Loss Balancing with Random Lookback."""

import random

import numpy as np

from setpoint._validate import positive_number, unit_interval, whole_number
from setpoint.objective.rules._group import GroupRule, rate_weights
from setpoint.objective.rules._rule import Fields, Reading, State, latest, positive


class ReLoBRaLo(GroupRule):
    """Average the terms' recent progress, and now and then look back to the first step.

    From Bischof and Kraus, "Multi-Objective Loss Balancing for Physics-Informed Deep Learning"
    (arXiv:2110.09813). With `B(s) = N * softmax(L(t) / L(s) / temperature)`, each step sets
    `w = alpha * (w if remembering else B(0)) + (1 - alpha) * B(t - 1)`. The weights do not correct
    for different units. The defaults are those of NVIDIA's Modulus.

    Args:
        alpha: How much of the past is kept at each step.
        rho: The probability of remembering, as against looking back.
        temperature: Higher values keep the weights closer to 1.
        seed: With the step, it decides each draw. So ranks and resumed runs agree, and no global
            random state is used.
        start: The step at which the terms switch on.
    """

    kind = "ReLoBRaLo"

    def __init__(
        self,
        *,
        alpha: float = 0.95,
        rho: float = 0.99,
        temperature: float = 1.0,
        seed: int = 0,
        start: int = 0,
    ) -> None:
        super().__init__(start=start)
        self.alpha = unit_interval(alpha, "alpha")
        self.rho = unit_interval(rho, "rho")
        self.temperature = positive_number(temperature, "temperature")
        self.seed = whole_number(seed, "seed")

    def initial_state(self, size: int) -> Fields:
        return {"weight": 1.0, "first_loss": np.nan, "last_loss": np.nan}

    def update(self, state: State, reading: Reading) -> Fields:
        loss = positive(reading.loss)
        if np.isnan(loss).all():
            return {}
        past, recent = state["weight"], rate_weights(loss, state["last_loss"], self.temperature)
        first, last = latest(state["first_loss"], loss), latest(loss, state["last_loss"])
        if random.Random((self.seed << 64) + reading.step).random() >= self.rho:
            past = rate_weights(last, first, self.temperature)
        weight = self.alpha * past + (1 - self.alpha) * recent
        return {"weight": weight, "first_loss": first, "last_loss": last}

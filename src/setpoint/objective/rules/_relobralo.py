"""Relative Loss Balancing with Random Lookback."""

import random

from setpoint.objective.rules._group import GroupRule, rate_weights
from setpoint.objective.rules._rule import Reading, State, positive_number, unit_interval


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

    kind = "relobralo"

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
        if not isinstance(seed, int):
            raise TypeError(f"seed must be an int, got {seed!r}. Pass the same one on every rank.")
        self.seed = seed

    def initial_states(self, size: int) -> list[State]:
        return [(1.0, 0.0, 0.0)] * size  # weight, first loss, last loss

    def update(
        self, states: list[State], losses: list[float], reading: Reading, group: slice
    ) -> list[State]:
        if not any(losses):
            return states
        past, firsts, lasts = map(list, zip(*states, strict=True))
        recent = rate_weights(losses, lasts, self.temperature)
        firsts = [first or loss for first, loss in zip(firsts, losses, strict=True)]
        lasts = [loss or last for last, loss in zip(lasts, losses, strict=True)]
        if random.Random((self.seed << 64) + reading.step).random() >= self.rho:
            past = rate_weights(lasts, firsts, self.temperature)
        return [
            (self.alpha * old + (1 - self.alpha) * new, first, last)
            for old, new, first, last in zip(past, recent, firsts, lasts, strict=True)
        ]

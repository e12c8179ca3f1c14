"""Uncertainty weighting."""

import math

from setpoint.objective._balancing._group import WIDEST, GroupRule
from setpoint.objective._rule import Reading, State, unit_interval

STEEPEST = 5.0  # the gradient in s grows with the loss, so one large loss would throw s far off


class Uncertainty(GroupRule):
    """Weight each term by the inverse of a learned variance.

    From Kendall, Gal and Cipolla, "Multi-Task Learning Using Uncertainty to Weigh Losses for Scene
    Geometry and Semantics" (CVPR 2018), which minimises `sum(exp(-s) * L + s) / 2`. The weight is
    `exp(-s) / 2`, and settles at `1 / (2 L)`.

    The rule takes its own gradient step on each `s`, from 0, with the gradient clipped at 5. The
    returned loss leaves out `sum(s) / 2`, which gives the model no gradient.

    Args:
        lr: The step size for `s`, up to 1. The weights average over about `2 / lr` steps.
        start: The step at which the terms switch on.
    """

    kind = "uncertainty"

    def __init__(self, *, lr: float = 0.1, start: int = 0) -> None:
        super().__init__(start=start)
        self.lr = unit_interval(lr, "lr", zero=False)

    def initial_states(self, size: int) -> list[State]:
        return [(0.5, 0.0)] * size

    def update(
        self, states: list[State], losses: list[float], reading: Reading, group: slice
    ) -> list[State]:
        updated: list[State] = []
        for (weight, s), loss in zip(states, losses, strict=True):
            if loss:
                s -= self.lr * max(0.5 - weight * loss, -STEEPEST)
                s = max(-WIDEST, min(s, WIDEST))
            updated.append((math.exp(-s) / 2, s))
        return updated

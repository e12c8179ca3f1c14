"""Uncertainty weighting."""

import math

from setpoint.objective.rules._group import WAITING, WIDEST, GroupRule
from setpoint.objective.rules._rule import Reading, State, unit_interval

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
        calibrate: Begin each `s` at the log of its first loss, with a weight of 1e-8 until that has
            been read. Use it if the terms' sizes differ by orders of magnitude.
        start: The step at which the terms switch on.
    """

    kind = "uncertainty"

    def __init__(self, *, lr: float = 0.1, calibrate: bool = False, start: int = 0) -> None:
        super().__init__(start=start)
        self.lr = unit_interval(lr, "lr", zero=False)
        self.calibrate = calibrate

    def initial_states(self, size: int) -> list[State]:
        # The weight, s, and whether s is still to be set from a first loss.
        return [(WAITING, 0.0, 1.0) if self.calibrate else (0.5, 0.0, 0.0)] * size

    def update(
        self, states: list[State], losses: list[float], reading: Reading, group: slice
    ) -> list[State]:
        return list(map(self._update_one, states, losses, reading.losses[group]))

    def _update_one(self, state: State, loss: float, signed_loss: float) -> State:
        weight, s, unset = state
        if not loss:
            # A term that has only ever been negative has no variance, and gets the usual start.
            return (0.5, s, unset) if unset and signed_loss < 0 else state
        s = math.log(loss) if unset else s - self.lr * max(0.5 - weight * loss, -STEEPEST)
        s = max(-WIDEST, min(s, WIDEST))
        return (math.exp(-s) / 2, s, 0.0)

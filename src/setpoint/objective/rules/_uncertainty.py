"""Uncertainty weighting."""

import numpy as np

from setpoint.objective.rules._group import WAITING, WIDEST, GroupRule
from setpoint.objective.rules._options import unit_interval
from setpoint.objective.rules._rule import Fields, Reading, State, latest, positive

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

    kind = "Uncertainty"

    def __init__(self, *, lr: float = 0.1, calibrate: bool = False, start: int = 0) -> None:
        super().__init__(start=start)
        self.lr = unit_interval(lr, "lr", zero=False)
        self.calibrate = calibrate

    def initial_state(self, size: int) -> Fields:
        weight = WAITING if self.calibrate else 0.5
        return {"weight": weight, "log_variance": 0.0, "calibrating": bool(self.calibrate)}

    def update(self, state: State, reading: Reading) -> Fields:
        loss, s, calibrating = positive(reading.loss), state["log_variance"], state["calibrating"]
        stepped = s - self.lr * np.maximum(0.5 - state["weight"] * loss, -STEEPEST)
        s = latest(np.where(calibrating, np.log(loss), stepped).clip(-WIDEST, WIDEST), s)
        # A term that has only ever been negative has no variance, and gets the usual start.
        is_known = (loss > 0) | (reading.loss < 0)
        return {
            "weight": np.where(is_known, np.exp(-s) / 2, state["weight"]),
            "log_variance": s,
            "calibrating": calibrating * np.isnan(loss),
        }

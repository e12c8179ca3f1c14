"""Uncertainty weighting."""

import numpy as np

from setpoint._validate import unit_interval
from setpoint.objective.rules._group import WAITING, WIDEST, GroupRule
from setpoint.objective.rules._rule import Fields, Reading, State, latest, positive

STEEPEST = 5.0  # the gradient in s grows with the loss, so one large loss would throw s far off
# A first loss may be near 0 only because its term starts at its minimum, as a KL to a reference
# model does. So while calibrating, `s` rises at once but falls by at most this much a step.
DESCENT = 1.0


class Uncertainty(GroupRule):
    """Weight each term by the inverse of a learned variance.

    From Kendall, Gal and Cipolla, "Multi-Task Learning Using Uncertainty to Weigh Losses for Scene
    Geometry and Semantics" (CVPR 2018), which minimises `sum(exp(-s) * L + s) / 2`. The weight is
    `exp(-s) / 2`, and settles at `1 / (2 L)`.

    The rule takes its own gradient step on each `s`, with the gradient clipped at 5. The
    returned loss leaves out `sum(s) / 2`, which gives the model no gradient.

    Args:
        lr: The step size for `s`, up to 1. The weights average over about `2 / lr` steps.
        calibrate: Take each `s` straight to the log of its loss, with a weight of 1e-8 until the
            first has been read. If false, each steps from 0 as in the paper, whatever the units.
        start: The step at which the terms switch on.
    """

    kind = "Uncertainty"

    def __init__(self, *, lr: float = 0.1, calibrate: bool = True, start: int = 0) -> None:
        super().__init__(start=start)
        self.lr = unit_interval(lr, "lr", zero=False)
        self.calibrate = calibrate

    def initial_state(self, size: int) -> Fields:
        weight = WAITING if self.calibrate else 0.5
        return {"weight": weight, "log_variance": 0.0, "calibrating": bool(self.calibrate)}

    def update(self, state: State, reading: Reading) -> Fields:
        loss, s, calibrating = positive(reading.loss), state["log_variance"], state["calibrating"]
        stepped = s - self.lr * np.maximum(0.5 - state["weight"] * loss, -STEEPEST)
        fitted = np.log(loss)
        approached = np.maximum(fitted, s - DESCENT)
        s = latest(np.where(calibrating, approached, stepped).clip(-WIDEST, WIDEST), s)
        return {
            # A term that has never been positive has no variance, and gets the paper's start.
            "weight": np.where(np.isnan(reading.loss), state["weight"], np.exp(-s) / 2),
            "log_variance": s,
            "calibrating": calibrating * (approached != fitted) * (s > -WIDEST),
        }

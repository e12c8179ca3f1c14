"""GradNorm."""

import numpy as np

from setpoint._validate import non_negative_number, unit_interval
from setpoint.objective.rules._group import WAITING, WIDEST, GroupRule, softmax
from setpoint.objective.rules._rule import Fields, GradientRule, Reading, State, latest, positive

RECENT = 10  # measurements for which a term's last one stands in, so that tasks may take turns


class GradNorm(GroupRule, GradientRule):
    """Even out the terms' gradient norms, with more for those that have fallen least.

    From Chen, Badrinarayanan, Lee and Rabinovich, "GradNorm: Gradient Normalization for Adaptive
    Loss Balancing in Deep Multitask Networks" (ICML 2018). It aims at `w * norm(g)` in proportion
    to `(L / L(0)) ** alpha`, with weights that add up to N. Gradients are measured at the call's
    `at=`; the paper uses the last shared layer's weights.

    The paper descends on the distance to that aim, in steps that have the gradients' units and can
    make a weight negative. Here each measurement moves `log w` a fraction `lr` of the way there.

    Args:
        alpha: How strongly a slow term is favoured. 0 makes the norms equal.
        lr: The fraction of the way that one measurement moves the weights.
        every: Measure on one step in this many. A measurement costs one backward pass for each
            term, as far as `at`.
        calibrate: Go all the way at the first measurement, with weights of 1e-8 until it has been
            read. If false, the weights begin at 1 as in the paper, whatever the terms' units.
        start: The step at which the terms switch on.
    """

    kind = "GradNorm"

    def __init__(
        self,
        *,
        alpha: float = 1.5,
        lr: float = 0.05,
        every: int = 1,
        calibrate: bool = True,
        start: int = 0,
    ) -> None:
        super().__init__(every=every, start=start)
        self.calibrate = calibrate
        self.alpha = non_negative_number(alpha, "alpha")
        self.lr = unit_interval(lr, "lr", zero=False)

    def initial_state(self, size: int) -> Fields:
        unknown = dict.fromkeys(["measured_at", "norm", "first_loss", "last_loss"], np.nan)
        return {"weight": WAITING if self.calibrate else 1.0, **unknown}

    def update(self, state: State, reading: Reading) -> Fields:
        loss, norm = positive(reading.loss), positive(reading.term_norm)
        new = {
            "measured_at": np.where(norm > 0, reading.step, state["measured_at"]),
            "norm": latest(norm, state["norm"]),
            "first_loss": latest(state["first_loss"], loss),
            "last_loss": latest(loss, state["last_loss"]),
        }
        rate, weight = self.lr, state["weight"]
        # Terms that come with no gradient to measure are not left waiting.
        if self.calibrate and np.isnan(state["norm"]).all() and not np.isnan(reading.loss).all():
            rate, weight = 1.0, np.ones_like(weight)
        if np.isnan(norm).all():
            return new | {"weight": weight}

        # A term with no recent gradient keeps its weight. One with no positive loss is average.
        active = new["measured_at"] >= reading.step - RECENT * self.every
        progress = (np.log(new["last_loss"]) - np.log(new["first_loss"]))[active]
        unknown = np.isnan(progress)
        progress[unknown] = progress[~unknown].sum() / max((~unknown).sum(), 1)
        aim = self.alpha * progress - np.log(new["norm"][active])
        logits = (1 - rate) * np.log(weight[active]) + rate * aim
        weight[active] = np.maximum(softmax(logits, weight[active].sum()), np.exp(-WIDEST))
        return new | {"weight": weight}

"""GradNorm."""

import math

from setpoint.objective._targets import as_finite
from setpoint.objective.rules._group import WAITING, WIDEST, GroupRule, softmax
from setpoint.objective.rules._rule import (
    NEVER,
    TERM_NORM,
    GradientRule,
    Reading,
    State,
    unit_interval,
)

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
            read. Use it if the terms' sizes differ by orders of magnitude.
        start: The step at which the terms switch on.
    """

    kind = "gradnorm"

    def __init__(
        self,
        *,
        alpha: float = 1.5,
        lr: float = 0.05,
        every: int = 1,
        calibrate: bool = False,
        start: int = 0,
    ) -> None:
        super().__init__(every=every, start=start)
        self.calibrate = calibrate
        self.alpha = as_finite(alpha, "alpha")
        if self.alpha < 0:
            raise ValueError(f"alpha must not be negative, got {alpha!r}. The paper uses 0 to 3.")
        self.lr = unit_interval(lr, "lr", zero=False)

    def initial_states(self, size: int) -> list[State]:
        # The weight, the step and norm of the last gradient, and the first and last loss.
        return [(WAITING if self.calibrate else 1.0, NEVER, 0.0, 0.0, 0.0)] * size

    def update(
        self, states: list[State], losses: list[float], reading: Reading, group: slice
    ) -> list[State]:
        squares = reading.gradients[TERM_NORM][group]
        updated: list[State] = []
        for (weight, when, norm, first, last), loss, square in zip(
            states, losses, squares, strict=True
        ):
            if 0 < square < math.inf:
                when, norm = float(reading.step), math.sqrt(square)
            updated.append((weight, when, norm, first or loss, loss or last))
        if all(state[1] != reading.step for state in updated):
            return updated
        rate = self.lr
        if self.calibrate and all(state[1] == NEVER for state in states):
            rate, updated = 1.0, [(1.0, *state[1:]) for state in updated]

        # A term with no recent gradient keeps its weight. One with no positive loss is average.
        oldest = max(reading.step - RECENT * self.every, 0)
        active = {i: state for i, state in enumerate(updated) if state[1] >= oldest}
        progress = {i: math.log(s[4]) - math.log(s[3]) for i, s in active.items() if s[3]}
        average = sum(progress.values()) / max(len(progress), 1)
        logits = [
            (1 - rate) * math.log(state[0])
            + rate * (self.alpha * progress.get(i, average) - math.log(state[2]))
            for i, state in active.items()
        ]
        weights = softmax(logits, sum(state[0] for state in active.values()))
        for i, weight in zip(active, weights, strict=True):
            updated[i] = (max(weight, math.exp(-WIDEST)), *updated[i][1:])
        return updated

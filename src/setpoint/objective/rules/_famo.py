"""Fast Adaptive Multitask Optimization."""

import numpy as np

from setpoint._validate import positive_number, unit_interval
from setpoint.objective.rules._group import WAITING, GroupRule, softmax
from setpoint.objective.rules._rule import (
    Array,
    Fields,
    Reading,
    State,
    latest,
    positive,
    raise_peak,
)

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8  # Adam's; its gradient here has no units
# A term that nears 0 takes all the weight in the paper's formula. So each term keeps this part of
# what it would have if all had fallen alike from their peaks.
RESERVE = 0.5


class FAMO(GroupRule):
    """Make the logarithms of all the terms fall at the same rate.

    From Liu, Feng, Stone and Liu, "FAMO: Fast Adaptive Multitask Optimization" (NeurIPS 2023). With
    `z = softmax(u)`, the weights are in proportion to `z / L` and add up to 1. Adam moves `u` down
    the gradient of `sum(z * d)`, where `d` is the fall in each `log L` over one step.

    The paper finds `d` by a second forward pass on the same batch. Here it comes from successive
    batches, with `L` a moving average, so there is no second pass. The returned loss is the
    weighted sum, which has the gradient of the paper's sum of logarithms. A term's weight is 1e-8
    until its first loss has been read, normally for two steps. A term that nears 0 does not starve
    the others, which keep about half of the weights that they would have if all had fallen alike.

    Args:
        lr: Adam's step size for `u`.
        weight_decay: Adam's pull of `u` towards 0.
        smoothing: How much of the moving average is kept at each step. Use 0 for full batches.
        start: The step at which the terms switch on.
    """

    kind = "FAMO"

    def __init__(
        self,
        *,
        lr: float = 0.025,
        weight_decay: float = 1e-3,
        smoothing: float = 0.9,
        start: int = 0,
    ) -> None:
        super().__init__(start=start)
        self.lr = positive_number(lr, "lr")
        self.weight_decay = unit_interval(weight_decay, "weight_decay")
        self.smoothing = unit_interval(smoothing, "smoothing", one=False)

    def initial_state(self, size: int) -> Fields:
        adam = dict.fromkeys(["logit", "updates", "mean_gradient", "mean_square"], 0.0)
        return {"weight": WAITING, "level": np.nan, "peak": np.nan, **adam}

    def update(self, state: State, reading: Reading) -> Fields:
        loss, before = positive(reading.loss), state["level"]
        smoothed = positive(self.smoothing * before + (1 - self.smoothing) * loss)
        level = latest(smoothed, latest(loss, before))
        fall = np.log(before) - np.log(smoothed)
        state = (
            state
            | self._adam_step(state, fall)
            | {"level": level, "peak": raise_peak(state["peak"], level)}
        )

        # A term that has only ever been negative has no logarithm, and gets 1 / N.
        weight, known = np.where(reading.loss < 0, 1 / len(loss), state["weight"]), level > 0
        if known.any():
            published, alike = (
                softmax((state["logit"] - np.log(state[size]))[known], 1.0)
                for size in ("level", "peak")
            )
            shares = np.maximum(published, RESERVE * alike)
            weight[known] = known.mean() / shares.sum() * shares
        return state | {"weight": weight}

    def _adam_step(self, state: State, fall: Array) -> State:
        """Move the logits of the terms whose `fall` is known."""
        known, z = ~np.isnan(fall), softmax(state["logit"], 1.0)
        mean_fall = z[known] @ fall[known] / z[known].sum()
        gradient = z * (fall - mean_fall) + self.weight_decay * state["logit"]
        updates = state["updates"] + 1
        mean = BETA1 * state["mean_gradient"] + (1 - BETA1) * gradient
        square = BETA2 * state["mean_square"] + (1 - BETA2) * gradient**2
        spread = np.sqrt(square / (1 - BETA2**updates)) + EPSILON
        logit = state["logit"] - self.lr * mean / (1 - BETA1**updates) / spread
        moved = {"logit": logit, "updates": updates, "mean_gradient": mean, "mean_square": square}
        return {field: np.where(known, new, state[field]) for field, new in moved.items()}

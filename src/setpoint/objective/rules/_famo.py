"""Fast Adaptive Multitask Optimization."""

import math

from setpoint.objective.rules._group import WAITING, GroupRule, softmax
from setpoint.objective.rules._rule import Reading, State, positive_number, unit_interval

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8  # Adam's; its gradient here has no units


class FAMO(GroupRule):
    """Make the logarithms of all the terms fall at the same rate.

    From Liu, Feng, Stone and Liu, "FAMO: Fast Adaptive Multitask Optimization" (NeurIPS 2023). With
    `z = softmax(u)`, the weights are in proportion to `z / L` and add up to 1. Adam moves `u` down
    the gradient of `sum(z * d)`, where `d` is the fall in each `log L` over one step.

    The paper finds `d` by a second forward pass on the same batch. Here it comes from successive
    batches, with `L` a moving average, so there is no second pass. The returned loss is the
    weighted sum, which has the gradient of the paper's sum of logarithms. A term's weight is 1e-8
    until its first loss has been read, normally for two steps.

    Args:
        lr: Adam's step size for `u`.
        weight_decay: Adam's pull of `u` towards 0.
        smoothing: How much of the moving average is kept at each step. Use 0 for full batches.
        start: The step at which the terms switch on.
    """

    kind = "famo"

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

    def initial_states(self, size: int) -> list[State]:
        return [(WAITING, 0.0, 0.0, 0.0, 0.0, 0.0)] * size  # weight, L, u, Adam's three

    def update(
        self, states: list[State], losses: list[float], reading: Reading, group: slice
    ) -> list[State]:
        levels = [state[1] for state in states]
        falls = {}
        for i, (before, loss) in enumerate(zip(levels, losses, strict=True)):
            if loss and before:
                levels[i] = self.smoothing * before + (1 - self.smoothing) * loss or loss
                falls[i] = math.log(before) - math.log(levels[i])
            elif loss:
                levels[i] = loss

        optimizers = [state[2:] for state in states]
        if falls:
            z = softmax([state[2] for state in states], 1.0)
            mean_fall = sum(z[i] * fall for i, fall in falls.items()) / sum(z[i] for i in falls)
            for i, fall in falls.items():
                optimizers[i] = self._adam(optimizers[i], z[i] * (fall - mean_fall))

        # A term that has only ever been negative has no logarithm, and gets 1 / N.
        weights = [
            1 / len(states) if loss < 0 and not level else state[0]
            for state, level, loss in zip(states, levels, reading.losses[group], strict=True)
        ]
        if known := [i for i, level in enumerate(levels) if level]:
            logits = [optimizers[i][0] - math.log(levels[i]) for i in known]
            for i, weight in zip(known, softmax(logits, len(known) / len(states)), strict=True):
                weights[i] = weight
        return [(weights[i], levels[i], *optimizers[i]) for i in range(len(states))]

    def _adam(self, optimizer: State, gradient: float) -> State:
        u, count, mean, square = optimizer
        gradient += self.weight_decay * u
        count += 1
        mean += (1 - BETA1) * (gradient - mean)
        square += (1 - BETA2) * (gradient * gradient - square)
        spread = math.sqrt(square / (1 - BETA2**count)) + EPSILON
        return (u - self.lr * mean / (1 - BETA1**count) / spread, count, mean, square)

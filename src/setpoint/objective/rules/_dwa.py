"""Dynamic Weight Average."""

import numpy as np

from setpoint._validate import positive_number, whole_number
from setpoint.objective.rules._group import GroupRule, rate_weights
from setpoint.objective.rules._rule import Fields, Reading, State, latest, positive


class DWA(GroupRule):
    """Give more weight to the terms that fell least between the last two periods.

    From Liu, Johns and Davison, "End-to-End Multi-Task Learning with Attention" (CVPR 2019):
    `w = N * softmax(r / temperature)`, where `r` is a term's mean loss over the last period divided
    by its mean over the one before. The weights are 1 for two periods. They do not correct for
    different units.

    Args:
        period: The number of optimizer steps in a period. The paper uses one epoch.
        temperature: Higher values keep the weights closer to 1.
        start: The step at which the terms switch on.
    """

    kind = "DWA"

    def __init__(self, *, period: int = 50, temperature: float = 2.0, start: int = 0) -> None:
        super().__init__(start=start)
        self.period = whole_number(period, "period", least=1)
        self.temperature = positive_number(temperature, "temperature")

    def initial_state(self, size: int) -> Fields:
        return {"weight": 1.0, "last_mean": np.nan, "total": 0.0, "count": 0.0}

    def update(self, state: State, reading: Reading) -> Fields:
        loss = positive(reading.loss)
        total, count = state["total"] + np.fmax(loss, 0.0), state["count"] + (loss > 0)
        if (reading.step + 1 - self.start) % self.period or not count.any():
            return {"total": total, "count": count}
        mean = total / count
        return {
            "weight": rate_weights(mean, state["last_mean"], self.temperature),
            "last_mean": latest(mean, state["last_mean"]),
            "total": 0.0,
            "count": 0.0,
        }

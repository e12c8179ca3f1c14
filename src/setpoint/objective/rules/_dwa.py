"""Dynamic Weight Average."""

from setpoint.objective.rules._group import GroupRule, rate_weights
from setpoint.objective.rules._rule import Reading, State, positive_number, whole_number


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

    kind = "rate"

    def __init__(self, *, period: int = 50, temperature: float = 2.0, start: int = 0) -> None:
        super().__init__(start=start)
        self.period = whole_number(period, "period", least=1)
        self.temperature = positive_number(temperature, "temperature")

    def initial_states(self, size: int) -> list[State]:
        return [(1.0, 0.0, 0.0, 0.0)] * size  # weight, last period's mean, this one's sum and count

    def update(
        self, states: list[State], losses: list[float], reading: Reading, group: slice
    ) -> list[State]:
        states = [
            (weight, before, total + loss, count + (loss > 0))
            for (weight, before, total, count), loss in zip(states, losses, strict=True)
        ]
        if (reading.step + 1 - self.start) % self.period:
            return states
        means = [total / count if count else 0.0 for _, _, total, count in states]
        if not any(means):
            return states
        earlier = [state[1] for state in states]
        weights = rate_weights(means, earlier, self.temperature)
        return [
            (weight, mean or before, 0.0, 0.0)
            for weight, mean, before in zip(weights, means, earlier, strict=True)
        ]

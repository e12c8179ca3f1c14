"""What the rules for a group of terms share."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Sequence

from setpoint.objective.rules._rule import Reading, Rule, State

WIDEST = 60.0  # the largest log-ratio of two weights: float32 can still tell the smaller from 0
# A weight while its term's units are unknown. Even two steps at full weight can inflate the second
# moments of the model's Adam for thousands of steps.
WAITING = 1e-8


class GroupRule(Rule):
    """A rule for a tuple of terms.

    The published formulas take ratios or logarithms of the losses, so only a positive, finite loss
    is a measurement. Here and in the states, 0 stands for "not measured".
    """

    takes_group = True

    def advance(self, states: list[State], slots: Sequence[int], reading: Reading) -> None:
        if reading.step >= self.start:
            group = slice(slots[0], slots[-1] + 1)
            losses = [loss if 0 < loss < math.inf else 0.0 for loss in reading.losses[group]]
            states[group] = self.update(states[group], losses, reading, group)

    @abstractmethod
    def update(
        self, states: list[State], losses: list[float], reading: Reading, group: slice
    ) -> list[State]:
        """The group's next states. `group` picks its terms out of the lists in `reading`."""

    def __repr__(self) -> str:
        options = [
            f"{name}={getattr(self, name)!r}"
            for name, parameter in inspect.signature(type(self)).parameters.items()
            if getattr(self, name, parameter.default) != parameter.default
        ]
        return f"{type(self).__name__}({', '.join(options)})"


def softmax(logits: list[float], total: float) -> list[float]:
    """Positive numbers in proportion to `exp(logits)` that add up to `total`."""
    top = max(logits)
    shares = [1.0 if logit == top else math.exp(max(logit - top, -WIDEST)) for logit in logits]
    scale = total / sum(shares)
    return [scale * share for share in shares]


def rate_weights(new: Sequence[float], old: Sequence[float], temperature: float) -> list[float]:
    """`N * softmax(new / old / temperature)`. A term that lacks either loss counts as unchanged."""
    rates = [a / b if a and b else 1.0 for a, b in zip(new, old, strict=True)]
    return softmax([rate / temperature for rate in rates], len(rates))

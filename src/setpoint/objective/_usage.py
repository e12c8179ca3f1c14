"""Notices a loop that calls the objective and never steps it, or steps it on nothing."""

import math
import warnings

from setpoint._messages import SetpointWarning
from setpoint.objective.rules._rule import Reading

PATIENCE = 200  # above any usual number of micro-batches or line-search calls in one step
EMPTY_STEPS = 50


class UsageWatch:
    """Each mistake is reported once."""

    def __init__(self) -> None:
        self._calls = 0
        self._empty_steps = 0
        self._warned_of_calls = False
        self._warned_of_steps = False

    def called(self) -> None:
        self._calls += 1
        if self._calls == PATIENCE and not self._warned_of_calls:
            self._warned_of_calls = True
            warnings.warn(
                f"The objective was called {PATIENCE} times without objective.step(), so its "
                "weights are not moving. Call objective.step() after each optimizer step, and "
                "validate under objective.eval() or torch.no_grad(). If one optimizer step does "
                "take this many calls, all is well.",
                SetpointWarning,
                stacklevel=6,
            )

    def stepped(self, reading: Reading) -> list[str]:
        self._calls = 0
        self._empty_steps = self._empty_steps + 1 if all(map(math.isnan, reading.losses)) else 0
        if self._empty_steps != EMPTY_STEPS or self._warned_of_steps:
            return []
        self._warned_of_steps = True
        return [
            f"objective.step() was called {EMPTY_STEPS} times in a row with nothing recorded, so "
            "the weights are not moving. If the terms are NaN or infinite, training has diverged: "
            "try sp.check on each loss. If not, call the objective in train() mode, with grad."
        ]

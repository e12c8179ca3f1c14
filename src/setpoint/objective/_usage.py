"""Notices a loop that calls the objective and never steps it, or the reverse."""

import math
import warnings

from setpoint._messages import SetpointWarning
from setpoint.objective._rule import Reading

PATIENCE = 200  # above any usual number of micro-batches or line-search calls in one step


class UsageWatch:
    """Each mistake is reported once."""

    def __init__(self) -> None:
        self._calls = 0
        self._empty_steps = 0
        self._warned_of_calls = False
        self._ever_measured = False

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
        self._ever_measured = self._ever_measured or not all(map(math.isnan, reading.losses))
        self._empty_steps += not self._ever_measured
        if self._ever_measured or self._empty_steps != PATIENCE:
            return []
        return [
            f"objective.step() was called {PATIENCE} times with nothing recorded, so the weights "
            "are not moving. Call the objective in train() mode, with grad enabled and with "
            "finite terms."
        ]

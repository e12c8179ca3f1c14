"""Noticing that `alpha` is stuck at a bound while the target is missed."""

import warnings
from dataclasses import dataclass

from setpoint._messages import SetpointWarning

PATIENCE = 100
TOLERANCE = 0.05


@dataclass
class SaturationWatch:
    """Sums the measurements and targets since `alpha` touched a bound.

    Noise keeps lifting `alpha` off a bound, so it need not sit there at every step. If it touches
    the same bound `PATIENCE` steps later and the target was missed on average in between, then
    the bound has swallowed the whole correction.
    """

    bound: str = ""
    count: int = 0
    measured_sum: float = 0.0
    target_sum: float = 0.0
    warned: bool = False

    def record(self, measured: float, target: float) -> None:
        self.count += 1
        self.measured_sum += measured
        self.target_sum += target

    def touch(self, bound: str, alpha: float) -> None:
        """Note that `alpha` is at `bound`. Warn the first time that it is stuck."""
        same_bound = bound == self.bound
        if same_bound and self.count < PATIENCE:
            return
        missed = abs(self.measured_sum - self.target_sum) > TOLERANCE * abs(self.target_sum)
        if same_bound and missed and not self.warned:
            self.warned = True
            message = (
                f"alpha is stuck at its bound, {bound}={alpha:g}, and the target is missed: over "
                f"{self.count} steps the measured value averaged "
                f"{self.measured_sum / self.count:.4g} against a target of "
                f"{self.target_sum / self.count:.4g}. Check that the target can be reached, that "
                "the bounds leave room, and that a higher alpha lowers the measured value."
            )
            warnings.warn(message, SetpointWarning, stacklevel=3)
        self.bound, self.count, self.measured_sum, self.target_sum = bound, 0, 0.0, 0.0

"""The law's constants, each with its reason. None has a unit other than steps."""

import math
from dataclasses import dataclass, replace

TINY = 1e-150  # keeps 0 / 0 out, and its square is still a float64
NEGLIGIBLE = 1e-4  # of a target: a value this near 0 says nothing of the gradient at the target
ROUNDING = 1e-6  # what float32 leaves of a loss that should be 0


@dataclass(frozen=True)
class Constants:
    lag: float = 15.0
    memory: float = 50.0
    outlier: float = 0.3
    outlier_noise: float = 30.0
    longest_spike: float = 12.0
    span_scale: float = 10.0
    first_noise: float = 0.3
    quickest: float = 20.0
    slowest: float = 2000.0
    growth: float = 0.57
    shrinkage: float = 0.3
    persistent: float = 20.0
    band: float = 0.00022
    swing_band: float = 7.4
    swing_memory: float = 2.1
    delay: float = 2.0
    baseline_lag: float = 0.155
    horizon: float = 2.45
    brake: float = 0.25
    haste: float = 1.7
    proportional: float = 0.76
    noise_damping: float = 12.0
    settled: float = 130.0
    unit: float = 0.32
    least_allowance: float = 0.32
    most_allowance: float = 5.0
    give: float = 0.016
    alarm: float = 3.0
    patience: float = 220.0
    near: float = 0.25
    first_pull: float = 0.14
    pressed: float = 0.8
    budget: float = 3.0
    leap: float = 0.05
    reach: float = 5.0
    first_batch: float = 2.0
    converged: float = 0.01
    variation: float = 0.4
    response: float = 10.0

    def shared_by(self, goals: int) -> "Constants":
        """Goals that pull against one another raise each other's weights, so they share a limit."""
        return replace(self, most_allowance=max(self.most_allowance / math.sqrt(max(goals, 1)), 2))


CONTROLLER = Constants(
    reach=5000.0,
    quickest=11.0,
    unit=0.1,
    shrinkage=4.5,
    band=0.008,
    proportional=1.5,
    first_noise=0.85,
)

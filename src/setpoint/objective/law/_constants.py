"""Every constant of the law."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    """None has units."""

    lag: float = 10.5
    lag_share: float = 0.028
    trend_gain: float = 0.27
    noise_memory: float = 30.0
    outlier: float = 3.0
    outlier_noise: float = 30.0
    noise_scale: float = 0.2
    signed_scale: float = 0.1
    span_scale: float = 10.0
    trim: float = 0.3
    most_trim: float = 0.5

    first_time_scale: float = 26.0
    quickest: float = 20.0
    growth: float = 0.75
    growth_power: float = 0.36
    swing_growth: float = 0.63
    shrinkage: float = 0.2
    persistent: float = 16.0
    margin: float = 0.029
    least_band: float = 0.0022
    swing_band: float = 7.5
    swing_memory: float = 0.088
    period_memory: float = 1.4
    baseline_lag: float = 0.068
    approach: float = 1.0
    longest_gap: float = 4.0

    integral: float = 0.75
    horizon: float = 11.0
    brake: float = 0.52
    haste: float = 3.1
    proportional: float = 2.5
    lead: float = 30.0
    noise_damping: float = 50.0
    held_damping: float = 0.7
    swing_damping: float = 0.0
    first_unit: float = 0.03
    unit_share: float = 1.2
    unit_memory: float = 4.2

    headroom: float = 6.0
    budget: float = 3.0
    discount: float = 1.0
    spread: float = 1.0

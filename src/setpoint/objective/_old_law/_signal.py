"""Learns a term's scale and noise, and sets the filter from them."""

from math import sqrt

from setpoint.objective._old_law._variables import RETUNE, Variables

SCOUTING = 8  # values other than 0 that are seen before steering to a target of 0
SIGNED_SCALE = 0.1  # the least scale of a term of both signs, times its lesser extreme
NOISE_SCALE = 0.2  # a target that is lost in the noise gives way to this share of the noise
NOISE_MEMORY = 22.0  # steps, plus a fifth of the time scale
OUTLIER, OUTLIER_NOISE = 3.0, 100.0  # in sizes, plus in noises
LAG = 10.5  # the filter's lag in steps is this times the root of the noise,
LAG_SHARE = 0.028  # and at most this share of the run so far


def has_found_scale(v: Variables, value: float) -> bool:
    """Under a target of 0 the term gives the scale, and any one value may be near 0 by chance."""
    if not v.scouted:
        v.highest = v.lowest = value
    v.highest, v.lowest = max(v.highest, value), min(v.lowest, value)
    v.scouted += bool(value)
    return v.scouted >= SCOUTING


def tune_filter(v: Variables, value: float, target: float, loss: float) -> float:
    """Set `scale`, `size`, `outlier` and `smoothing`. Returns the loss per unit of the value."""
    count = v.age / RETUNE + 1
    if not v.age:
        v.level = value - target
        if not v.scouted:
            v.highest = v.lowest = value
    else:
        memory = min(count - 1, (NOISE_MEMORY + 0.2 * v.time_scale) / RETUNE)
        variance = v.noise * v.noise
        v.noise = sqrt(variance + (v.surprises / RETUNE - variance) / memory)
        v.surprises = 0.0
    v.target += (target - v.target) / min(count, 5)  # a relative target is noisy
    filtered = v.level + v.target
    if filtered > v.highest and value > v.highest:
        v.highest = min(filtered, value)
    elif filtered < v.lowest and value < v.lowest:
        v.lowest = max(filtered, value)

    scale = abs(v.target) if target else max(v.highest, -v.lowest)
    if v.lowest < 0 < v.highest:
        scale = max(scale, SIGNED_SCALE * min(v.highest, -v.lowest))
    v.scale = max(scale, NOISE_SCALE * min(v.noise, 4.0) * v.size) or v.scale
    v.size = max(v.scale, abs(filtered))
    v.outlier = OUTLIER + OUTLIER_NOISE * min(v.noise, 10.0)
    v.smoothing = 1 / (1 + min(LAG * sqrt(v.noise), LAG_SHARE * (v.age + 3)))

    if loss == value and not v.mean_loss:
        return 1.0
    if loss == loss:
        share = 1 / min(count, 20) if v.mean_loss else 1.0
        v.mean_loss += (abs(loss) - v.mean_loss) * share
        v.mean_value += (abs(value) - v.mean_value) * share
    return v.mean_loss / max(v.mean_value, 0.05 * v.scale) or 1.0

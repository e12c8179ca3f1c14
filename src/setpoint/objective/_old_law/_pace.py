"""Sets how fast the weight moves: slowly while the goal is held, quickly while it is missed."""

from math import copysign, sqrt

from setpoint.objective._old_law._variables import RETUNE, Variables

HORIZON = 11.0  # in baseline lags: the integrator aims to close the error within this time
BASELINE_LAG = 0.068  # in time scales
BRAKE, HASTE = -0.52, 3.1  # the least and the greatest urgency

QUICKEST, SLOWEST = 26.0, 2000.0  # the range of the time scale, in steps
GROWTH, GROWTH_POWER = 0.75, 0.36  # it grows by GROWTH * (time scale / 100) ** GROWTH_POWER a step
SWING_GROWTH = 0.63  # or by up to this share more while the error swings,
SHRINKAGE = 0.2  # and falls by up to this share a step while the error stays on one side
PERSISTENT = 16.0  # the error, in bands, at which it falls half as fast
MARGIN = 0.029

LEAST_BAND, SWING_BAND = 0.0022, 7.5
SWING_MEMORY, PERIOD_MEMORY = 0.088, 1.4  # in time scales, plus in half periods
NOTABLE_SWING = 0.02  # a swing of this size counts half
RINGING_MEMORY = 200.0  # steps
NOISE_DAMPING, HELD_DAMPING = 50.0, 0.7

INTEGRAL = 0.75  # the position's movement in one time scale, at an urgency of 1
INERT_HASTE, STALLED_HASTE = 3.0, 1.5
STALL, STALL_MEMORY = 0.05, 30.0  # an error that changes less than this in these steps has stalled
CAUTION, MOST_DOMINANCE = 0.55, 4.0


def tune_pace(v: Variables, error: float, exchange: float, side: int) -> None:
    """Set `band`, `damping`, `rate` and `forgetting`."""
    v.time_scale = v.time_scale or QUICKEST
    _watch_swing(v, error)
    swing = min(v.above, v.below)
    v.band = LEAST_BAND + SWING_BAND * swing
    if v.weight:
        _adapt_time_scale(v, error, swing)
    held = HELD_DAMPING * (v.time_scale / 100) ** 2
    v.damping = (NOISE_DAMPING * v.noise + held) * (1 + v.ringing)
    v.rate = INTEGRAL / v.time_scale * _boldness(v, error, exchange)
    # A term that nears its bound for the first time is braked earlier, the slower it has come.
    approach = min(v.age, SLOWEST) if not v.half_period and error * side < 0 else 0.0
    v.forgetting = 1 / (1 + BASELINE_LAG * (v.time_scale + approach))


def _watch_swing(v: Variables, error: float) -> None:
    """Average the error on each side of the target, over about one half period."""
    share = min(RETUNE / (SWING_MEMORY * v.time_scale + PERIOD_MEMORY * v.half_period), 1.0)
    v.above += ((error if error > 0 else 0.0) - v.above) * share
    v.below += ((-error if error < 0 else 0.0) - v.below) * share
    if v.heavy and v.at_limit > QUICKEST:
        v.since_crossing = 0.0  # time spent out of reach says nothing about the term's lag
    elif v.weight:
        v.since_crossing += RETUNE
    v.ringing *= 1 - RETUNE / RINGING_MEMORY
    if v.last_side * v.baseline < -0.2 * max(v.above, v.below):
        v.half_period += 0.3 * (min(v.since_crossing, SLOWEST) - v.half_period)
        v.since_crossing = v.last_side = 0.0
        swing = min(v.above, v.below)
        v.ringing += swing / (swing + NOTABLE_SWING)
    if not v.last_side:
        v.last_side = copysign(1.0, v.baseline)


def _adapt_time_scale(v: Variables, error: float, swing: float) -> None:
    urgency = 1 + HORIZON * (error - v.baseline) / error if error else 0.0
    missed = abs(v.baseline) / (PERSISTENT * v.band + abs(v.baseline))
    stuck = max(missed * min(urgency, HASTE) - MARGIN, 0.0)
    growth = GROWTH * (v.time_scale / 100) ** GROWTH_POWER
    growth *= 1 + SWING_GROWTH * swing / (swing + NOTABLE_SWING)
    change = growth - SHRINKAGE * stuck * (v.time_scale - QUICKEST)
    v.time_scale = min(max(v.time_scale + RETUNE * change, QUICKEST), SLOWEST)


def _boldness(v: Variables, error: float, exchange: float) -> float:
    """Above 1 while the weight is evidently too small, and below 1 once it dominates."""
    v.old_error += (error - v.old_error) * (RETUNE / STALL_MEMORY if v.age else 1.0)
    if v.inert:
        return INERT_HASTE
    if v.unmoved:
        return 1.0  # too small a weight, or a slow start: there is no telling yet
    if not v.half_period and abs(error - v.old_error) < STALL * abs(error):
        return STALLED_HASTE
    if v.weight * error <= 0:
        return 1.0
    weighted = abs(v.weight) * exchange * (abs(v.level) + 2 * v.scale)
    dominance = weighted / (v.main + 0.05 * v.worst_main or 1.0)
    return 1 / sqrt(1 + CAUTION * min(dominance, MOST_DOMINANCE))

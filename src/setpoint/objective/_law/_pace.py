"""Sets how fast the weight moves: slowly while the goal is held, quickly while it is missed."""

from math import asinh, copysign, sinh

from setpoint.objective._law._variables import RETUNE, Variables

HORIZON = 10.0  # in baseline lags: the integrator aims to close the error within this time
BRAKE, HASTE = -0.82, 3.2  # the least and the greatest urgency

QUICKEST, SLOWEST = 32.0, 2000.0  # the range of the time scale, in steps
GROWTH, GROWTH_POWER = 0.9, 0.36
SHRINKAGE, SHRINKAGE_POWER = 20.0, 0.94
PERSISTENT, MARGIN = 16.0, 0.029  # the error, in bands, that shrinks the time scale at half speed
INTEGRAL = 0.9  # the position's movement in one time scale, at an urgency of 1
INERT_HASTE = 3.0
SWING_GROWTH, SWING_SIZE = 0.63, 0.017
LEAST_BAND, SWING_BAND = 0.0022, 5.5
SWING_MEMORY, PERIOD_MEMORY = 0.088, 1.4  # in time scales, and in half periods
NOISE_DAMPING, HELD_DAMPING, HELD_POWER = 20.0, 0.5, 1.4
BASELINE_LAG = 0.067  # in time scales
FIRST_APPROACH = 0.4  # until a bound first binds, this share of the age adds to the time scale
PATIENCE, PATIENCE_POWER = 0.16, 0.41
FIRST_UNIT, LEAST_UNIT = 0.016, 0.009  # times the weight at which the term matches the main loss
UNIT_SHARE, UNIT_MEMORY = 1.2, 4.2  # times the weight's mean, over this many time scales


def tune_pace(v: Variables, error: float, dominance: float, side: int) -> None:
    """Set `band`, `rate`, `damping` and `forgetting`."""
    time_scale = v.time_scale or QUICKEST
    _watch_swing(v, error, time_scale)
    swing = min(v.above, v.below)
    v.band = LEAST_BAND + SWING_BAND * swing

    if v.weight:
        urgency = 1 + HORIZON * (error - v.baseline) / error if error else 0.0
        missed = abs(v.baseline) / (PERSISTENT * v.band + abs(v.baseline))
        stuck = max(missed * min(urgency, HASTE) - MARGIN, 0.0)
        shrinkage = SHRINKAGE * (time_scale / 100) ** SHRINKAGE_POWER * (1 - QUICKEST / time_scale)
        growth = GROWTH * (1 + SWING_GROWTH * swing / (swing + SWING_SIZE))
        time_scale += RETUNE * (growth * (time_scale / 100) ** GROWTH_POWER - stuck * shrinkage)
        time_scale = min(max(time_scale, QUICKEST), SLOWEST)
    v.time_scale = time_scale
    v.rate = INTEGRAL * (INERT_HASTE if v.inert else 1.0) / time_scale
    v.damping = NOISE_DAMPING * v.noise + HELD_DAMPING * (time_scale / 100) ** HELD_POWER

    if not v.half_period and error * side < 0:
        time_scale += FIRST_APPROACH * min(v.age, SLOWEST)
    # A term that already outweighs the main loss is given longer to arrive.
    patience = (1 + PATIENCE * dominance) ** PATIENCE_POWER
    v.forgetting = 1 / (1 + BASELINE_LAG * time_scale * patience)


def tune_unit(v: Variables, exchange: float, max_weight: float) -> None:
    """Set `unit`, and move `position` so that the integrator's weight stays the same."""
    integral = v.unit * sinh(v.position) if v.age else v.weight
    if v.weight and not (v.heavy and v.usual_weight):
        usual = v.usual_weight or v.unit or abs(v.weight)
        v.usual_weight = usual + (UNIT_SHARE * abs(integral) - usual) * RETUNE / (
            UNIT_MEMORY * v.time_scale
        )
    main = min(v.worst_main, max(20 * v.main, 0.01 * v.worst_main)) or 1.0
    natural = main / (exchange * v.size)
    unit = max(v.usual_weight, LEAST_UNIT * natural) if v.usual_weight else FIRST_UNIT * natural
    v.unit = min(unit, max_weight)
    v.position = asinh(integral / v.unit)


def _watch_swing(v: Variables, error: float, time_scale: float) -> None:
    """Average the error on each side of the target, over about one half period."""
    share = min(RETUNE / (SWING_MEMORY * time_scale + PERIOD_MEMORY * v.half_period), 1.0)
    v.above += ((error if error > 0 else 0.0) - v.above) * share
    v.below += ((-error if error < 0 else 0.0) - v.below) * share
    if v.heavy and v.at_limit > QUICKEST:
        v.since_crossing = 0.0  # time spent out of reach says nothing about the term's lag
    elif v.weight:
        v.since_crossing += RETUNE
    if v.last_side * v.baseline < -0.2 * max(v.above, v.below):
        v.half_period += 0.3 * (min(v.since_crossing, SLOWEST) - v.half_period)
        v.since_crossing = v.last_side = 0.0
    if not v.last_side:
        v.last_side = copysign(1.0, v.baseline)

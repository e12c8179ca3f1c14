"""One step of the law: a pure function from a goal's state and a measurement to its next state."""

from math import asinh, copysign, sinh

from setpoint.objective._old_law._limit import HEAVY, NEAR, back_off, tune_limit, watch_main
from setpoint.objective._old_law._pace import BRAKE, HASTE, HORIZON, tune_pace
from setpoint.objective._old_law._signal import has_found_scale, tune_filter
from setpoint.objective._old_law._unit import tune_unit
from setpoint.objective._old_law._variables import GAINS, MEMORY, RETUNE, Variables, as_state
from setpoint.objective.rules._rule import State

TREND_GAIN = 0.27
PROPORTIONAL = 2.5  # the most that the proportional part adds to the position
LEAD = 30.0  # steps that it looks ahead, against the optimizer's momentum


def update(
    state: State,
    value: float,
    target: float,
    loss: float,
    main: float,
    side: int,
    max_weight: float,
) -> State:
    """The state after one measurement. Its first element is the new weight.

    Args:
        value: The measurement. NaN, here or in `target`, leaves the state as it is.
        loss: The loss that the weight multiplies, which may have other units than `value`.
        main: The size of the loss that the goal is traded against.
        side: The sign that the weight may take, or 0 for either.
    """
    gap = value - target
    if gap != gap:
        return state
    if not state[1] % RETUNE:
        v = Variables(*state)
        if not (v.age or target or has_found_scale(v, value)):
            return wait(as_state(v), main)
        state = _retune(v, value, target, loss, main, side, max_weight)
    # This runs for every goal at every step, so it works on plain local floats.
    (
        weight, age, level, trend, surprises, baseline, position,
        scale, size, smoothing, forgetting, rate, band, damping, unit,
        budget, ceiling, outlier, jolt,
    ) = state[:MEMORY]  # fmt: skip

    surprise = (gap - level - trend) / size
    unfiltered = 0.0
    if surprise * weight > jolt * abs(weight):
        v = Variables(*state)
        back_off(v)
        state, position, ceiling = as_state(v), v.position, v.ceiling
        surprise = copysign(jolt, surprise)
    elif not -outlier < surprise < outlier:
        surprise, unfiltered = copysign(outlier, surprise), abs(gap)
    surprises += surprise * surprise
    correction = smoothing * surprise * size
    level += trend + correction
    trend += TREND_GAIN * smoothing * correction
    distance = abs(level)

    error = asinh(level / scale)
    baseline += (error - baseline) * forgetting
    if error:
        urgency = 1.0 + HORIZON * (error - baseline) / error
        urgency = BRAKE if urgency < BRAKE else HASTE if urgency > HASTE else urgency
        position += rate * urgency * error / (band + abs(error))
        if position * side < 0.0:
            position = 0.0

    ahead = error + LEAD * trend / (scale + distance)
    weight = unit * sinh(position + PROPORTIONAL * ahead / (damping + abs(ahead)))
    if weight * side < 0.0:
        weight = 0.0

    limit = ceiling if ceiling < max_weight else max_weight
    distance += unfiltered + NEAR * scale  # the limit must not wait for the filter to catch up
    if weight * level > 0.0 and budget < limit * distance:
        limit = budget / distance
    if not -limit <= weight <= limit:
        weight = copysign(limit, weight)
        position -= copysign(rate * HASTE + 0.02, weight)  # faster than it can wind up
    loop = (weight, age + 1.0, level, trend, surprises, baseline, position)
    return loop + state[GAINS:]


def wait(state: State, main: float) -> State:
    """The state after a step at which the goal is not steered yet: it learns the main loss."""
    v = Variables(*state)
    watch_main(v, main)
    return as_state(v)


def _retune(
    v: Variables,
    value: float,
    target: float,
    loss: float,
    main: float,
    side: int,
    max_weight: float,
) -> State:
    exchange = tune_filter(v, value, target, loss)
    error = asinh(v.level / v.scale)
    if not v.age:
        v.baseline = error
    # A main loss that explodes together with the term must not raise the limit.
    if v.strain < HEAVY or abs(asinh((value - target) / v.scale)) < abs(v.old_error) + 0.7:
        watch_main(v, main)
    tune_limit(v, exchange, max_weight)
    tune_pace(v, error, exchange, side)
    tune_unit(v, exchange, max_weight)
    return as_state(v)

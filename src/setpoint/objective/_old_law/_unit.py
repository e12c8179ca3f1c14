"""Sets the unit in which the weight moves, which makes the law the same in any units."""

from math import asinh, sinh

from setpoint.objective._old_law._variables import RETUNE, Variables

LEAST_UNIT = 0.009  # times the weight at which the term is as large as the main loss
SETTLING = 100  # steps
UNIT_SHARE, UNIT_MEMORY = 1.2, 4.2  # times the weight's mean, over this many time scales


def tune_unit(v: Variables, exchange: float, max_weight: float) -> None:
    """Set `unit`, and move `position` so that the integrator's weight stays the same."""
    if v.scale > v.widest_scale and 0 < v.age < SETTLING and not v.granted:
        # A ramp from 0, or a term that grows from 0, made the first unit too large.
        v.unit *= v.widest_scale / v.scale
        v.usual_weight *= v.widest_scale / v.scale
    v.widest_scale = max(v.widest_scale, v.scale) if v.age else v.size
    integral = v.unit * sinh(v.position) if v.age else v.weight
    if v.weight and not (v.heavy and v.usual_weight):  # a heavy weight is not the usual one
        usual = v.usual_weight or v.unit or abs(v.weight)
        share = RETUNE / (UNIT_MEMORY * v.time_scale)
        v.usual_weight = usual + (UNIT_SHARE * abs(integral) - usual) * share
    main = min(v.worst_main, max(20 * v.main, 0.01 * v.worst_main)) or 1.0
    v.unit = min(max(v.usual_weight, LEAST_UNIT * main / (exchange * v.size)), max_weight)
    v.position = asinh(integral / v.unit)

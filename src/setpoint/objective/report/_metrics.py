"""The latest step as a flat dict, for loggers."""

import math

from setpoint.objective._steering import Steering
from setpoint.objective._targets import RelativeTarget
from setpoint.objective.measure._meter import LOSS, Meter
from setpoint.objective.rules._rule import latest
from setpoint.objective.rules._state import extra_metrics


def latest_metrics(steering: Steering, meter: Meter) -> dict[str, float]:
    """The newest measurements, with the weights that were applied to them."""
    recorded = meter.means()
    means = latest(recorded, steering.in_flight.array())
    means[: len(steering.last)] = latest(means[: len(steering.last)], steering.last)
    called_since_step = not all(map(math.isnan, recorded[LOSS]))
    weights = steering.weights if called_since_step else steering.applied
    reading = steering.reading(means, means, weights, steering.targets)

    roster, values = steering.roster, reading.value
    metrics: dict[str, float] = {}
    for rule, slots in roster.entries:
        extras = {}
        if slots in steering.states:
            own = reading.select(slots)
            extras = extra_metrics(rule, roster.names_of(slots), steering.states[slots], own)
        for row, slot in enumerate(slots):
            entries = {"value": values[slot], "weight": weights[slot], "loss": reading.loss[slot]}
            if rule.target is not None:
                target, of = steering.targets[slot], roster.references[slot]
                if of is not None and type(rule.target) is RelativeTarget:
                    target = rule.target.ratio * values[of]
                entries |= {"target": target, "error": values[slot] - target}
            entries |= {key: column[row] for key, column in extras.items()}
            metrics |= {f"{roster.names[slot]}/{k}": float(x) for k, x in entries.items() if x == x}
    return metrics

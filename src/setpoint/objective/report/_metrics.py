"""The latest step as a flat dict, for loggers."""

import numpy as np

from setpoint.objective._steering import Steering
from setpoint.objective._targets import RelativeTarget
from setpoint.objective.measure._meter import FINITE, GRADIENTS, Meter
from setpoint.objective.rules._rule import Array, latest
from setpoint.objective.rules._state import extra_metrics


def latest_metrics(steering: Steering, meter: Meter) -> dict[str, float]:
    """The newest measurements, with the weights that were applied to them."""
    recorded = meter.means()
    means = _newer(recorded, steering.in_flight.array())
    last = np.where(steering.last[FINITE] == 0, [[np.nan], [np.nan], [0.0]], steering.last)
    means[:GRADIENTS] = _newer(means[:GRADIENTS], last)
    diverged = means[FINITE] == 0
    called_since_step = not np.isnan(recorded[FINITE]).all()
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
            of = roster.references[slot]
            keeps_nan = diverged[slot] or (of is not None and diverged[of])
            entries = {"value": values[slot], "weight": weights[slot], "loss": reading.loss[slot]}
            if rule.target is not None:
                target = steering.targets[slot]
                if of is not None and type(rule.target) is RelativeTarget:
                    target = rule.target.ratio * values[of]
                entries |= {"target": target, "error": values[slot] - target}
            entries |= {key: column[row] for key, column in extras.items()}
            name = roster.names[slot]
            metrics |= {f"{name}/{k}": float(x) for k, x in entries.items() if x == x or keeps_nan}
    return metrics


def _newer(new: Array, old: Array) -> Array:
    """An absent term keeps its old means. One that has diverged does not."""
    return np.where(new[FINITE] == 0, new, latest(new, old))

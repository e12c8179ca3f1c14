"""The latest step as a flat dict, for loggers."""

import math

from setpoint.objective._goals import Goal
from setpoint.objective._meter import LOSS, VALUE, Meter
from setpoint.objective._steering import Steering, all_latest
from setpoint.objective._targets import RelativeTarget


def latest_metrics(steering: Steering, meter: Meter) -> dict[str, float]:
    """The newest measurements, with the weights that were applied to them."""
    losses, values = steering.losses, steering.values
    for means in (steering.in_flight.tensor().tolist(), meter.means().tolist()):
        losses, values = all_latest(means[LOSS], losses), all_latest(means[VALUE], values)
    called_since_step = not all(map(math.isnan, means[LOSS]))
    weights = steering.weights if called_since_step else steering.applied

    roster = steering.roster
    metrics: dict[str, float] = {}
    for slot, (name, rule) in enumerate(zip(roster.names, roster.rules, strict=True)):
        entries = {"value": values[slot], "weight": weights[slot], "loss": losses[slot]}
        if isinstance(rule, Goal):
            target, of = steering.targets[slot], roster.references[slot]
            if of is not None and type(rule.target) is RelativeTarget:
                target = rule.target.ratio * values[of]
            entries |= {"target": target, "error": values[slot] - target}
        metrics |= {f"{name}/{key}": x for key, x in entries.items() if not math.isnan(x)}
    return metrics

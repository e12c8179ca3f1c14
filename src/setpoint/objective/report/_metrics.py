"""The latest step as a flat dict, for loggers."""

import math

from setpoint.objective._steering import Steering, all_latest, split_means
from setpoint.objective._targets import RelativeTarget
from setpoint.objective.measure._meter import Meter
from setpoint.objective.rules._goals import Goal
from setpoint.objective.rules._share import Share


def latest_metrics(steering: Steering, meter: Meter) -> dict[str, float]:
    """The newest measurements, with the weights that were applied to them."""
    losses, values = steering.losses, steering.values
    unread = [split_means(steering.in_flight.tensor()), split_means(meter.means())]
    for new_losses, new_values, _ in unread:
        losses, values = all_latest(new_losses, losses), all_latest(new_values, values)
    called_since_step = not all(map(math.isnan, new_losses))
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
        elif isinstance(rule, Share):
            gradients = [squares for _, _, squares in unread]
            ratio = rule.latest_ratio(steering.states[slot], gradients, slot)
            entries["share"] = weights[slot] * ratio
        metrics |= {f"{name}/{key}": x for key, x in entries.items() if not math.isnan(x)}
    return metrics

"""The latest step as a flat dict, for loggers."""

from typing import Any

import numpy as np

from setpoint.objective._steering import Steering
from setpoint.objective.measure._accumulator import FINITE, GRADIENTS, Accumulator
from setpoint.objective.report._history import Mask
from setpoint.objective.report._symptoms import TOLERANCE
from setpoint.objective.rules._rule import Array, latest
from setpoint.objective.rules._state import extra_metrics
from setpoint.objective.targets._target import RelativeTarget


def latest_metrics(steering: Steering, accumulator: Accumulator) -> dict[str, float]:
    """The newest measurements, with the weights that were applied to them."""
    layout, recorded, in_flight = steering.layout, accumulator.means(), steering.in_flight
    means = _newer(recorded.array(), in_flight.array())
    last = np.where(steering.last[FINITE] == 0, [[np.nan], [np.nan], [0.0]], steering.last)
    means[:GRADIENTS] = _newer(means[:GRADIENTS], last)
    diverged = means[FINITE] == 0
    called_since_step = not np.isnan(recorded.array()[FINITE]).all()
    is_current = called_since_step or layout.is_standalone
    weights = steering.shown(steering.weights if is_current else steering.applied)
    reading = steering.reading(means, latest(recorded.sketches(), in_flight.sketches()), weights)

    values, evaluator = reading.value, steering.evaluator
    by_name: dict[str, dict[str, float]] = {}
    for rule, slots in layout.entries:
        extras = {}
        if slots in steering.states:
            own = reading.select(slots)
            extras = extra_metrics(rule, layout.names_of(slots), steering.states[slots], own)
        for row, slot in enumerate(slots):
            span, of, followed = (
                layout.spans[slot],
                evaluator.references[slot],
                evaluator.followed[slot],
            )
            keeps_nan = diverged[span].any() or (of is not None and diverged[of])
            target = steering.targets[span]
            if of is not None and type(followed) is RelativeTarget:
                on_way = np.nan_to_num(target - steering.final_targets[span])
                target = followed.ratio * values[of] + on_way
            if isinstance(span, slice):
                entries = _summary(rule, values[span], target, weights[span], diverged[span])
            else:
                entries = {
                    "value": values[slot],
                    "weight": weights[slot],
                    "loss": reading.loss[slot],
                }
                if rule.target is not None:
                    entries |= {"target": target, "error": values[slot] - target}
            entries |= {key: column[row] for key, column in extras.items()}
            by_name[layout.names[slot]] = {
                k: float(x) for k, x in entries.items() if x == x or keeps_nan
            }
    in_order = layout.in_given_order(by_name).items()
    return {f"{name}/{key}": x for name, entries in in_order for key, x in entries.items()}


def _summary(
    goal: Any, values: Array, targets: Array, weights: Array, diverged: Mask
) -> dict[str, Any]:
    """A vector goal's worst element, and a few figures over all of them."""
    errors = values - targets
    # In tolerances, as in the report. An element with a target of 0 borrows the least of them.
    tolerance = latest(np.ravel(goal.tolerance), TOLERANCE * abs(targets))
    tolerance = np.maximum(tolerance, tolerance.min(initial=1e100, where=tolerance > 0))
    excess = (goal.side * errors if goal.side else abs(errors)) / tolerance
    worst = np.where(diverged, np.inf, np.nan_to_num(excess, nan=-np.inf)).argmax()
    known = values[diverged | ~np.isnan(values)]
    return {
        "value": values[worst],
        "target": targets[worst],
        "error": errors[worst],
        "mean_value": known.mean() if len(known) else np.nan,
        "weight": weights.mean(),
        "largest_weight": abs(weights).max(),
        "active": np.count_nonzero(weights),
    }


def _newer(new: Array, old: Array) -> Array:
    """An absent term keeps its old means. One that has diverged does not."""
    return np.where(new[FINITE] == 0, new, latest(new, old))

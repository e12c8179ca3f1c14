"""The latest step as a flat dict, for loggers."""

from typing import Any

import numpy as np

from setpoint.objective._means import FINITE, GRADIENTS, Means, channels_in
from setpoint.objective._steering import Steering, sums_and_counts
from setpoint.objective.report._findings import examine
from setpoint.objective.rules._rule import Array, latest
from setpoint.objective.rules._state import extra_metrics
from setpoint.objective.targets._target import RelativeTarget


def latest_metrics(steering: Steering, recorded: Means, averaged: bool) -> dict[str, float]:
    """The newest measurements, those `recorded` since the last step first, with their weights."""
    layout, evaluator = steering.layout, steering.evaluator
    means = Means(latest(recorded.cells(), steering.newest.cells()), layout.columns)
    terms = channels_in(means.cells(), layout.columns)[:GRADIENTS]
    terms[...] = np.where(steering.last[FINITE] == 0, [[np.nan], [np.nan], [0.0]], steering.last)
    for newer in steering.newest.channels()[:GRADIENTS], recorded.channels()[:GRADIENTS]:
        # An absent term keeps its old means. One that has diverged does not.
        terms[...] = np.where(newer[FINITE] == 0, newer, latest(newer, terms))
    diverged = terms[FINITE] == 0
    if averaged:
        newest = sums_and_counts(steering.newest)
        (sums, counts), steering.unlogged = steering.unlogged + newest, -newest
        np.divide(sums, counts, out=terms[:FINITE], where=(counts > 0) & ~diverged)
    is_current = layout.is_controller or not np.isnan(recorded.channels()[FINITE]).all()
    weights = steering.shown(steering.weights if is_current else steering.applied)
    reading = steering.reading(means, terms, weights, steering.targets)

    by_name: dict[str, dict[str, Any]] = {}
    for course, record in zip(steering.courses, steering.records(), strict=True):
        found = examine(steering, course, record)
        aim = steering.aim(course, steering.targets[course.columns])
        excess = latest(found.excess, aim.excess(reading.value[course.columns] - aim.target))
        for place, slot in enumerate(course.slots):
            worst = found._replace(excess=excess).worst() if layout.shapes[slot] else place
            column, own = course.columns.start + worst, layout.columns_of(slot)
            value, target = reading.value[column], steering.targets[column]
            entries = {"value": value, "weight": weights[column], "loss": reading.loss[column]}
            keeps_nan = diverged[own].any()
            if (of := evaluator.references[slot]) is not None:
                keeps_nan |= diverged[of]
                if type(followed := evaluator.followed[slot]) is RelativeTarget:
                    on_way = np.nan_to_num(target - steering.final_targets[column])
                    target = followed.ratio * reading.value[of] + on_way
            if layout.shapes[slot]:
                entries = {"value": value} | _summary(reading.value[own], weights[own], keeps_nan)
            if layout.rules[slot].target is not None:
                is_known = found.has_diverged[worst] or not np.isnan(found.excess[worst])
                missed = found.is_missed[worst] if is_known else np.nan
                entries |= {"target": target, "error": value - target, "missed": missed}
            by_name[layout.names[slot]] = {k: x for k, x in entries.items() if x == x or keeps_nan}
    for rule, slots in layout.stateful:
        names = layout.names_of(slots)
        extras = extra_metrics(rule, names, steering.states[slots], reading.select(slots))
        for row, name in enumerate(names):
            keeps_nan = diverged[slots[row]]
            by_name[name] |= {k: x[row] for k, x in extras.items() if x[row] == x[row] or keeps_nan}
    in_order = layout.in_given_order(by_name).items()
    return {f"{name}/{key}": float(x) for name, entries in in_order for key, x in entries.items()}


def _summary(values: Array, weights: Array, has_diverged: bool) -> dict[str, Any]:
    """A few figures over all of a vector goal's elements."""
    known = values[has_diverged | ~np.isnan(values)]
    return {
        "mean_value": known.mean() if len(known) else np.nan,
        "weight": weights.mean(),
        "largest_weight": abs(weights).max(),
        "active": np.count_nonzero(weights),
    }

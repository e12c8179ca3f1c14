"""Reads the history and the law's conditions into plain numbers for each term."""

from typing import NamedTuple

import numpy as np

from setpoint.objective._steering import Steering
from setpoint.objective.law import Condition
from setpoint.objective.measure._meter import FINITE, VALUE
from setpoint.objective.report import _symptoms
from setpoint.objective.report._estimate import estimate
from setpoint.objective.report._history import Mask, Series, block_length
from setpoint.objective.rules._rule import latest


class Findings(NamedTuple):
    """What is known about one term. NaN stands for a number that is not known."""

    value: float
    target: float
    uncertainty: float  # the standard error of value minus target
    tolerance: float
    diverged: bool
    silence: float  # steps since it was measured, if that is long for this term, and else 0
    swing: float
    stalled: bool  # since its weight met a limit, it has come no closer
    futile_growth: float
    best_value: float
    condition: Condition


@np.errstate(all="ignore")
def examine(steering: Steering) -> list[Findings]:
    """The findings for each slot."""
    newest, block = steering.in_flight.array(), block_length(steering.history.steps)
    row = np.stack([newest[VALUE], steering.applied, steering.targets])
    values, weights, targets = steering.history.series(row)
    gap = values.minus(targets)
    aimed = gap.measured > 0
    conditions = slot_conditions(steering)
    steps_at_limit = np.array([condition.steps_at_limit for condition in conditions])

    mean, uncertainty = estimate(gap)
    target = steering.targets.copy()
    moving = aimed & (abs(np.concatenate(targets[:2]) - target) > 1e-9 * abs(target)).any(0)
    target[moving] = estimate(_where_measured(targets, gap).select(moving)).mean
    value = target + mean
    value[~aimed] = estimate(values.select(~aimed)).mean

    closest = np.nan_to_num(abs(np.concatenate([gap.blocks, [mean]])), nan=np.inf).argmin(0)
    columns = (
        value,
        target,
        uncertainty,
        _symptoms.tolerance(target, gap, block),
        has_diverged(steering),
        _symptoms.silence(values, block, steering.steps),
        _symptoms.swing(gap),
        _symptoms.has_stalled(gap, weights, block, steps_at_limit),
        _symptoms.futile_growth(gap, weights),
        np.concatenate([values.blocks, [value]])[closest, np.arange(len(value))],
    )
    return list(map(Findings, *(column.tolist() for column in columns), conditions))


def has_diverged(steering: Steering) -> Mask:
    """Whether each term was NaN or infinite throughout the last step that had it."""
    return latest(steering.in_flight.array()[FINITE], steering.last[FINITE]) == 0


def slot_conditions(steering: Steering) -> list[Condition]:
    """The law's word on each slot. Nothing holds back a term that it does not steer."""
    roster, free = steering.roster, Condition(None, 0.0)
    steered = dict(zip(roster.goal_slots.tolist(), steering.law.conditions(), strict=True))
    return [steered.get(slot, free) for slot in range(len(roster.names))]


def _where_measured(series: Series, gap: Series) -> Series:
    return Series(series.steps + 0 * gap.steps, series.blocks + 0 * gap.blocks, gap.measured)

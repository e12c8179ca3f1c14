"""Reads the history and the law's conditions into plain numbers for each column."""

from typing import NamedTuple

import numpy as np

from setpoint.objective._steering import Steering
from setpoint.objective.law import Condition
from setpoint.objective.measure._accumulator import FINITE, VALUE
from setpoint.objective.report import _symptoms
from setpoint.objective.report._estimate import estimate
from setpoint.objective.report._history import History, Mask, Series
from setpoint.objective.rules._rule import latest


class Findings(NamedTuple):
    """What is known about one scalar or element. NaN stands for a number that is not known."""

    value: float
    target: float
    interim_target: float  # the one in force, while `over=` leads to the target
    uncertainty: float  # the standard error of value minus target
    tolerance: float
    diverged: bool
    silence: float  # steps since it was measured, if that is long for this term, and else 0
    swing: float
    stalled: bool  # since its weight met a limit, it has come no closer
    futile_growth: float
    best_value: float
    floor: float  # its min_weight
    condition: Condition


def examine(steering: Steering) -> list[Findings]:
    """The findings for each column."""
    conditions = [Condition(None, 0.0)] * steering.layout.columns  # of what the law does not steer
    steered = zip(steering.layout.goal_columns.tolist(), steering.law.conditions(), strict=True)
    for column, condition in steered:
        conditions[column] = condition
    groups = (_examine(steering, *group, conditions[group[0]]) for group in steering.histories)
    return [found for group in groups for found in group]


@np.errstate(all="ignore")
def _examine(
    steering: Steering, span: slice, history: History, conditions: list[Condition]
) -> list[Findings]:
    layout, block = steering.layout, history.block_length
    in_force, final = steering.targets[span], steering.final_targets[span]
    row = np.stack([steering.in_flight.array()[VALUE, span], steering.applied[span], in_force])
    values, weights, targets = history.series(row)
    gap = values.minus(targets)
    steps_at_limit = np.array([condition.steps_at_limit for condition in conditions])
    was_warned_of = layout.by_column(steering.warned)[span] > 0

    # A constant target is the measure of the whole run, whatever was aimed at before.
    is_constant = steering.evaluator.is_constant[span] & ~np.isnan(final)
    now = zip((final, final, values.measured), targets, strict=True)
    distance = values.minus(Series(*(np.where(is_constant, new, old) for new, old in now)))
    aimed = distance.measured > 0
    mean, uncertainty = estimate(distance)
    target = np.where(is_constant, final, in_force)
    moving = (abs(np.concatenate(targets[:2]) - target) > 1e-9 * abs(target)).any(0)
    moving &= aimed & ~is_constant
    target[moving] = estimate(_where_measured(targets, gap).select(moving)).mean
    value = target + mean
    value[~aimed] = estimate(values.select(~aimed)).mean
    target = np.where(is_constant, final, target + (final - in_force))

    closest = np.nan_to_num(abs(np.concatenate([distance.blocks, [mean]])), nan=np.inf).argmin(0)
    columns = (
        value,
        target,
        np.where(in_force == final, np.nan, in_force),
        uncertainty,
        latest(
            layout.option("tolerance", np.nan)[span], _symptoms.tolerance(target, distance, block)
        ),
        has_diverged(steering)[span],
        _symptoms.silence(values, block, steering.steps),
        _symptoms.swing(gap),
        _symptoms.has_stalled(gap, weights, block, steps_at_limit, was_warned_of),
        _symptoms.futile_growth(gap, weights, steps_at_limit),
        np.concatenate([values.blocks, [value]])[closest, np.arange(len(value))],
        layout.option("min_weight", 0)[span],
    )
    return list(map(Findings, *(column.tolist() for column in columns), conditions))


def has_diverged(steering: Steering) -> Mask:
    """Whether each column was NaN or infinite throughout the last step that had it."""
    return latest(steering.in_flight.array()[FINITE], steering.last[FINITE]) == 0


def _where_measured(series: Series, gap: Series) -> Series:
    return Series(series.steps + 0 * gap.steps, series.blocks + 0 * gap.blocks, gap.measured)

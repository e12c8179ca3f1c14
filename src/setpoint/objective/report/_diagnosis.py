"""Gives each term its status, and says what to try when a goal is missed."""

import heapq
import math
from dataclasses import replace

import numpy as np

from setpoint.objective._steering import Steering
from setpoint.objective.law import Condition
from setpoint.objective.report._advice import (
    FOR_CONTROLLER,
    FOR_OBJECTIVE,
    LIMITS,
    OBSTACLES,
    Wording,
)
from setpoint.objective.report._findings import Findings, examine
from setpoint.objective.report._history import RECENT
from setpoint.objective.report._report import Report, Scale, Status, TermReport
from setpoint.objective.rules._goals import Goal
from setpoint.objective.rules._rule import Rule

STEPS_AT_LIMIT = 200  # before a goal that comes no closer counts as unreachable
STEPS_WITHOUT_GRADIENT = 1200  # from its start; a warm-up may freeze layers for 1,000 steps
RIVALS = 3  # the most that are named
COLUMNS_AT_A_LOOK = 512  # more are examined that much less often, which bounds the cost of a step
SEVERITY = {"diverged": 3, "unreachable": 2, "oscillating": 1, "approaching": 1}  # the rest are met


def diagnose(steering: Steering) -> Report:
    """A row for every term."""
    rows = {row.name: row for row, _ in _rows(steering)}
    layout = steering.layout
    return Report(layout.in_given_order(rows).values(), steering.steps, not layout.is_standalone)


def new_warnings(steering: Steering) -> list[str]:
    """Messages about goals that have turned out to be unreachable, once for each goal."""
    layout = steering.layout
    if (steering.steps - 1) % (RECENT * (1 + layout.columns // COLUMNS_AT_A_LOOK)):
        return []
    slots = layout.by_column(range(len(layout.names)))[layout.goal_columns].astype(int).tolist()
    suspects = {
        slot
        for slot, condition in zip(slots, steering.law.conditions(), strict=True)
        if _is_stuck(layout.rules[slot], condition, steering.steps) and not steering.warned[slot]
    }
    messages = []
    for slot, (row, found) in enumerate(_rows(steering) if suspects else []):
        if slot in suspects and row.status == "unreachable":
            steering.warned[slot] = True
            verdict = (
                "looks unreachable" if found.condition.limit in LIMITS else "cannot be steered to"
            )
            subject = f"{row.name!r}{list(row.worst) if row.worst else ''}"
            messages.append(f"The target {row.target:.4g} of {subject} {verdict}. {row.advice}")
    return messages


def _rows(steering: Steering) -> list[tuple[TermReport, Findings]]:
    """By slot, its row and the findings that the row rests on."""
    layout, findings = steering.layout, examine(steering)
    weights = steering.shown(steering.weights).tolist()
    sizes = np.fmax(*abs(np.array([(found.value, found.target) for found in findings]).T))
    pushes = {
        layout.names[slot]: np.nansum((abs(steering.weights) * sizes)[layout.spans[slot]])
        for slot in layout.goal_slots.tolist()
    }
    hardest = heapq.nlargest(RIVALS + 1, pushes, key=pushes.__getitem__)
    wording = FOR_CONTROLLER if layout.is_standalone else FOR_OBJECTIVE
    rows, by_gradients = [], steering.has_gradient_scale()
    for slot, (name, rule, span, shape) in enumerate(
        zip(layout.names, layout.rules, layout.spans, layout.shapes, strict=True)
    ):
        columns = range(span, span + 1) if isinstance(span, int) else range(span.start, span.stop)
        verdicts = [_judge(rule, weights[i], findings[i], steering.steps, wording) for i in columns]
        ranks = [
            _rank(rule, status, findings[i])
            for i, (status, _) in zip(columns, verdicts, strict=True)
        ]
        worst = ranks.index(max(ranks))
        (status, advice), found = verdicts[worst], findings[columns[worst]]
        weight = weights[columns[worst]]
        if status == "unreachable" and found.condition.limit in LIMITS:
            push = abs(weight * (found.value - found.target))
            rivals = [other for other in hardest if other != name and pushes[other] > push / 3]
            advice += _conflict(rivals[:RIVALS])
        if found.silence and not found.diverged:
            advice = f"It has not been measured for {found.silence:.0f} steps. {advice}".strip()
        value = math.nan if found.diverged else found.value
        target = None if rule.target is None else found.target
        advice = f"{advice} {steering.requests.remarks.get(slot, '')}".strip()
        was_read = steering.steps > rule.start + 1 and not math.isnan(found.value)
        scale = _scale(rule, bool(by_gradients[span].any()), was_read)
        kind = type(rule).__name__
        row = TermReport(name, kind, value, weight, target, status, advice, scale=scale)
        if shape:
            met = sum(status not in SEVERITY for status, _ in verdicts)
            index = tuple(map(int, np.unravel_index(worst, shape)))
            row = replace(row, elements=len(columns), met=met, worst=index)
        rows.append((row, found))
    return rows


def _scale(rule: Rule, by_gradients: bool, was_read: bool) -> Scale | None:
    is_given = np.any(getattr(rule, "initial_weight", 0))
    if isinstance(rule, Goal):
        if is_given or by_gradients:
            return "initial_weight" if is_given else "gradients"
        return "values" if was_read else None
    if by_gradients:
        return "gradients"
    return "initial_weight" if rule.needs_gradients and is_given else None


def _rank(rule: Rule, status: Status | None, found: Findings) -> tuple[int, bool, float]:
    """Higher for an element that is doing worse."""
    gap = found.value - found.target
    excess = (rule.side * gap if rule.side else abs(gap)) / max(found.tolerance, 1e-300)
    return SEVERITY.get(status or "", 0), status == "met", excess if excess == excess else -math.inf


def _is_stuck(rule: Rule, condition: Condition, steps_run: int) -> bool:
    """Whether a goal has long been at a limit, or has had no gradient since its start."""
    limit, steps = condition
    if limit == "no gradient":
        return steps >= max(STEPS_WITHOUT_GRADIENT, 0.9 * (steps_run - rule.start))
    # One element of many may lose ground to the others for a while.
    elements = math.prod(rule.shape) if isinstance(rule, Goal) else 1
    return limit in LIMITS and steps >= STEPS_AT_LIMIT * (1 + math.log(elements))


def _judge(
    rule: Rule, weight: float, found: Findings, steps: int, wording: Wording
) -> tuple[Status | None, str]:
    if found.diverged:
        return "diverged", wording.diverged
    if rule.target is None:
        return None, ""
    gap, limit = found.value - found.target, found.condition.limit
    if math.isnan(gap):
        return "approaching", wording.unmeasured if steps else ""
    if found.swing > found.tolerance:
        return "oscillating", (
            f"It oscillates about its target by {found.swing:.2g}. Try a lower learning rate or "
            "less momentum, a larger batch, or a max_weight near the weight's mean."
        )
    holds = rule.side != 0 and rule.side * gap <= 0
    if holds and abs(weight) <= found.floor:
        return "slack", ""
    if abs(gap) + min(found.uncertainty, 0.4 * found.tolerance) <= found.tolerance:
        return "met", ""
    if holds:
        return "slack", "The bound holds with room to spare, and its weight is fading."
    if steps < rule.start:
        return "approaching", f"It switches on at step {rule.start}."
    is_out_of_reach = found.stalled and abs(gap) > found.tolerance
    is_out_of_reach &= _is_stuck(rule, found.condition, steps)
    if limit in OBSTACLES:
        return "unreachable" if is_out_of_reach else "approaching", OBSTACLES[limit]
    if limit is not None and is_out_of_reach:
        reached, remedy = wording.limits[limit]
        return "unreachable", (
            f"The best value seen is {found.best_value:.4g}, and the weight has reached {reached} "
            f"({weight:.3g}). {remedy} {_no_effect(found.futile_growth, wording)}"
        ).strip()
    if not math.isnan(found.interim_target):
        return "approaching", f"On the way there, its target is now {found.interim_target:.4g}."
    if abs(gap) < 2 * found.uncertainty:
        return "approaching", f"Noise leaves its mean uncertain by {found.uncertainty:.2g}."
    return "approaching", _no_effect(found.futile_growth, wording)


def _conflict(rivals: list[str]) -> str:
    if not rivals:
        return ""
    names = ", ".join(map(repr, rivals))
    return f" It may conflict with {names}, which pushes as hard: relax one of these goals."


def _no_effect(growth: float, wording: Wording) -> str:
    if not growth:
        return ""
    factor = float(f"{growth:.2g}")
    return f"Raising the weight {factor:.0f}-fold had no effect. {wording.no_effect}"

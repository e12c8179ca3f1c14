"""Gives each term its status, and says what to try when a goal is missed."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from setpoint.objective._history import TARGET, VALUE, WEIGHT
from setpoint.objective._record import Record
from setpoint.objective._steering import Course, Steering
from setpoint.objective.report._advice import FOR_CONTROLLER, FOR_OBJECTIVE, LIMITS, OBSTACLES
from setpoint.objective.report._findings import Findings, examine, has_no_effect, swing
from setpoint.objective.report._remarks import conflicts, group_remarks
from setpoint.objective.report._report import Report, Status, TermReport

STALLED = 300  # steps at the limit with no progress, after which a goal is unreachable
# The same for a goal that has been on target before, and for one that has never had a gradient:
# a warm-up may freeze layers for 1,000 steps.
LONG_STALLED = 1200
FAR_OFF = 1000  # steps before a warning, and twice as many while the model is frozen or paused
LOOK = 50  # steps between two looks for a goal to warn of


@np.errstate(all="ignore")  # a run may diverge
def diagnose(steering: Steering) -> Report:
    """A row for every term."""
    layout, rows, causes = steering.layout, {}, steering.causes()
    for course, record in zip(steering.courses, steering.records(), strict=True):
        findings = examine(steering, course, record)
        for slot in course.slots:
            rows[layout.names[slot]] = _row(steering, slot, course, record, findings, causes)
    for name, remark in (*conflicts(rows.values()), *group_remarks(steering, rows)):
        rows[name] = replace(rows[name], advice=f"{rows[name].advice} {remark}".strip())
    return Report(layout.in_given_order(rows).values(), steering.steps, not layout.is_controller)


def new_warnings(steering: Steering) -> list[str]:
    """A message for each goal that has turned out unreachable or has long been far off, once."""
    layout, messages = steering.layout, []
    if steering.steps % LOOK:
        return []
    records = [course.record for course in steering.courses]
    missed, stalled, far_off = np.hstack([(x.missed, x.stalled, x.far_off) for x in records])
    is_blocked = np.isin(steering.causes(), list(OBSTACLES))
    is_far = far_off > FAR_OFF * (1 + is_blocked)
    is_suspect = is_far | np.where(is_blocked, missed >= LONG_STALLED, stalled >= STALLED)
    is_suspect &= ~np.repeat(steering.warned, layout.sizes)
    for row in diagnose(steering).values() if is_suspect[layout.goal_columns].any() else ():
        slot = layout.names.index(row.name)
        own = layout.spans[slot]
        if row.status == "unreachable":
            verdict = "cannot be steered to" if is_blocked[own].all() else "looks unreachable"
        elif row.status == "approaching" and is_far[own].any():
            verdict = f"has been far off for over {FAR_OFF} steps: the term is at {row.value:.4g}"
        else:
            continue
        if slot in layout.goal_slots and not steering.warned[slot]:
            steering.warned[slot], element = True, list(row.worst) if row.worst else ""
            subject = f"The target {row.target:.4g} of {row.name!r}{element}"
            messages.append(f"{subject} {verdict}. {row.advice}".strip())
    return messages


def _row(
    steering: Steering, slot: int, course: Course, record: Record, findings: Findings, causes: Any
) -> TermReport:
    """One term's row. That of a vector goal is its worst element's."""
    layout, rule, shape = steering.layout, steering.layout.rules[slot], steering.layout.shapes[slot]
    place = findings.worst() if shape else slot
    column = course.columns.start + place
    found: Any = Findings(*[x[place].item() for x in findings])  # numbers, in place of arrays
    own = Record(*[array[..., place].astype(float) for array in record])
    status, advice = _verdict(steering, slot, column, course, own, found, causes[column])
    usual_pause = (steering.steps - own.pause) / max(own.measurements.item(), 1)
    if own.measurements and own.pause > 10 * (usual_pause + 1) and not found.has_diverged:
        advice = f"It has not been measured for {own.pause:.0f} steps. {advice}"
    advice = f"{advice} {steering.requests.remarks.get(slot, '')}".strip()
    more: dict[str, Any] = {"status": status, "advice": advice, "error": found.error}
    more["scale"] = steering.scale(slot)
    if rule.target is not None:
        more |= {"target": found.target, "tolerance": found.tolerance}
        more["extreme"] = own.extreme.item()
        more["violated"] = own.missed.item() / max(own.measurements.item(), 1)
    if shape:
        more["elements"] = math.prod(shape)
        more["met"] = int(np.sum(~findings.is_missed & ~np.isnan(findings.excess)))
        more["worst"] = tuple(map(int, np.unravel_index(place, shape)))
    weight = steering.shown(steering.weights).item(column)
    return TermReport(layout.names[slot], type(rule).__name__, found.value, weight, **more)


def _verdict(
    steering: Steering,
    slot: int,
    column: int,
    course: Course,
    record: Record,
    found: Findings,
    cause: str,
) -> tuple[Status | None, str]:
    rule, age = steering.layout.rules[slot], steering.steps - steering.layout.starts[slot]
    wording = FOR_CONTROLLER if steering.layout.is_controller else FOR_OBJECTIVE
    if found.has_diverged:
        return "diverged", wording.diverged
    if rule.target is None:
        return None, ""
    if math.isnan(found.excess):
        return "approaching", wording.unmeasured if steering.steps else ""
    blocks = course.history.blocks(steering.steps - 1, course.history.columns == column)[1]
    gaps, weights = np.ravel(blocks[:, VALUE] - blocks[:, TARGET]), np.ravel(blocks[:, WEIGHT])
    wave = max(swing(np.subtract(*record.recent)), swing(gaps[len(gaps) // 4 :]))
    if wave > found.tolerance:
        return "oscillating", wording.oscillating.format(wave)
    if not found.is_missed:
        is_idle = cause == "idle" or not steering.weights[column]
        return "slack" if rule.side and found.excess <= 0 and is_idle else "met", ""
    if age < 0:
        return "approaching", f"It switches on at step {rule.start}."
    if cause in OBSTACLES:
        is_cut_off = cause == "no gradient" and not steering.has_gradients(slot)
        is_lost = is_cut_off and record.missed >= LONG_STALLED
        return "unreachable" if is_lost else "approaching", OBSTACLES[cause]
    no_effect = wording.no_effect if has_no_effect(gaps, weights) else ""
    seen = np.append(gaps, found.value - found.target)
    best = found.target + seen[np.nanargmin(abs(seen))]
    patience = LONG_STALLED if abs(best - found.target) <= found.tolerance else STALLED
    # One element of many may lose ground to the others for a while.
    if cause in LIMITS and record.stalled >= patience * (1 + math.log(steering.elements[column])):
        (reached, remedy), weight = wording.limits[cause], steering.shown(steering.weights)[column]
        return "unreachable", (
            f"The best value seen is {best:.4g}, and the weight has reached {reached} "
            f"({weight:.3g}). {remedy} {no_effect}"
        )
    if abs(steering.targets[column] - steering.final_targets[column]) > 0:
        return "approaching", f"On the way there, its target is now {steering.targets[column]:.4g}."
    return "approaching", no_effect

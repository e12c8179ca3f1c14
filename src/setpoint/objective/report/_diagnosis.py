"""Gives each goal its status, and says what to try when it is missed."""

import math

from setpoint.objective._steering import Steering
from setpoint.objective.law import Condition
from setpoint.objective.measure._meter import VALUE
from setpoint.objective.report._history import RECENT
from setpoint.objective.report._report import Report, Status, TermReport
from setpoint.objective.report._trace import TOLERANCE, Estimate, Point, Trace
from setpoint.objective.rules._goals import Goal

STEPS_AT_LIMIT = 200  # before a goal that is not closing counts as unreachable


def diagnose(steering: Steering) -> Report:
    """A row for every term."""
    values = steering.in_flight.array()[VALUE]
    newest = map(Point, values.tolist(), steering.applied.tolist(), steering.targets.tolist())
    rows = [
        _row(steering, slot, Trace(steering.history, slot, point))
        for slot, point in enumerate(newest)
    ]
    return Report(rows, steering.steps)


def new_warnings(steering: Steering) -> list[str]:
    """Messages about goals that have turned out to be unreachable, once for each goal."""
    if steering.history.steps % RECENT:
        return []
    messages = []
    for slot, rule in enumerate(steering.roster.rules):
        if steering.warned[slot] or not isinstance(rule, Goal):
            continue
        if _condition(steering, slot).steps_at_limit >= STEPS_AT_LIMIT:
            row = _row(steering, slot, Trace(steering.history, slot))
            if row.status == "unreachable":
                steering.warned[slot] = True
                messages.append(
                    f"The target {row.target:.4g} of {row.name!r} looks unreachable. {row.advice}"
                )
    return messages


def _row(steering: Steering, slot: int, trace: Trace) -> TermReport:
    name, rule = steering.roster.names[slot], steering.roster.rules[slot]
    kind, weight = type(rule).__name__, steering.weights.item(slot)
    if trace.has_gone_silent():
        advice = "It has lately been absent, NaN or infinite. If not absent, try sp.check on it."
        if isinstance(rule, Goal):
            target = steering.targets[slot]
            return TermReport(name, kind, math.nan, weight, target, "approaching", advice)
        return TermReport(name, kind, math.nan, weight, advice=advice)
    if not isinstance(rule, Goal):
        return TermReport(name, kind, trace.mean_value(), weight)
    value = trace.mean_value()
    trace.keep_targeted()
    if not trace.recent and not trace.blocks:
        advice = "It, or its target's reference, has had no finite value yet." * bool(trace.steps)
        return TermReport(name, kind, value, weight, steering.targets[slot], "approaching", advice)
    now = trace.estimate()
    status, advice = _judge(steering, slot, rule, trace, now)
    return TermReport(name, kind, now.value, weight, now.target, status, advice)


def _judge(
    steering: Steering, slot: int, goal: Goal, trace: Trace, now: Estimate
) -> tuple[Status, str]:
    weight, scale = steering.weights[slot], trace.scale()
    if _is_out_of_reach(weight, _condition(steering, slot).steps_at_limit, trace, now):
        return "unreachable", _unreachable_advice(steering, slot, goal, trace)
    if (swing := trace.swing()) > TOLERANCE * scale:
        return "oscillating", (
            f"It oscillates about its target by {swing:.2g}. Try a lower learning rate or less "
            "momentum, a larger batch, or a max_weight near the weight's mean."
        )
    holds = goal.side != 0 and goal.side * now.gap <= 0
    if holds and weight == 0:
        return "slack", ""
    if abs(now.gap) + min(now.uncertainty, 0.02 * scale) <= TOLERANCE * scale:
        return "met", ""
    if holds:
        return "slack", "The bound holds with room to spare, and its weight is fading."
    if not steering.switched_on[slot]:
        return "approaching", f"It switches on at step {goal.start}."
    return "approaching", _no_effect_advice(trace)


def _unreachable_advice(steering: Steering, slot: int, goal: Goal, trace: Trace) -> str:
    weight = steering.weights[slot]
    limit, remedy = "its limit", ""
    if abs(weight) > 0.7 * goal.max_weight:
        limit, remedy = "max_weight", " or raise max_weight"
    elif _condition(steering, slot).limit == "stability":
        limit, remedy = "the most that keeps training stable", " or lower the learning rate"
    sentences = [
        f"The best value seen is {trace.best_value():.4g}, and the weight has reached {limit} "
        f"({weight:.3g}). Relax the target{remedy}."
    ]
    if rivals := [steering.roster.names[other] for other in _rivals(steering, slot)]:
        sentences.append(
            f"It may conflict with {', '.join(map(repr, rivals))}, which pushes as hard: "
            "relax one of these goals."
        )
    return " ".join([*sentences, _no_effect_advice(trace)]).strip()


def _condition(steering: Steering, slot: int) -> Condition:
    return steering.law.conditions()[steering.roster.goal_slots.tolist().index(slot)]


def _is_out_of_reach(weight: float, at_limit: float, trace: Trace, now: Estimate) -> bool:
    pushing = weight * now.gap > 0 and abs(now.gap) > 2 * now.uncertainty
    return pushing and at_limit >= STEPS_AT_LIMIT and not trace.is_closing(at_limit / 2)


def _rivals(steering: Steering, slot: int) -> list[int]:
    """The other goals whose weighted terms are comparable with this one's weighted gap."""
    push = abs(steering.weights[slot] * (steering.values[slot] - steering.targets[slot]))
    rivals = []
    for other, rule in enumerate(steering.roster.rules):
        if other != slot and isinstance(rule, Goal):
            size = max(abs(steering.values[other]), abs(steering.targets[other]))
            if abs(steering.weights[other]) * size > push / 3:
                rivals.append(other)
    return rivals


def _no_effect_advice(trace: Trace) -> str:
    if not (growth := trace.futile_growth()):
        return ""
    return (
        f"Raising the weight {float(f'{growth:.2g}'):.0f}-fold had no effect. Check that the term "
        "has a gradient that reaches the optimizer's parameters. If no other term reaches them, "
        "Adam cancels the weight: change their learning rate instead."
    )

"""Gives each term its status, and says what to try when a goal is missed."""

import heapq
import math

from setpoint.objective._steering import Steering
from setpoint.objective.law import Condition
from setpoint.objective.report._findings import Findings, examine, slot_conditions
from setpoint.objective.report._history import RECENT
from setpoint.objective.report._report import Report, Status, TermReport
from setpoint.objective.rules._rule import Rule

STEPS_AT_LIMIT = 200  # before a goal that comes no closer counts as unreachable
STEPS_WITHOUT_GRADIENT = 1200  # from its start; a warm-up may freeze layers for 1,000 steps
RIVALS = 3  # the most that are named

LIMITS = {  # what the weight has reached, and the remedy
    "max_weight": ("max_weight", "Relax the target or raise max_weight."),
    "gradient": ("the most that leaves the main loss a say", "Relax the target."),
    "stability": (
        "the most that keeps training stable",
        "Relax the target or lower the learning rate.",
    ),
}
OBSTACLES = {  # what no weight can overcome
    "no gradient": "It has no gradient, so its weight has no effect. Unless its parameters are "
    "frozen on purpose, look for a detach(), or try sp.check on it.",
    "standstill": "The parameters are not moving, so its weight has no effect. Check the learning "
    "rate, and that the optimizer holds them.",
}


def diagnose(steering: Steering) -> Report:
    """A row for every term."""
    roster, weights, findings = steering.roster, steering.weights.tolist(), examine(steering)
    pushes = {
        roster.names[slot]: abs(weights[slot]) * size
        for slot in roster.goal_slots.tolist()
        if (size := max(abs(findings[slot].value), abs(findings[slot].target))) > 0
    }
    hardest = heapq.nlargest(RIVALS + 1, pushes, key=pushes.__getitem__)
    rows = []
    for name, rule, weight, found in zip(
        roster.names, roster.rules, weights, findings, strict=True
    ):
        status, advice = _judge(rule, weight, found, steering.steps)
        if status == "unreachable" and found.condition.limit in LIMITS:
            push = abs(weight * (found.value - found.target))
            rivals = [other for other in hardest if other != name and pushes[other] > push / 3]
            advice += _conflict(rivals[:RIVALS])
        if found.silence and not found.diverged:
            advice = f"It has not been measured for {found.silence:.0f} steps. {advice}".strip()
        value = math.nan if found.diverged else found.value
        target = None if rule.target is None else found.target
        rows.append(TermReport(name, type(rule).__name__, value, weight, target, status, advice))
    return Report(rows, steering.steps)


def new_warnings(steering: Steering) -> list[str]:
    """Messages about goals that have turned out to be unreachable, once for each goal."""
    if steering.history.steps % RECENT:
        return []
    roster = steering.roster
    suspects = {
        slot: condition.limit
        for slot, condition in enumerate(slot_conditions(steering))
        if _is_stuck(condition, steering.steps - roster.starts[slot]) and not steering.warned[slot]
    }
    if not suspects:
        return []
    report, messages = diagnose(steering), []
    for slot, limit in suspects.items():
        if (row := report[roster.names[slot]]).status == "unreachable":
            steering.warned[slot] = True
            verdict = "looks unreachable" if limit in LIMITS else "cannot be steered to"
            messages.append(f"The target {row.target:.4g} of {row.name!r} {verdict}. {row.advice}")
    return messages


def _is_stuck(condition: Condition, age: float) -> bool:
    """Whether a goal has long been at a limit, or has had no gradient in its `age` steps."""
    limit, steps = condition
    if limit == "no gradient":
        return steps >= max(STEPS_WITHOUT_GRADIENT, 0.9 * age)
    return limit in LIMITS and steps >= STEPS_AT_LIMIT


def _judge(rule: Rule, weight: float, found: Findings, steps: int) -> tuple[Status | None, str]:
    if found.diverged:
        return "diverged", "It is NaN or infinite. Try sp.check on it, or a lower learning rate."
    if rule.target is None:
        return None, ""
    gap, limit = found.value - found.target, found.condition.limit
    if math.isnan(gap):
        return "approaching", "It, or its target's reference, has had no finite value yet." * (
            steps > 0
        )
    if found.swing > found.tolerance:
        return "oscillating", (
            f"It oscillates about its target by {found.swing:.2g}. Try a lower learning rate or "
            "less momentum, a larger batch, or a max_weight near the weight's mean."
        )
    holds = rule.side != 0 and rule.side * gap <= 0
    if holds and weight == 0:
        return "slack", ""
    if abs(gap) + min(found.uncertainty, 0.4 * found.tolerance) <= found.tolerance:
        return "met", ""
    if holds:
        return "slack", "The bound holds with room to spare, and its weight is fading."
    if steps < rule.start:
        return "approaching", f"It switches on at step {rule.start}."
    is_out_of_reach = found.stalled and abs(gap) > found.tolerance
    is_out_of_reach &= _is_stuck(found.condition, steps - rule.start)
    if limit in OBSTACLES:
        return "unreachable" if is_out_of_reach else "approaching", OBSTACLES[limit]
    if limit is not None and is_out_of_reach:
        reached, remedy = LIMITS[limit]
        return "unreachable", (
            f"The best value seen is {found.best_value:.4g}, and the weight has reached {reached} "
            f"({weight:.3g}). {remedy} {_no_effect(found.futile_growth)}"
        ).strip()
    if abs(gap) < 2 * found.uncertainty:
        return "approaching", f"Noise leaves its mean uncertain by {found.uncertainty:.2g}."
    return "approaching", _no_effect(found.futile_growth)


def _conflict(rivals: list[str]) -> str:
    if not rivals:
        return ""
    names = ", ".join(map(repr, rivals))
    return f" It may conflict with {names}, which pushes as hard: relax one of these goals."


def _no_effect(growth: float) -> str:
    if not growth:
        return ""
    return (
        f"Raising the weight {float(f'{growth:.2g}'):.0f}-fold had no effect. Check that the term "
        "has a gradient that reaches the optimizer's parameters. If no other term reaches them, "
        "Adam cancels the weight: change their learning rate instead."
    )

"""Judges each goal from its history."""

from setpoint.objective._goals import Goal
from setpoint.objective._history import TARGET, VALUE
from setpoint.objective._report import Report, TermReport
from setpoint.objective._steering import Steering


def diagnose(steering: Steering) -> Report:
    means = steering.history.recent().nanmean(0)
    rows = []
    for slot, name in enumerate(steering.roster.names):
        rule, weight = steering.roster.rules[slot], steering.weights[slot]
        value, target = float(means[VALUE, slot]), float(means[TARGET, slot])
        kind = type(rule).__name__
        if not isinstance(rule, Goal):
            rows.append(TermReport(name, kind, value, weight))
        elif abs(value - target) <= 0.05 * abs(target):
            rows.append(TermReport(name, kind, value, weight, target, "met"))
        elif rule.side * (value - target) < 0 and weight == 0:
            rows.append(TermReport(name, kind, value, weight, target, "slack"))
        else:
            rows.append(TermReport(name, kind, value, weight, target, "approaching"))
    return Report(rows, steering.steps)


def new_warnings(steering: Steering) -> list[str]:
    """Messages about goals that have just turned out to be unreachable."""
    return []

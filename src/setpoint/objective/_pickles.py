"""Lets whole pickles from earlier releases find their classes and their rules."""

import importlib
import sys

from setpoint.objective._layout import Rules
from setpoint.objective.rules._rule import Rule
from setpoint.objective.rules._weight import Fixed, Weight

# The modules of this package that a pickle names, and where their classes are now.
PACKAGE = "setpoint.objective"
MOVED = {
    "_balancing": "rules",
    **{f"_{name}": f"rules._{name}" for name in ("goals", "rule", "share", "weight")},
    **{
        f"_balancing._{name}": f"rules._{name}"
        for name in ("dwa", "famo", "gradnorm", "relobralo", "softadapt", "uncertainty")
    },
    "_report": "report._report",
    "_roster": "_pickles",
    "_targets": "targets._target",
    "_usage": "_usage_warnings",
}
for old, new in MOVED.items():
    sys.modules[f"{PACKAGE}.{old}"] = importlib.import_module(f"{PACKAGE}.{new}")


class Roster:
    """What version 0.1 pickled in place of the rules."""

    names: tuple[str, ...]
    entries: list[tuple[Rule, range]]


def pickled_rules(pickled: Rules | Roster) -> Rules:
    """The rules in a pickle."""
    if not isinstance(pickled, Roster):
        return pickled
    rules = {}
    for rule, slots in pickled.entries:
        if isinstance(rule, Fixed):
            rule = Fixed(rule.weight)
        elif isinstance(rule, Weight) and "target" in vars(rule):
            rule.schedule = vars(rule).pop("target")
        names = tuple(pickled.names[slot] for slot in slots)
        rules[names if len(names) > 1 else names[0]] = rule
    return rules

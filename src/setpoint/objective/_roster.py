"""The user's rules, checked and laid out with one slot for each term."""

import math
from collections.abc import Mapping
from typing import Any

from setpoint.objective._targets import ConstantTarget, RelativeTarget, Target, as_finite
from setpoint.objective.rules._rule import GradientRule, Rule
from setpoint.objective.rules._weight import Fixed

# Keys are names or tuples of names; `Mapping` is invariant in its key type, hence `Any`.
Rules = Mapping[Any, float | Rule]


class Roster:
    """Which rule governs which slots. Nothing here changes during a run."""

    def __init__(self, rules: Rules) -> None:
        if not isinstance(rules, Mapping) or not rules:
            raise (ValueError if isinstance(rules, Mapping) else TypeError)(
                f"rules must be a dict with at least one term, got {rules!r}. "
                "Pass, for example, {'recon': 1.0, 'kl': Hold(5.0)}."
            )
        self.names: tuple[str, ...] = ()
        self.rules: list[Rule] = []  # by slot
        self.entries: list[tuple[Rule, tuple[int, ...]]] = []
        for key, given in rules.items():
            rule = _as_rule(key, given)
            names = _as_names(key, rule)
            first = len(self.names)
            self.names += names
            self.rules += [rule] * len(names)
            self.entries.append((rule, tuple(range(first, len(self.names)))))
        repeated = sorted({name for name in self.names if self.names.count(name) > 1})
        if repeated:
            raise ValueError(f"rules names {repeated} more than once. Give each term one rule.")
        self.main_slots = [slot for slot, rule in enumerate(self.rules) if rule.is_main]
        self.starts = [_start(rule) for rule in self.rules]
        self.gradient_entries = [
            (rule, slots) for rule, slots in self.entries if isinstance(rule, GradientRule)
        ]
        self.measures_gradients = bool(self.gradient_entries)
        self._check_shares()
        self.references = [self._reference(slot) for slot in range(len(self.names))]
        self._constants = [
            rule.target if type(rule.target) is ConstantTarget else None for rule in self.rules
        ]
        # A target that several terms share is still asked only once a step.
        shared: dict[tuple[int, int], tuple[Target, int, list[int]]] = {}
        for slot, rule in enumerate(self.rules):
            if rule.target is not None and type(rule.target) is not ConstantTarget:
                question = (rule.target, rule.lookahead, list[int]())
                shared.setdefault((id(rule.target), rule.lookahead), question)[2].append(slot)
        self.questions = list(shared.values())

    def _check_shares(self) -> None:
        if any(self.starts[slot] < math.inf for slot in self.main_slots):
            return
        for rule, slots in self.gradient_entries:
            if rule.needs_reference:
                raise ValueError(
                    f"rules[{self.names[slots[0]]!r}] is {rule!r}, a fraction of the fixed terms' "
                    "gradient, but there is no fixed term. Give the main loss a weight such as 1.0."
                )

    def constant_targets(self) -> list[float]:
        """The targets that need no asking, and NaN in the other slots."""
        return [math.nan if constant is None else constant.target for constant in self._constants]

    def _reference(self, slot: int) -> int | None:
        """The slot that this slot's `RelativeTarget` refers to."""
        target, name = self.rules[slot].target, self.names[slot]
        if not isinstance(target, RelativeTarget):
            return None
        others = [other for other in self.names if other != name]
        if target.of not in others:
            raise ValueError(
                f"rules[{name!r}] has a RelativeTarget whose `of` must name another term, got "
                f"{target.of!r}. Pass of= one of {others}."
            )
        return self.names.index(target.of)


def _start(rule: Rule) -> float:
    return math.inf if isinstance(rule, Fixed) and rule.weight == 0 else rule.start


def _as_rule(key: object, given: object) -> Rule:
    if isinstance(given, Rule):
        return given
    if isinstance(given, Target):
        raise TypeError(
            f"rules[{key!r}] must be a number or a rule, got the bare target {given!r}. Use "
            "Hold(target) to steer the term to it, or Weight(target) to use it as the weight."
        )
    if isinstance(given, type) and issubclass(given, Rule) and given.takes_group:
        raise TypeError(
            f"rules[{key!r}] must be a rule, got the class {given.__name__}. "
            f"Write {given.__name__}()."
        )
    if isinstance(given, type) or not hasattr(given, "__float__"):
        raise TypeError(
            f"rules[{key!r}] must be a number or a rule, got {given!r}. "
            "Pass a fixed weight such as 1.0, or a rule such as AtMost(0.05)."
        )
    return Fixed(as_finite(given, f"rules[{key!r}]"))


def _as_names(key: object, rule: Rule) -> tuple[str, ...]:
    if not rule.takes_group:
        if isinstance(key, str) and key:
            return (key,)
        raise TypeError(
            f"rules must give {rule!r} to one term, named by a non-empty string, got {key!r}. "
            "Give each term an entry of its own."
        )
    if isinstance(key, tuple) and len(key) > 1 and all(isinstance(n, str) and n for n in key):
        return key
    raise TypeError(
        f"rules must give {rule!r} to a tuple of two or more names, got {key!r}. "
        f"Write {{('first', 'second'): {rule!r}}}."
    )

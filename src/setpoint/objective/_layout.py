"""The user's rules, checked and laid out with a slot for each term and a column for each weight."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from setpoint._validate import as_finite, whole_number
from setpoint.objective._per_element import Shape
from setpoint.objective.rules._goals import Goal
from setpoint.objective.rules._rule import Array, Rule
from setpoint.objective.rules._weight import Fixed, Weight
from setpoint.objective.targets._target import Target, as_followed

# Keys are names or tuples of names; `Mapping` is invariant in its key type, hence `Any`.
Rules = Mapping[Any, float | Rule]
Span = int | slice
T = TypeVar("T")


class Layout:
    """Which rule governs which slots. Nothing here changes during a run.

    Scalar terms come first, so that the slot of each is also its column. The vector goals follow.

    Attributes:
        scalars: How many terms are scalars.
        spans: By slot, its column or its slice of columns.
        entries: Each rule with its slots. `stateful` are those that update a state of their own,
            and `gradient_entries` those that need gradients.
        goal_slots: The slots of `goals`, which the law steers in the order of `goal_columns`.
        set_slots: Those whose weight is a number or a schedule.
        followed: By slot, the rule's target or schedule.
        is_controller: Whether this is a `Controller`'s goal, with no loss to be part of.
    """

    def __init__(self, rules: Rules, is_controller: bool = False) -> None:
        if not isinstance(rules, Mapping) or not rules:
            raise (ValueError if isinstance(rules, Mapping) else TypeError)(
                f"rules must be a dict with at least one term, got {rules!r}. "
                "Pass, for example, {'recon': 1.0, 'kl': Hold(5.0)}."
            )
        self.given, self.is_controller = dict(rules), is_controller
        self.names: tuple[str, ...] = ()
        self.rules: list[Rule] = []  # by slot
        self.entries: list[tuple[Rule, range]] = []
        checked = {key: _as_rule(key, given) for key, given in rules.items()}
        named = [(_as_names(key, rule), rule) for key, rule in checked.items()]
        self._given_order = [name for names, _ in named for name in names]
        for names, rule in sorted(named, key=lambda entry: bool(_shape(entry[1]))):
            first = len(self.names)
            self.names += names
            self.rules += [rule] * len(names)
            self.entries.append((rule, range(first, len(self.names))))
        repeated = sorted(name for name, count in Counter(self.names).items() if count > 1)
        if repeated:
            raise ValueError(f"rules names {repeated} more than once. Give each term one rule.")
        self.shapes = list(map(_shape, self.rules))
        self.sizes = list(map(math.prod, self.shapes))
        self.scalars = self.columns = self.shapes.count(())
        self.vector_slots = range(self.scalars, len(self.names))
        self.spans: list[Span] = list(range(self.scalars))
        for size in self.sizes[self.scalars :]:
            self.spans.append(slice(self.columns, self.columns + size))
            self.columns += size
        self.main_slots = [slot for slot, rule in enumerate(self.rules) if rule.is_main]
        self.set_slots = [slot for slot, rule in enumerate(self.rules) if isinstance(rule, Weight)]
        self.goal_slots = np.flatnonzero([isinstance(rule, Goal) for rule in self.rules])
        self.goals = [rule for rule in self.rules if isinstance(rule, Goal)]
        self.goal_columns = np.flatnonzero(self.by_column(isinstance(x, Goal) for x in self.rules))
        self.stateful = [entry for entry in self.entries if not isinstance(entry[0], Goal | Weight)]
        self.gradient_entries = [entry for entry in self.stateful if entry[0].needs_gradients]
        self.validated_slots = [slot for slot, x in enumerate(self.rules) if x.needs_validation]
        self.starts = list(map(_start, self.names, self.rules))
        self.followed = list(map(_followed, self.names, self.rules))
        has_main = any(self.starts[slot] < math.inf for slot in self.main_slots)
        for rule, slots in self.gradient_entries:
            if rule.needs_reference and not has_main:
                raise ValueError(
                    f"rules[{self.names[slots[0]]!r}] is {rule!r}, which weighs against the fixed "
                    "terms, but there is no fixed term. Give the main loss a weight such as 1.0."
                )

    def names_of(self, slots: range) -> tuple[str, ...]:
        return self.names[slots.start : slots.stop]

    def columns_of(self, slot: int) -> slice:
        span = self.spans[slot]
        return span if isinstance(span, slice) else slice(span, span + 1)

    def in_given_order(self, by_name: Mapping[str, T]) -> dict[str, T]:
        return {name: by_name[name] for name in self._given_order if name in by_name}

    def by_column(self, by_slot: Iterable[Any]) -> Array:
        """An array of columns from a number for each slot, or an array of its shape."""
        array = np.empty(self.columns)
        for span, value in zip(self.spans, by_slot, strict=True):
            array[span] = value.ravel() if isinstance(value, np.ndarray) else value
        return array

    def option(self, name: str, default: float) -> Array:
        """By column, an option of the goals, and `default` under other rules."""
        return self.by_column(
            getattr(x, name) if isinstance(x, Goal) else default for x in self.rules
        )


def _shape(rule: Rule) -> Shape:
    return rule.shape if isinstance(rule, Goal) else ()


def _start(name: str, rule: Rule) -> float:
    if isinstance(rule, Fixed) and rule.weight == 0:
        return math.inf
    return whole_number(rule.start, f"rules[{name!r}].start", least=0)


def _followed(name: str, rule: Rule) -> Target | None:
    if isinstance(rule, Weight):
        return rule.schedule
    return None if rule.target is None else as_followed(rule.target, f"rules[{name!r}].target")


def _as_rule(key: object, given: object) -> Rule:
    if isinstance(given, Rule):
        if not isinstance(given, Goal | Weight) and type(given).update is Rule.update:
            raise TypeError(
                f"rules[{key!r}] must have an update method, and {type(given).__name__} has none. "
                "Write `def update(self, state, reading)`, which returns the fields that change."
            )
        return given
    if isinstance(given, Target) or (callable(given) and not isinstance(given, type)):
        raise TypeError(
            f"rules[{key!r}] must be a number or a rule, got the bare target {given!r}. Use "
            "Hold(target) to steer the term to it, or Weight(target) to use it as the weight."
        )
    if isinstance(given, type) or not hasattr(given, "__float__"):
        remedy = "Pass a fixed weight such as 1.0, or a rule such as AtMost(0.05)."
        if isinstance(given, type) and issubclass(given, Rule) and not issubclass(given, Goal):
            remedy = f"Write {given.__name__}()."
        raise TypeError(f"rules[{key!r}] must be a number or a rule, got {given!r}. {remedy}")
    return Fixed(as_finite(given, f"rules[{key!r}]"))


def _as_names(key: object, rule: Rule) -> tuple[str, ...]:
    if rule.takes_one and isinstance(key, str) and key:
        return (key,)
    names = key if rule.takes_group and isinstance(key, tuple) else ()
    if len(names) > 1 and all(isinstance(name, str) and name for name in names):
        return names
    if rule.takes_one and not names:
        raise TypeError(
            f"rules must give {rule!r} to one term, named by a non-empty string, got {key!r}. "
            "Give each term an entry of its own."
        )
    raise TypeError(
        f"rules must give {rule!r} to a tuple of two or more names, got {key!r}. "
        f"Write {{('first', 'second'): {rule!r}}}."
    )

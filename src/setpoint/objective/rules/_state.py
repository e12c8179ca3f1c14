"""Calls a rule's methods, which may be a user's, and checks the state that they return."""

import math
import reprlib
from collections.abc import Mapping, Sequence

import numpy as np

from setpoint.objective.rules._rule import Array, Reading, Rule, State


def first_state(rule: Rule, names: Sequence[str]) -> State:
    """The initial state of `rule`, which governs the terms `names`."""
    method = Method(rule, "initial_state", names)
    fields = method.call(len(names))
    if "weight" not in fields or not all(isinstance(f, str) and f.isidentifier() for f in fields):
        raise ValueError(
            f"{method} must return 'weight' and other fields named like Python variables, got "
            f"{list(fields)}. Return, for example, {{'weight': 1.0, 'mean_loss': 0.0}}."
        )
    state = {field: method.as_array(field, value, None) for field, value in fields.items()}
    return method.with_sound_weight(state)


def restored_state(rule: Rule, names: Sequence[str], state: State) -> State:
    """A checkpoint's `state`, as far as the rule's options allow it."""
    return Method(rule, "restore", names).change(state)


def extra_metrics(rule: Rule, names: Sequence[str], state: State, reading: Reading) -> State:
    """What `rule` adds to the metrics, with one number for each term."""
    method = Method(rule, "metrics", names)
    entries = method.call({field: array.copy() for field, array in state.items()}, reading)
    return {key: method.as_array(key, value, (len(names),)) for key, value in entries.items()}


class Method:
    """One method of one rule. It prints as the subject of an error message."""

    def __init__(self, rule: Rule, name: str, terms: Sequence[str]) -> None:
        self.rule, self.name, self.terms = rule, name, terms

    def __str__(self) -> str:
        terms = ", ".join(map(repr, self.terms))
        return f"{type(self.rule).__name__}.{self.name}, in the rule for {terms},"

    def call(self, *arguments: object) -> dict:
        try:
            with np.errstate(all="ignore"):  # NaN is the usual way to say "not measured"
                fields = getattr(self.rule, self.name)(*arguments)
        except Exception as error:
            raise RuntimeError(f"{self} raised {error!r}. The objective is unchanged.") from error
        if not isinstance(fields, Mapping):
            raise TypeError(
                f"{self} must return a dict from name to numbers, got {reprlib.repr(fields)}. "
                "Return {} if there are none."
            )
        return dict(fields)

    def change(self, state: State, *arguments: object) -> State:
        """A new state with the fields that the method returns. `state` itself is out of reach."""
        changed = {field: array.copy() for field, array in state.items()}
        for field, value in self.call(changed.copy(), *arguments).items():
            if field not in state:
                raise ValueError(
                    f"{self} must return only the fields {list(state)}, got {field!r}. "
                    "Correct the name, or add it to initial_state."
                )
            changed[field] = self.as_array(field, value, state[field].shape)
        return self.with_sound_weight(changed)

    def as_array(self, field: str, value: object, shape: tuple[int, ...] | None) -> Array:
        """`value` as a new array of `shape`, or else of any shape with a row for each term."""
        try:
            given = np.asarray(value)
            array = np.empty(shape or (len(self.terms), *given.shape[1:]))
            np.copyto(array, given)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                f"{self} must give {field!r} as a number or an array of shape "
                f"{shape or (len(self.terms),)}, got {reprlib.repr(value)}. "
                "Give one row for each term."
            ) from None
        return array

    def with_sound_weight(self, state: State) -> State:
        weight = state["weight"]
        if weight.ndim != 1 or not all(map(math.isfinite, weight.tolist())):
            raise ValueError(
                f"{self} must give one finite weight for each term, got {weight.tolist()}. A term "
                "that was not measured reads as NaN: keep its old weight, as with numpy.where."
            )
        return state

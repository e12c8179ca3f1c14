"""Builds a new `Steering` from a checkpoint, so that a state that is refused changes nothing."""

from collections.abc import Iterable

import numpy as np

from setpoint.objective._means import Means, cell_count, channels_in, sketches_in
from setpoint.objective._record import Record
from setpoint.objective._requests import ASKED
from setpoint.objective._steering import Steering, sums_and_counts
from setpoint.objective.checkpoint._migration import upgraded
from setpoint.objective.checkpoint._packing import Arrays, unarchive, unsealed
from setpoint.objective.checkpoint._save import ByTerm, by_term
from setpoint.objective.law import VERSION
from setpoint.objective.rules._rule import Array
from setpoint.objective.rules._state import restored_state
from setpoint.objective.targets import _saving

COURSE = ("last_loss", "last_value", "last_finite", "history", "recent", "measurements", "pause")


def require_same_terms(present: Steering, saved: Arrays) -> None:
    """Raise unless `load` would use all of `saved`, and start no term afresh."""
    _, own, found = _compared(present, saved)
    if found.keys() != own.keys():
        raise ValueError(
            f"state_dict is for the terms {sorted(found)}, but this objective has {sorted(own)}. "
            "Build it with the checkpoint's terms, or pass strict=False to keep those that match."
        )
    for name in own:
        if mismatch := _mismatch(name, found[name], own[name]):
            raise ValueError(mismatch)


def load(present: Steering, saved: Arrays) -> tuple[Steering, Array, list[str], list[str]]:
    """What takes the place of `present`, with the terms that match, and its tally.

    Then, as `<term>/<kind>`, the terms that start afresh, and the saved ones that were not used.
    """
    steering, own, found = _compared(present, saved)
    afresh = [name for name in own if _mismatch(name, found.get(name, {}), own[name])]
    terms = [_afresh(own[x], found.get(x, {})) if x in afresh else found[x] for x in own]
    states = [unarchive(term["target"].tobytes()) if "target" in term else {} for term in terms]
    steering.evaluator, owners = _saving.resumed(present.evaluator, not present.steps, terms)
    tally = _restore(steering, int(saved["steps"]), terms)
    _saving.load_states([(x, own) for x, own in zip(owners, states, strict=True) if x and own])
    unused = [f"{x}/{_kind(found[x])}" for x in found if x in afresh or x not in own]
    return steering, tally, [f"{x}/{_kind(own[x])}" for x in afresh], unused


def _compared(present: Steering, saved: Arrays) -> tuple[Steering, ByTerm, ByTerm]:
    """A `Steering` that has seen nothing, its parts, and those of `saved` in today's format."""
    version, arrays = unsealed(saved)
    fresh = Steering(present.layout, {})
    own = by_term(fresh, np.zeros((2, cell_count(fresh.layout))))
    found: ByTerm = {}
    for key, array in arrays.items():
        name, _, part = key.rpartition("/")
        if name:
            found.setdefault(name, {})[part] = array
    for name, rule in zip(fresh.layout.names, fresh.layout.rules, strict=True):
        if name in found:
            found[name] = upgraded(version, found[name], own[name], rule)
            if "law" in own[name] and found[name].get("law_version") != VERSION:
                found[name] |= {"law": own[name]["law"], "gradient_request": np.array(ASKED, float)}
    return fresh, own, found


def _restore(steering: Steering, steps: int, terms: list[Arrays]) -> Array:
    """The inverse of `by_term`. Returns the tally."""
    layout, everyone = steering.layout, range(len(terms))

    def joined(slots: Iterable[int], part: str) -> Array:
        own = ((terms[x][part.format(kind=layout.rules[x].kind)], layout.shapes[x]) for x in slots)
        return np.concatenate([x.reshape(*x.shape[: x.ndim - len(s)], -1) for x, s in own], -1)

    for rule, slots in layout.stateful:
        fields = steering.states[slots]
        state = {field: np.moveaxis(joined(slots, f"{{kind}}.{field}"), -1, 0) for field in fields}
        steering.states[slots] = restored_state(rule, layout.names_of(slots), state)
    if layout.goals:
        is_exact = layout.by_column(term.get("law_version") == VERSION for term in terms) > 0
        parts = (joined(layout.goal_slots, x) for x in ("{kind}.weight", "{kind}.span", "law"))
        steering.law.load(steps, is_exact[layout.goal_columns], *parts)
    for course in steering.courses:
        course.record = Record(*(joined(course.slots, field) for field in Record._fields))
        histories = [terms[slot]["history"] for slot in course.slots]
        course.history.tally = np.stack(histories, -1).reshape(course.history.tally.shape)
    cells, tally = steering.newest.cells(), np.zeros((2, cell_count(layout)))
    for part, into in ("in_flight", cells), ("tally", tally):
        channels_in(into, layout.columns)[...] = joined(everyone, part)
        for _, slots in layout.gradient_entries:
            sketches_in(into, layout.columns)[..., slots] = joined(slots, f"sketch_{part}")
    steering.newest = Means(cells, layout.columns)
    steering.unlogged = -sums_and_counts(steering.newest)  # a log's next mean starts after these
    steering.warned = np.array([term["warned"] > 0 for term in terms])
    requests = enumerate(int(term["gradient_request"]) for term in terms)
    steering.requests.standing = {slot: request for slot, request in requests if request}
    scheduled = steering.scheduled.copy()
    scheduled[layout.set_slots] = [joined([x], "{kind}.weight").item() for x in layout.set_slots]
    steering.load(steps, {part: joined(everyone, part) for part in steering.state()}, scheduled)
    return tally


def _afresh(fresh: Arrays, found: Arrays) -> Arrays:
    """The state of a term that does not match. One that was only watched keeps its course."""
    parts = {part: array for part, array in fresh.items() if part != "target"}
    was_watched = "Weight.weight" in found and not found["Weight.weight"]
    if was_watched and all(_describe(found.get(part)) == _describe(fresh[part]) for part in COURSE):
        parts |= {part: found[part] for part in COURSE}
    return parts


def _mismatch(name: str, found: Arrays, own: Arrays) -> str | None:
    """Why the state that was `found` for a term cannot stand for its `own`, if it cannot."""
    if _kind(found) != _kind(own):
        return (
            f"state_dict was saved with another kind of rule for {name!r}: {_kind(found)}, where "
            f"this objective has {_kind(own)}. Build it with the kinds of rule that it was saved "
            "with, or pass strict=False to start this term afresh."
        )
    # A target may be replaced, and its own state may change size.
    for part in sorted((found.keys() | own.keys()) - {"target", "law_version"}):
        if (got := _describe(found.get(part))) != (needed := _describe(own.get(part))):
            return (
                f"state_dict['{name}/{part}'] must be {needed}, got {got}. Either the rule's shape "
                "or fields have changed, or the state has been averaged, cast or truncated. Load "
                "it as it was saved, or pass strict=False to start this term afresh."
            )
    return None


def _kind(parts: Arrays) -> str | None:
    return next((part.rpartition(".")[0] for part in parts if "." in part), None)


def _describe(array: np.ndarray | None) -> str:
    return "absent" if array is None else f"{array.dtype} of shape {array.shape}"

"""Takes an objective's state apart term by term, and puts it together again."""

import math
import warnings
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from setpoint._messages import SetpointWarning
from setpoint.objective._steering import Steering
from setpoint.objective.checkpoint import _changed_targets
from setpoint.objective.checkpoint._packing import archive, unarchive
from setpoint.objective.measure._accumulator import (
    FINITE,
    LOSS,
    VALUE,
    Accumulator,
    Transfer,
    channels_in,
    sketches_in,
)
from setpoint.objective.rules._rule import Array, State
from setpoint.objective.rules._state import restored_state
from setpoint.objective.targets._evaluator import SET_WEIGHT, TARGET, Evaluator, keeps_state
from setpoint.objective.targets._target import Target

Arrays = dict[str, np.ndarray]
ByTerm = dict[str, Arrays]  # each term's parts and fields
LAST = {"last_loss": LOSS, "last_value": VALUE, "last_finite": FINITE}


def gather(steering: Steering, accumulator: Accumulator) -> ByTerm:
    """The state by term. Its arrays may be views, and must not be written into."""
    layout, tally = steering.layout, accumulator.tally.cpu().double().numpy()
    terms: ByTerm = {name: {} for name in layout.names}

    def share_out(part: str, array: Array, first: int = 0) -> None:
        """Give each term its columns of `array`, which begins at the column `first`."""
        for name, span, shape in zip(layout.names, layout.spans, layout.shapes, strict=True):
            start = (span.start if isinstance(span, slice) else span) - first
            if 0 <= start < array.shape[-1]:
                own = array[..., start : start + math.prod(shape)]
                terms[name][part] = own.reshape(array.shape[:-1] + shape)

    by_column = {part: steering.last[channel] for part, channel in LAST.items()} | {
        "last_target": steering.final_targets,
        "changed_target": _changed_targets.to_array(steering),
        "ramp": steering.ramp.state,
        "applied_weight": steering.applied,
        "in_flight": steering.in_flight.array(),
        "tally": channels_in(tally, layout.columns),
    }
    for part, array in by_column.items():
        share_out(part, array)
    for span, history in steering.histories:
        share_out("history", history.tally, span.start)
        share_out("recent", history.latest, span.start)
    for slot, name in enumerate(layout.names):
        terms[name]["warned"] = np.array(steering.warned[slot], float)
        terms[name]["gradient_request"] = np.array(steering.requests.standing.get(slot, 0), float)
    for slot in (slot for _, slots in layout.gradient_entries for slot in slots):
        terms[layout.names[slot]] |= {
            "sketch_in_flight": steering.in_flight.sketches()[:, slot],
            "sketch_tally": sketches_in(tally, layout.columns)[..., slot],
        }
    for slot, state in _rule_states(steering):
        kind = layout.rules[slot].kind
        terms[layout.names[slot]] |= {f"{kind}.{field}": array for field, array in state.items()}
    for name, target in _stateful_targets(steering):
        terms[name]["target"] = archive(target.state_dict())
    return terms


def _rule_states(steering: Steering) -> Iterator[tuple[int, State]]:
    """Each slot's part of its rule's state."""
    layout, law, row = steering.layout, steering.law.state_dict(), 0
    for slot in layout.set_slots:
        yield slot, {"weight": steering.set_weights[slot, ...]}
    for slot in layout.goal_slots.tolist():
        shape = layout.shapes[slot]
        rows = slice(row, row := row + math.prod(shape))
        yield slot, {field: x[rows].reshape(shape + x.shape[1:]) for field, x in law.items()}
    for slots, state in steering.states.items():
        for row, slot in enumerate(slots):
            yield slot, {field: array[row, ...] for field, array in state.items()}


def restore(steering: Steering, accumulator: Accumulator, steps: int, by_name: ByTerm) -> None:
    """The inverse of `gather`. If a rule or a target raises, nothing changes."""
    layout = steering.layout
    terms = [by_name[name] for name in layout.names]

    def joined(part: str, slots: Iterable[int] = range(len(terms))) -> Array:
        """The inverse of sharing `part` out."""
        arrays = ((terms[slot][part], layout.shapes[slot]) for slot in slots)
        flat = [x.reshape(*x.shape[: x.ndim - len(shape)], -1) for x, shape in arrays]
        return np.concatenate(flat, axis=-1)

    def fields(slots: Iterable[int], like: State) -> State:
        own = [(terms[slot], layout.rules[slot].kind) for slot in slots]
        return {
            field: np.concatenate(
                [x[f"{kind}.{field}"].reshape(-1, *old.shape[1:]) for x, kind in own]
            )
            for field, old in like.items()
        }

    states = {
        slots: restored_state(rule, layout.names_of(slots), fields(slots, steering.states[slots]))
        for rule, slots in layout.stateful
    }
    target_states = [
        (target, unarchive(by_name[name]["target"].tobytes()))
        for name, target in _stateful_targets(steering)
        if "target" in by_name[name]
    ]
    last = np.stack([joined(part) for part in LAST])
    answers = np.stack([joined("last_target"), steering.set_weights])
    for slot in layout.set_slots:
        answers[SET_WEIGHT, slot] = terms[slot][f"{layout.rules[slot].kind}.weight"]
    changed, messages = _changed_targets.from_array(steering, joined("changed_target"))
    evaluator = Evaluator(layout, changed)
    targets, set_weights = evaluator.ask(steps - 1, last[VALUE], saved=answers)
    in_flight, tally = (
        np.full(accumulator.tally.shape[1], np.nan),
        np.zeros(accumulator.tally.shape),
    )
    for part, cells in (("in_flight", in_flight), ("tally", tally)):
        channels_in(cells, layout.columns)[...] = joined(part)
        for slot in (slot for _, slots in layout.gradient_entries for slot in slots):
            sketches_in(cells, layout.columns)[..., slot] = terms[slot][f"sketch_{part}"]

    for target, target_state in target_states:
        if target_state:
            target.load_state_dict(target_state)
    if layout.goals:
        steering.law.load_state_dict(fields(layout.goal_slots.tolist(), steering.law.state_dict()))
    steering.steps, steering.last, steering.states = steps, last, states
    steering.ramp.restore(joined("ramp"))
    is_new = evaluator.is_constant & (abs(targets - answers[TARGET]) > 0)
    steering.ramp.begin_again(is_new, steps - 1, steering.ramp.targets(steps - 1, answers[TARGET]))
    steering.evaluator, steering.final_targets = evaluator, targets
    steering.targets = steering.ramp.targets(steps - 1, targets)
    steering.applied = joined("applied_weight")
    steering.warned = np.array([term["warned"] > 0 for term in terms])
    requests = enumerate(int(term["gradient_request"]) for term in terms)
    steering.requests.standing = {slot: request for slot, request in requests if request}
    steering.requests.remarks.clear()
    steering.in_flight = Transfer(torch.from_numpy(in_flight), layout.columns)
    groups = [range(layout.scalars)] * bool(layout.scalars) + [[x] for x in layout.vector_slots]
    for (_, history), slots in zip(steering.histories, groups, strict=True):
        history.restore(max(steps - 1, 0), joined("history", slots), joined("recent", slots))
    steering.refresh(set_weights)
    accumulator.set_tally(tally)
    accumulator.set_weights(steering.weights)
    for message in messages:
        warnings.warn(message, SetpointWarning, stacklevel=2)


def _stateful_targets(steering: Steering) -> Iterator[tuple[str, Target]]:
    for name, target in zip(steering.layout.names, steering.layout.followed, strict=True):
        if target is not None and keeps_state(target):
            yield name, target

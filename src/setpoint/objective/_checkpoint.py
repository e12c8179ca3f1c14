"""An objective's state as a flat dict, with keys `<term>/<part>` and `<term>/<kind>.<field>`."""

import math
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from setpoint._messages import SetpointWarning
from setpoint.objective import _changed_targets, _migration
from setpoint.objective._packing import archive, damaged, pack, to_bytes, unarchive, unpack
from setpoint.objective._questions import SET_WEIGHT, Questions, keeps_state
from setpoint.objective._steering import Steering
from setpoint.objective._targets import Target
from setpoint.objective.measure._meter import (
    FINITE,
    LOSS,
    VALUE,
    Meter,
    Parcel,
    channels_in,
    sketches_in,
)
from setpoint.objective.rules._rule import Array, State
from setpoint.objective.rules._state import restored_state

FORMAT = 3
Arrays = dict[str, np.ndarray]
ByTerm = dict[str, Arrays]  # each term's parts and fields

# NaN and infinity would make equal checkpoints compare unequal, and sound ones look diverged.
UNMEASURED = float(torch.finfo(torch.float32).min)
INFINITE = float(torch.finfo(torch.float64).max)
LAST = {"last_loss": LOSS, "last_value": VALUE, "last_finite": FINITE}
# These can differ between ranks, and a distributed checkpoint takes each key from any one rank.
UNCHECKED = ("/tally", "/sketch_tally", "/gradient_request", "/target")
COURSE = (*LAST, "history", "recent")  # what is kept of a term that was only watched


def save(steering: Steering, meter: Meter) -> dict[str, Tensor]:
    """A copy of the state, on the CPU."""
    return {key: torch.from_numpy(x.copy()) for key, x in _flat(steering, meter).items()}


def save_packed(steering: Steering, meter: Meter) -> Tensor:
    """The same as one tensor of bytes."""
    return pack(_flat(steering, meter))


def as_arrays(state: Mapping[str, Tensor]) -> Arrays:
    """What `save` gave, for `load`."""
    for key, tensor in state.items():
        if getattr(tensor, "dtype", None) not in (torch.float64, torch.int64, torch.uint8):
            raise damaged(f"{key!r} is {getattr(tensor, 'dtype', type(tensor).__name__)}")
    return {key: tensor.numpy(force=True) for key, tensor in state.items()}


def unpacked(packed: Tensor) -> Arrays:
    """What `save_packed` gave, for `load`."""
    data = to_bytes(packed)
    is_archive = data.startswith(_migration.PACKED_SIGNATURE)
    return as_arrays(unarchive(data)) if is_archive else unpack(data)


def load(
    steering: Steering, meter: Meter, saved: Arrays, strict: bool
) -> tuple[list[str], list[str]]:
    """Restore the terms that match, or raise before anything changes.

    Returns:
        As `<term>/<kind>`, the terms that start afresh, and the saved ones that were not used.
    """
    roster, own, version = steering.roster, _gather(steering, meter), _version(saved)
    found: ByTerm = defaultdict(dict)
    for key, array in saved.items():
        name, _, part = key.rpartition("/")
        if name:
            found[name][part] = _decode(array)
    if strict and found.keys() != own.keys():
        raise ValueError(
            f"state_dict is for the terms {sorted(found)}, but this objective has {sorted(own)}. "
            "Build it with the checkpoint's terms, or pass strict=False to keep those that match."
        )
    if version < FORMAT:
        found = _migration.upgrade(version, found, own, roster)
    misfits = {
        name: error for name in own if (error := _misfit(name, found.get(name, {}), own[name]))
    }
    if strict and misfits:
        raise next(iter(misfits.values()))
    terms = {name: found[name] for name in own if name not in misfits}
    if misfits:
        fresh = _gather(Steering(roster), Meter(roster, torch.device("cpu")))
        terms |= {name: _afresh(fresh[name], found.get(name, {})) for name in misfits}
    _restore(steering, meter, _migration.steps_of(saved), terms)
    unused = (name for name in found if name in misfits or name not in own)
    return [f"{x}/{_kind(own[x])}" for x in misfits], [f"{x}/{_kind(found[x])}" for x in unused]


def _flat(steering: Steering, meter: Meter) -> Arrays:
    saved: Arrays = {"format": np.array(FORMAT, np.int64)}
    saved["steps"] = np.array(steering.steps, np.int64)
    for name, parts in _gather(steering, meter).items():
        saved |= {f"{name}/{part}": _encode(array) for part, array in parts.items()}
    return saved | {"checksum": _checksum(saved)}


def _gather(steering: Steering, meter: Meter) -> ByTerm:
    roster, tally = steering.roster, meter.tally.cpu().double().numpy()
    terms: ByTerm = {name: steering.requests.state(slot) for slot, name in enumerate(roster.names)}

    def share_out(part: str, array: Array, first: int = 0) -> None:
        """Give each term its columns of `array`, which begins at the column `first`."""
        for name, span, shape in zip(roster.names, roster.spans, roster.shapes, strict=True):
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
        "tally": channels_in(tally, roster.columns),
    }
    for part, array in by_column.items():
        share_out(part, array)
    for span, history in steering.histories:
        share_out("history", history.tally, span.start)
        share_out("recent", history.latest, span.start)
    for slot, name in enumerate(roster.names):
        terms[name]["warned"] = np.array(steering.warned[slot], float)
    for slot in (slot for _, slots in roster.gradient_entries for slot in slots):
        terms[roster.names[slot]] |= {
            "sketch_in_flight": steering.in_flight.sketches()[:, slot],
            "sketch_tally": sketches_in(tally, roster.columns)[..., slot],
        }
    for slot, state in _rule_states(steering):
        kind = roster.rules[slot].kind
        terms[roster.names[slot]] |= {f"{kind}.{field}": array for field, array in state.items()}
    for name, target in _stateful_targets(steering):
        terms[name]["target"] = archive(target.state_dict())
    return terms


def _rule_states(steering: Steering) -> Iterator[tuple[int, State]]:
    """Each slot's part of its rule's state."""
    roster, law, row = steering.roster, steering.law.state_dict(), 0
    for slot in roster.set_slots:
        yield slot, {"weight": steering.set_weights[slot, ...]}
    for slot in roster.goal_slots.tolist():
        shape = roster.shapes[slot]
        rows = slice(row, row := row + math.prod(shape))
        yield slot, {field: x[rows].reshape(shape + x.shape[1:]) for field, x in law.items()}
    for slots, state in steering.states.items():
        for row, slot in enumerate(slots):
            yield slot, {field: array[row, ...] for field, array in state.items()}


def _restore(steering: Steering, meter: Meter, steps: int, by_name: ByTerm) -> None:
    roster = steering.roster
    terms = [by_name[name] for name in roster.names]

    def joined(part: str, slots: Iterable[int] = range(len(terms))) -> Array:
        """The inverse of sharing `part` out."""
        arrays = ((terms[slot][part], roster.shapes[slot]) for slot in slots)
        flat = [x.reshape(*x.shape[: x.ndim - len(shape)], -1) for x, shape in arrays]
        return np.concatenate(flat, axis=-1)

    def fields(slots: Iterable[int], like: State) -> State:
        own = [(terms[slot], roster.rules[slot].kind) for slot in slots]
        return {
            field: np.concatenate(
                [x[f"{kind}.{field}"].reshape(-1, *old.shape[1:]) for x, kind in own]
            )
            for field, old in like.items()
        }

    states = {
        slots: restored_state(rule, roster.names_of(slots), fields(slots, steering.states[slots]))
        for rule, slots in roster.stateful
    }
    target_states = [
        (target, unarchive(by_name[name]["target"].tobytes()))
        for name, target in _stateful_targets(steering)
        if "target" in by_name[name]
    ]
    last = np.stack([joined(part) for part in LAST])
    answers = np.stack([joined("last_target"), steering.set_weights])
    for slot in roster.set_slots:
        answers[SET_WEIGHT, slot] = terms[slot][f"{roster.rules[slot].kind}.weight"]
    changed, messages = _changed_targets.from_array(steering, joined("changed_target"))
    questions = Questions(roster, changed)
    targets, set_weights = questions.ask(steps - 1, last[VALUE], saved=answers)
    in_flight, tally = np.full(meter.tally.shape[1], np.nan), np.zeros(meter.tally.shape)
    for part, cells in (("in_flight", in_flight), ("tally", tally)):
        channels_in(cells, roster.columns)[...] = joined(part)
        for slot in (slot for _, slots in roster.gradient_entries for slot in slots):
            sketches_in(cells, roster.columns)[..., slot] = terms[slot][f"sketch_{part}"]

    for target, target_state in target_states:
        if target_state:
            target.load_state_dict(target_state)
    if roster.goals:
        steering.law.load_state_dict(fields(roster.goal_slots.tolist(), steering.law.state_dict()))
    steering.steps, steering.last, steering.states = steps, last, states
    steering.ramp.restore(joined("ramp"))
    steering.questions, steering.final_targets = questions, targets
    steering.targets = steering.ramp.targets(steps - 1, targets)
    steering.applied = joined("applied_weight")
    steering.warned = np.array([term["warned"] > 0 for term in terms])
    for slot, term in enumerate(terms):
        steering.requests.restore(slot, term)
    steering.in_flight = Parcel(torch.from_numpy(in_flight), roster.columns)
    groups = [range(roster.scalars)] * bool(roster.scalars) + [[x] for x in roster.vector_slots]
    for (_, history), slots in zip(steering.histories, groups, strict=True):
        history.restore(max(steps - 1, 0), joined("history", slots), joined("recent", slots))
    steering.refresh(set_weights)
    meter.set_tally(tally)
    meter.set_weights(steering.weights)
    for message in messages:
        warnings.warn(message, SetpointWarning, stacklevel=2)


def _afresh(fresh: Arrays, found: Arrays) -> Arrays:
    """The state of a term that does not match. One that was only watched keeps its course."""
    parts = {part: array for part, array in fresh.items() if part != "target"}
    if "Weight.weight" in parts:
        parts["Weight.weight"] = np.array(np.nan)  # so that a schedule is asked for it
    was_watched = "Weight.weight" in found and not found["Weight.weight"]
    if was_watched and all(_describe(found.get(part)) == _describe(fresh[part]) for part in COURSE):
        parts |= {part: found[part] for part in COURSE}
    return parts


def _stateful_targets(steering: Steering) -> Iterator[tuple[str, Target]]:
    for name, target in zip(steering.roster.names, steering.roster.followed, strict=True):
        if target is not None and keeps_state(target):
            yield name, target


def _encode(array: Array) -> Array:
    if array.dtype != float:
        return array
    return np.asarray(np.nan_to_num(array, nan=UNMEASURED, posinf=INFINITE, neginf=-INFINITE))


def _decode(array: Array) -> Array:
    if array.dtype != float:
        return array
    unbounded = np.where(abs(array) == INFINITE, np.copysign(np.inf, array), array)
    return np.where(array == UNMEASURED, np.nan, unbounded)


def _checksum(saved: Arrays) -> np.ndarray:
    checksum = 0
    for key in sorted(saved):
        if not key.endswith(UNCHECKED) and key != "checksum":
            checksum = zlib.crc32(key.encode() + saved[key].tobytes(), checksum)
    return np.array(checksum, np.int64)


def _version(saved: Arrays) -> int:
    """The format of `saved`, once it is known to be intact."""
    version = saved["format"].max(initial=0) if "format" in saved else None
    if version is None or version > FORMAT:
        raise ValueError(
            f"state_dict must have format {FORMAT} or earlier, got {version}. Pass what "
            "Objective.state_dict() returned, not truncated or averaged; if a later setpoint "
            "wrote it, upgrade setpoint."
        )
    if version == 1 and "checksum" not in saved:
        return 1
    if not np.array_equal(saved.get("checksum", ()), _checksum(saved)):
        raise damaged("its checksum does not match")
    return int(version)


def _misfit(name: str, found: Arrays, own: Arrays) -> ValueError | None:
    """Why the state that was `found` for a term cannot stand for its `own`, if it cannot."""
    if _kind(found) != _kind(own):
        return ValueError(
            f"state_dict was saved with another kind of rule for {name!r}: {_kind(found)}, where "
            f"this objective has {_kind(own)}. Build it with the kinds of rule that it was saved "
            "with, or pass strict=False to start this term afresh."
        )
    # A target may be replaced, and its own state may change size.
    for part in sorted((found.keys() | own.keys()) - {"target"}):
        if (got := _describe(found.get(part))) != (needed := _describe(own.get(part))):
            return ValueError(
                f"state_dict['{name}/{part}'] must be {needed}, got {got}. Either the rule's shape "
                "or fields have changed, or the state has been averaged, cast or truncated. Load "
                "it as it was saved, or pass strict=False to start this term afresh."
            )
    return None


def _kind(parts: Arrays) -> str | None:
    return next((part.rpartition(".")[0] for part in parts if "." in part), None)


def _describe(array: np.ndarray | None) -> str:
    return "absent" if array is None else f"{array.dtype} of shape {array.shape}"

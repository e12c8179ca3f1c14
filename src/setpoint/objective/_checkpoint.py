"""An objective's state as a flat dict, with keys `<term>/<part>` and `<term>/<kind>.<field>`."""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from setpoint.objective import _migration
from setpoint.objective._packing import archive, damaged, pack, to_bytes, unarchive, unpack
from setpoint.objective._questions import SET_WEIGHT, keeps_state
from setpoint.objective._steering import Steering
from setpoint.objective._targets import Target
from setpoint.objective.measure._meter import FINITE, LOSS, VALUE, Meter, Parcel
from setpoint.objective.rules._rule import Array, State
from setpoint.objective.rules._state import restored_state

FORMAT = 2
Arrays = dict[str, np.ndarray]

# NaN and infinity would make equal checkpoints compare unequal, and sound ones look diverged.
UNMEASURED = float(torch.finfo(torch.float32).min)
INFINITE = float(torch.finfo(torch.float64).max)
LAST = {"last_loss": LOSS, "last_value": VALUE, "last_finite": FINITE}
# These can differ between ranks, and a distributed checkpoint takes each key from any one rank.
UNCHECKED = ("/tally", "/gradient_request", "/target")


def save(steering: Steering, meter: Meter) -> dict[str, Tensor]:
    """A copy of the state, on the CPU."""
    return {key: torch.from_numpy(x.copy()) for key, x in _gather(steering, meter).items()}


def save_packed(steering: Steering, meter: Meter) -> Tensor:
    """The same as one tensor of bytes."""
    return pack(_gather(steering, meter))


def load(steering: Steering, meter: Meter, state: Mapping[str, Tensor]) -> None:
    """Restore what `save` gave. A state that does not fit raises before anything changes."""
    for key, tensor in state.items():
        if getattr(tensor, "dtype", None) not in (torch.float64, torch.int64, torch.uint8):
            raise damaged(f"{key!r} is {getattr(tensor, 'dtype', type(tensor).__name__)}")
    _load(steering, meter, {key: tensor.numpy(force=True) for key, tensor in state.items()})


def load_packed(steering: Steering, meter: Meter, packed: Tensor) -> None:
    """Restore what `save_packed` gave."""
    data = to_bytes(packed)
    if data.startswith(_migration.PACKED_SIGNATURE):
        load(steering, meter, unarchive(data))
    else:
        _load(steering, meter, unpack(data))


def _gather(steering: Steering, meter: Meter) -> Arrays:
    roster = steering.roster
    parts = {part: steering.last[channel] for part, channel in LAST.items()} | {
        "last_target": steering.targets,
        "applied_weight": steering.applied,
        "warned": steering.warned.astype(float),
        "gradient_request": steering.requests.to_array(len(roster.names)),
        "in_flight": steering.in_flight.array(),
        "tally": meter.tally.cpu().double().numpy(),
        "history": steering.history.tally,
        "recent": steering.history.latest,
    }
    saved: Arrays = {"format": np.array(FORMAT, np.int64)}
    saved["steps"] = np.array(steering.steps, np.int64)
    for part, array in parts.items():
        encoded = _encode(array)
        saved |= {f"{name}/{part}": encoded[..., slot] for slot, name in enumerate(roster.names)}
    for slots, state in _rule_states(steering):
        for field, array in state.items():
            encoded = _encode(array)
            saved |= {roster.key(slot, field): encoded[row, ...] for row, slot in enumerate(slots)}
    saved |= {key: archive(target.state_dict()) for key, target in _stateful_targets(steering)}
    return saved | {"checksum": _checksum(saved)}


def _load(steering: Steering, meter: Meter, saved: Arrays) -> None:
    roster, own = steering.roster, _gather(steering, meter)
    version = _version(saved)
    _check_terms(saved, own)
    if version == 1:
        saved = _migration.upgrade(saved, own, roster, UNMEASURED)
    _check_layout(saved, own)

    def part(name: str) -> Array:
        return _decode(np.stack([saved[f"{term}/{name}"] for term in roster.names], axis=-1))

    def fields(slots: range | list[int], state: State) -> State:
        return {f: _decode(np.stack([saved[roster.key(s, f)] for s in slots])) for f in state}

    states = {
        slots: restored_state(rule, roster.names_of(slots), fields(slots, steering.states[slots]))
        for rule, slots in roster.stateful
    }
    target_states = [
        (target, unarchive(saved[key].tobytes()))
        for key, target in _stateful_targets(steering)
        if key in saved
    ]
    steps, last = int(saved["steps"]), np.stack([part(name) for name in LAST])
    answers = np.stack([part("last_target"), steering.set_weights])
    for slot in roster.set_slots:
        answers[SET_WEIGHT, slot] = saved[roster.key(slot, "weight")]
    targets, set_weights = steering.questions.ask(steps - 1, last[VALUE], saved=answers)

    for target, target_state in target_states:
        if target_state:
            target.load_state_dict(target_state)
    if roster.goals:
        steering.law.load_state_dict(fields(roster.goal_slots.tolist(), steering.law.state_dict()))
    steering.steps, steering.last, steering.states, steering.targets = steps, last, states, targets
    steering.applied, steering.warned = part("applied_weight"), part("warned") > 0
    steering.requests.restore(part("gradient_request"))
    steering.in_flight = Parcel(torch.from_numpy(part("in_flight")))
    steering.history.restore(max(steps - 1, 0), part("history"), part("recent"))
    steering.refresh(set_weights)
    meter.set_tally(part("tally"))
    meter.set_weights(steering.weights)


def _rule_states(steering: Steering) -> Iterator[tuple[range | list[int], State]]:
    roster = steering.roster
    yield roster.set_slots, {"weight": steering.set_weights[roster.set_slots]}
    yield roster.goal_slots.tolist(), steering.law.state_dict()
    yield from steering.states.items()


def _stateful_targets(steering: Steering) -> Iterator[tuple[str, Target]]:
    for name, target in zip(steering.roster.names, steering.roster.followed, strict=True):
        if target is not None and keeps_state(target):
            yield f"{name}/target", target


def _encode(array: Array) -> Array:
    return np.nan_to_num(array, nan=UNMEASURED, posinf=INFINITE, neginf=-INFINITE)


def _decode(array: Array) -> Array:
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
    return FORMAT


def _check_terms(saved: Arrays, own: Arrays) -> None:
    found, wanted = (sorted({k.rpartition("/")[0] for k in x if "/" in k}) for x in (saved, own))
    if found != wanted:
        raise ValueError(
            f"state_dict is for the terms {found}, but this objective has {wanted}. "
            "Build the objective with the checkpoint's terms, or start it afresh."
        )


def _check_layout(saved: Arrays, own: Arrays) -> None:
    found, wanted = _kinds(saved), _kinds(own)
    for name, kind in wanted.items():
        if found.get(name) != kind:
            raise _migration.other_kind(name, found.get(name), kind)
    # A target may be replaced, and its own state may change size.
    for key in sorted(key for key in saved.keys() | own.keys() if not key.endswith("/target")):
        if (got := _describe(saved.get(key))) != (needed := _describe(own.get(key))):
            raise ValueError(
                f"state_dict[{key!r}] must be {needed}, got {got}. Either the rule's fields have "
                "changed, or the state has been averaged, cast or truncated. Load it as it was "
                "saved, into the same kinds of rule."
            )


def _kinds(saved: Arrays) -> dict[str, str]:
    parts = (key.rpartition("/") for key in saved)
    return {name: part.rpartition(".")[0] for name, _, part in parts if "." in part}


def _describe(array: np.ndarray | None) -> str:
    return "absent" if array is None else f"{array.dtype} of shape {array.shape}"

"""An objective's state as a flat dict, with keys `<term>/<part>` and `<term>/<kind>.<field>`."""

import zlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from setpoint.objective._layout import Layout
from setpoint.objective._steering import Steering
from setpoint.objective.checkpoint import _migration
from setpoint.objective.checkpoint._by_term import LAST, Arrays, ByTerm, gather, restore
from setpoint.objective.checkpoint._packing import damaged, pack, to_bytes, unarchive, unpack
from setpoint.objective.measure._accumulator import Accumulator
from setpoint.objective.rules._rule import Array

FORMAT = 4
PACKED = "_extra_state"  # the key under which a model holds the packed form

# NaN and infinity would make equal checkpoints compare unequal, and sound ones look diverged.
UNMEASURED = float(torch.finfo(torch.float32).min)
INFINITE = float(torch.finfo(torch.float64).max)
# These can differ between ranks, and a distributed checkpoint takes each key from any one rank.
UNCHECKED = ("/tally", "/sketch_tally", "/gradient_request", "/target")
COURSE = (*LAST, "history", "recent")  # what is kept of a term that was only watched


def save(steering: Steering, accumulator: Accumulator) -> dict[str, Tensor]:
    """A copy of the state, on the CPU."""
    return {key: torch.from_numpy(x.copy()) for key, x in _flat(steering, accumulator).items()}


def save_packed(steering: Steering, accumulator: Accumulator) -> Tensor:
    """The same as one tensor of bytes."""
    return pack(_flat(steering, accumulator))


def arrays_in(state: Mapping[str, Tensor]) -> Arrays:
    """For `load`, from what `save` gave, or from the one entry that a model holds."""
    if PACKED in state:
        return unpacked(state[PACKED])
    if "format" not in state:
        raise ValueError(
            f"state_dict must have a 'format', got the keys {list(state)[:5]}. Pass what "
            "Objective.state_dict() returned, not truncated or averaged."
        )
    for key, tensor in state.items():
        if getattr(tensor, "dtype", None) not in (torch.float64, torch.int64, torch.uint8):
            raise damaged(f"{key!r} is {getattr(tensor, 'dtype', type(tensor).__name__)}")
    return {key: tensor.numpy(force=True) for key, tensor in state.items()}


def unpacked(packed: Tensor) -> Arrays:
    """What `save_packed` gave, for `load`."""
    data = to_bytes(packed)
    is_archive = data.startswith(_migration.PACKED_SIGNATURE)
    return arrays_in(unarchive(data)) if is_archive else unpack(data)


def require_same_terms(steering: Steering, accumulator: Accumulator, saved: Arrays) -> None:
    """Raise unless `load` would use all of `saved`, and start no term afresh."""
    own = gather(steering, accumulator)
    found = _by_term(saved, own, steering.layout)
    if found.keys() != own.keys():
        raise ValueError(
            f"state_dict is for the terms {sorted(found)}, but this objective has {sorted(own)}. "
            "Build it with the checkpoint's terms, or pass strict=False to keep those that match."
        )
    for name in own:
        if misfit := _misfit(name, found[name], own[name]):
            raise ValueError(misfit)


def load(
    steering: Steering, accumulator: Accumulator, saved: Arrays
) -> tuple[list[str], list[str]]:
    """Restore the terms that match. If `saved` is damaged, raise before anything changes.

    Returns:
        As `<term>/<kind>`, the terms that start afresh, and the saved ones that were not used.
    """
    layout, own = steering.layout, gather(steering, accumulator)
    found = _by_term(saved, own, layout)
    misfits = [name for name in own if _misfit(name, found.get(name, {}), own[name])]
    terms = {name: found[name] for name in own if name not in misfits}
    if misfits:
        fresh = gather(Steering(layout), Accumulator(layout, torch.device("cpu")))
        terms |= {name: _afresh(fresh[name], found.get(name, {})) for name in misfits}
    restore(steering, accumulator, _migration.steps_of(saved), terms)
    unused = (name for name in found if name in misfits or name not in own)
    return [f"{x}/{_kind(own[x])}" for x in misfits], [f"{x}/{_kind(found[x])}" for x in unused]


def _by_term(saved: Arrays, own: ByTerm, layout: Layout) -> ByTerm:
    """`saved`, in today's format."""
    version = _version(saved)
    found: ByTerm = {}
    for key, array in saved.items():
        name, _, part = key.rpartition("/")
        if name:
            found.setdefault(name, {})[part] = _decode(array)
    return _migration.upgrade(version, found, own, layout) if version < FORMAT else found


def _flat(steering: Steering, accumulator: Accumulator) -> Arrays:
    saved: Arrays = {"format": np.array(FORMAT, np.int64)}
    saved["steps"] = np.array(steering.steps, np.int64)
    for name, parts in gather(steering, accumulator).items():
        saved |= {f"{name}/{part}": _encode(array) for part, array in parts.items()}
    return saved | {"checksum": _checksum(saved)}


def _afresh(fresh: Arrays, found: Arrays) -> Arrays:
    """The state of a term that does not match. One that was only watched keeps its course."""
    parts = {part: array for part, array in fresh.items() if part != "target"}
    if "Weight.weight" in parts:
        parts["Weight.weight"] = np.array(np.nan)  # so that a schedule is asked for it
    was_watched = "Weight.weight" in found and not found["Weight.weight"]
    if was_watched and all(_describe(found.get(part)) == _describe(fresh[part]) for part in COURSE):
        parts |= {part: found[part] for part in COURSE}
    return parts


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


def _misfit(name: str, found: Arrays, own: Arrays) -> str | None:
    """Why the state that was `found` for a term cannot stand for its `own`, if it cannot."""
    if _kind(found) != _kind(own):
        return (
            f"state_dict was saved with another kind of rule for {name!r}: {_kind(found)}, where "
            f"this objective has {_kind(own)}. Build it with the kinds of rule that it was saved "
            "with, or pass strict=False to start this term afresh."
        )
    # A target may be replaced, and its own state may change size.
    for part in sorted((found.keys() | own.keys()) - {"target"}):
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

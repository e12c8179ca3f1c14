"""An objective's state as a flat dict of tensors, with keys `<term>/<part>`."""

import io
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from setpoint.objective._steering import Steering
from setpoint.objective._targets import Target
from setpoint.objective.measure._meter import Meter, Parcel

FORMAT = 1
# Stands for NaN, which would make equal checkpoints compare unequal and sound ones look diverged.
UNMEASURED = torch.finfo(torch.float32).min
PAGE = 4096  # a distributed checkpoint loads only into tensors of the size that it saved


def save(steering: Steering, meter: Meter) -> dict[str, Tensor]:
    """A copy of the state, on the CPU."""
    roster, history = steering.roster, steering.history
    blocks, recent = torch.from_numpy(history.tally), torch.from_numpy(history.latest)
    in_flight, tally = steering.in_flight.tensor().cpu().double(), meter.tally.cpu().double()
    state = {
        "format": torch.tensor(FORMAT, device="cpu"),
        "steps": torch.tensor(steering.steps, device="cpu"),
    }
    for slot, (name, rule) in enumerate(zip(roster.names, roster.rules, strict=True)):
        parts = {
            rule.kind: tally.new_tensor(steering.states[slot]),
            "last": tally.new_tensor([column[slot] for column in _last(steering)]),
            "in_flight": in_flight[..., slot],
            "tally": tally[..., slot],
            "history": blocks[..., slot],
            "recent": recent[..., slot],
        }
        for part, tensor in parts.items():
            state[f"{name}/{part}"] = tensor.nan_to_num(
                UNMEASURED, math.inf, -math.inf
            ).contiguous()
        if rule.target is not None and type(rule.target).state_dict is not Target.state_dict:
            state[f"{name}/target"] = pack(rule.target.state_dict())
    return state


def load(steering: Steering, meter: Meter, state: Mapping[str, Tensor]) -> None:
    """Restore what `save` gave. A state that does not fit raises before anything changes."""
    roster = steering.roster
    _check(state, save(steering, meter))
    target_states: list[tuple[Target, dict]] = [
        (rule.target, unpack(state[f"{name}/target"]))
        for name, rule in zip(roster.names, roster.rules, strict=True)
        if rule.target is not None and f"{name}/target" in state
    ]
    for target, target_state in target_states:
        if target_state:
            target.load_state_dict(target_state)

    def read(name: str, part: str) -> Tensor:
        saved = state[f"{name}/{part}"].cpu()
        return saved.masked_fill(saved == UNMEASURED, math.nan)

    def stacked(part: str) -> Tensor:
        return torch.stack([read(name, part) for name in roster.names], dim=-1)

    steering.steps = int(state["steps"])
    steering.states = [
        tuple(read(name, rule.kind).tolist())
        for name, rule in zip(roster.names, roster.rules, strict=True)
    ]
    last = stacked("last").tolist()
    steering.losses, steering.values, steering.targets, steering.applied, warned = last
    steering.warned = [bool(flag) for flag in warned]
    steering.in_flight = Parcel(stacked("in_flight"))
    steering.history.restore(max(steering.steps - 1, 0), stacked("history"), stacked("recent"))
    steering.refresh()
    meter.tally.copy_(stacked("tally"))
    meter.set_weights(steering.weights)


def pack(state: Mapping[str, Any]) -> Tensor:
    """`state` as one tensor of bytes, padded so that its size seldom changes."""
    buffer = io.BytesIO()
    torch.save(dict(state), buffer)
    padding = bytes(-buffer.tell() % PAGE)
    return torch.frombuffer(bytearray(buffer.getvalue() + padding), dtype=torch.uint8).clone()


def unpack(packed: Tensor) -> dict[str, Any]:
    """The inverse of `pack`."""
    if not isinstance(packed, Tensor) or packed.dtype != torch.uint8:
        raise ValueError(
            f"state_dict must hold the objective's bytes as a torch.uint8 tensor, got "
            f"{_describe(packed)}. Do not cast or average that entry of the checkpoint."
        )
    return torch.load(io.BytesIO(bytes(packed.tolist())), map_location="cpu", weights_only=True)


def _last(steering: Steering) -> list[list[float]]:
    warned = [float(flag) for flag in steering.warned]
    return [steering.losses, steering.values, steering.targets, steering.applied, warned]


def _check(state: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    version = int(state["format"]) if "format" in state else None
    if version != FORMAT:
        raise ValueError(
            f"state_dict must have format {FORMAT}, got {version}. Pass what "
            "Objective.state_dict() returned; if a later setpoint wrote it, upgrade setpoint."
        )
    saved, wanted = _term_names(state), _term_names(own)
    if saved != wanted:
        raise ValueError(
            f"state_dict is for the terms {saved}, but this objective has {wanted}. "
            "Build the objective with the checkpoint's terms, or start it afresh."
        )
    # A target's own state may change size.
    keys = {key for key in (*state, *own) if not key.endswith("/target")}
    for key in sorted(keys):
        name, _, part = key.rpartition("/")
        if name and (key in state) != (key in own):
            raise ValueError(
                f"state_dict was saved with another kind of rule for {name!r}: a {part!r} rule is "
                f"only in {'the checkpoint' if key in state else 'this objective'}. Build the "
                "objective with the kinds of rule that it was saved with."
            )
        found, needed = _describe(state.get(key)), _describe(own.get(key))
        if found != needed:
            raise ValueError(
                f"state_dict[{key!r}] must be {needed}, got {found}. Build the objective with the "
                "kinds of rule that it was saved with, and do not cast the checkpoint."
            )


def _term_names(state: Mapping[str, Tensor]) -> list[str]:
    return sorted({key.rpartition("/")[0] for key in state if "/" in key})


def _describe(tensor: object) -> str:
    if isinstance(tensor, Tensor):
        return f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
    return "absent" if tensor is None else type(tensor).__name__

"""An objective's state as a flat dict of tensors, with keys `<term>/<part>`."""

import io
from collections.abc import Mapping

import torch
from torch import Tensor

from setpoint.objective._meter import Meter, Parcel
from setpoint.objective._steering import Steering
from setpoint.objective._targets import Target

FORMAT = 1


def save(steering: Steering, meter: Meter) -> dict[str, Tensor]:
    """A copy of the state, on the CPU."""
    roster, history = steering.roster, steering.history
    history.fold()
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
            "history": history.tally[..., slot],
            "recent": history.latest[..., slot],
        }
        if rule.target is not None and (target_state := rule.target.state_dict()):
            parts["target"] = _to_bytes(target_state)
        for part, tensor in parts.items():
            state[f"{name}/{part}"] = tensor.clone(memory_format=torch.contiguous_format)
    return state


def load(steering: Steering, meter: Meter, state: Mapping[str, Tensor]) -> None:
    """Restore what `save` gave. A state that does not fit raises before anything changes."""
    roster = steering.roster
    _check(state, save(steering, meter))
    target_states: list[tuple[Target, dict]] = [
        (rule.target, _from_bytes(state[f"{name}/target"]))
        for name, rule in zip(roster.names, roster.rules, strict=True)
        if rule.target is not None and f"{name}/target" in state
    ]
    for target, target_state in target_states:
        target.load_state_dict(target_state)

    def stacked(part: str) -> Tensor:
        return torch.stack([state[f"{name}/{part}"].cpu() for name in roster.names], dim=-1)

    steering.steps = int(state["steps"])
    steering.states = [
        tuple(state[f"{name}/{rule.kind}"].tolist())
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
    # A target's own state may change size, or be empty at first.
    keys = {key for key in (*state, *own) if not key.endswith("/target")}
    for key in sorted(keys):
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


def _to_bytes(target_state: dict) -> Tensor:
    buffer = io.BytesIO()
    torch.save(target_state, buffer)
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def _from_bytes(saved: Tensor) -> dict:
    return torch.load(io.BytesIO(bytes(saved.tolist())), weights_only=True)

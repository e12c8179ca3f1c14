"""`device`: a tensor that would stay on the CPU. The move to a GPU is worked out from the trace."""

from collections.abc import Iterator

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Finding, finding
from setpoint.checks.running._trace import HOST_READS, Call, Value

_MOVES = {"to", "type_as", "cpu", "cuda", "type"}
# These accept CPU tensors beside a first argument that is on a GPU.
_MIXES = _MOVES | {"getitem", "setitem", "copy", "expand_as", "view_as", "reshape_as"}
_TAKE_LENGTHS = ("ctc_loss", "pack_padded_sequence")
_BUFFER = "Hold it in an `nn.Module` with `register_buffer`, or as an `nn.Parameter`."
_FOLLOW = "Take the device from an input: `device=pred.device` or `pred.new_tensor(...)`."


def probe(case: Case) -> Iterator[Finding]:
    calls, follows = case.traced().calls, set(_held_tensors_that_move(case))
    if any(call.name == "is_cuda" for call in calls):
        raise CannotProbe("the loss takes another branch on a GPU. Pass inputs that are on one")
    # A loss that compares devices moves what it holds, in a branch that the CPU never takes.
    if any(c.name == "device" and c.inputs[0].name and not c.inputs[0].sources for c in calls):
        follows = set(case.subject.state.tensors)
    moved, devices = set[Value](), list[object]()  # What would be on the GPU, and reads of that.
    for call in calls:
        moved.update(v for v in call.inputs if not v.call and (v.sources or v.name in follows))
        devices += [call.device] * (call.name == "device" and call.inputs[0] in moved)
        moved.update(call.outputs if _result_moves(case, call, moved, devices) else ())
        if call.name in ("numpy", "array") and call.inputs[0] in moved and not call.arguments:
            yield finding("warning", "NumPy cannot read a GPU.", "Call `.cpu()` first.", call.place)
        elif value := _stray(call, moved):
            while value.call and (parents := [v for v in value.call.inputs if v not in moved]):
                value = max(parents, key=lambda parent: bool(parent.shape))
            what = f"`{value.name}`" if value.name else "A tensor"
            message = f"{what} stays on the CPU, so on a GPU `{call.name}` fails."
            fix = _BUFFER if what.startswith("`self.") else _FOLLOW
            yield finding("warning", message, fix, (value.call or call).place, "a GPU")
            return


def _held_tensors_that_move(case: Case) -> Iterator[str]:
    state, pred = case.subject.state, case.given.inputs[case.lead]
    state.restore()  # The last call may have replaced a buffer.
    # A module moves its registered submodules only. Other holders leave that to the user.
    in_module = "self" in state.modules
    modules = [m for n, m in state.modules.items() if not (in_module and n.startswith("self."))]
    owned = {id(t) for module in modules for t in (*module.parameters(), *module.buffers())}
    for name, tensor in state.tensors.items():
        # A function may close over a target or an activation, which comes with the batch.
        like_batch = tensor.ndim >= pred.ndim - 1 and tensor.size()[:1] == pred.shape[:1]
        is_data = not name.startswith("self.") and (tensor.requires_grad or like_batch)
        is_placed = state.holds_device or not tensor.is_cpu or tensor.layout != torch.strided
        if id(tensor) in owned or is_placed or is_data:
            yield name


def _result_moves(case: Case, call: Call, moved: set[Value], devices: list[object]) -> bool:
    named = [item for item in call.arguments.values() if isinstance(item, torch.device)]
    text = call.arguments.get("device", call.arguments.get(1) if call.name == "to" else None)
    for device in [*named, torch.device(text)] if isinstance(text, str) else named:
        # Each read of `.device` gives a new object, so identity tells it from a fixed "cpu".
        is_read = any(device is other for other in devices)
        return is_read or device.type != "cpu" or case.subject.state.holds_device
    if call.name == "type" and not isinstance(call.arguments.get(1), torch.dtype):
        return isinstance(call.arguments.get(1), str)  # As in `x.type(y.type())`.
    deciding = call.inputs[-1:] if call.name in _MOVES else call.inputs
    return call.name != "cpu" and bool(moved.intersection(deciding))


def _stray(call: Call, moved: set[Value]) -> Value | None:
    """The CPU tensor with which `call` would fail."""
    if not moved.intersection(call.inputs) or call.name in HOST_READS:
        return None
    if call.name in ("getitem", "setitem") and (first := call.inputs[0]) not in moved:
        indices = call.inputs[1 : -1 if call.name == "setitem" else None]
        return first if any(value in moved and value.shape for value in indices) else None
    mixes = call.name in _MIXES or call.name.startswith(("new", *_TAKE_LENGTHS))
    # A CPU scalar may meet a GPU tensor, but can neither receive one nor be stacked with one.
    strict = call.inputs if call.name in ("stack", "cat") else call.inputs[: call.in_place]
    strays = (v for v in call.inputs if v not in moved and (v.shape or v in strict))
    return None if mixes else next(strays, None)

"""`device`: a tensor that would stay on the CPU when the inputs and the loss move to a GPU.

The move is worked out from the trace. Unlike a run on the meta device, that also covers a loss
which reads its values.
"""

from collections.abc import Iterator
from typing import Any

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Finding, finding
from setpoint.checks.running._trace import HOST_READS, Call, Trace, Value

CODE = "device"
_MOVES = {"to", "type_as", "cpu", "cuda", "type"}
# These accept CPU tensors beside a first argument that is on a GPU.
_MIXES = _MOVES | {"getitem", "copy", "expand_as", "view_as", "reshape_as", "ctc_loss"}
_JOINS = {"stack", "cat"}


def moved_values(case: Case, trace: Trace) -> set[Value]:
    """The values that would be on the GPU."""
    follows = _held_tensors_that_move(case)
    moved: set[Value] = set()
    devices: list[torch.device | None] = []
    for call in trace.calls:
        moved.update(v for v in call.inputs if v.call is None and (v.sources or v.name in follows))
        if call.name == "device":
            devices += [call.device] * (call.inputs[0] in moved)
            # `if self.kernel.device != pred.device` moves it, in a branch that the CPU never takes.
            moved.update(value for value in call.inputs if value.name)
        elif _result_moves(call, moved, devices, told=case.subject.state.holds_device):
            moved.update(call.outputs)
    return moved


def _held_tensors_that_move(case: Case) -> set[str]:
    state, pred = case.subject.state, case.given.inputs[case.lead]
    state.restore()  # The last call may have replaced a buffer.
    # A module moves its registered submodules only. Other holders leave that to the user.
    in_module = "self" in state.modules
    modules = [m for n, m in state.modules.items() if not (in_module and n.startswith("self."))]
    owned = {id(t) for module in modules for t in (*module.parameters(), *module.buffers())}
    follows = set()
    for key, (name, tensor) in state.tensors.items():
        if (
            key in owned
            or state.holds_device
            or tensor.device.type != "cpu"
            or tensor.layout != torch.strided
        ):
            follows.add(name)
        elif not name.startswith("self."):
            # A function may close over a target or an activation, which comes with the batch.
            like_batch = tensor.ndim >= pred.ndim - 1 and tensor.shape[:1] == pred.shape[:1]
            follows.update([name] * (tensor.requires_grad or like_batch))
    return follows


def _result_moves(
    call: Call, moved: set[Value], devices: list[torch.device | None], *, told: bool
) -> bool:
    named = [a for a in call.arguments.values() if isinstance(a, torch.device)]
    if call.name == "to" or "device" in call.arguments:
        text = call.arguments.get("device" if "device" in call.arguments else 1)
        named += [torch.device(text)] if isinstance(text, str) else []
    if named:
        # Each read of `.device` gives a new object, so identity tells it from a fixed "cpu".
        return told or named[0].type != "cpu" or any(named[0] is device for device in devices)
    if call.name == "cpu":
        return False
    if call.name == "type" and not isinstance(call.arguments.get(1), torch.dtype):
        # `x.type(y.type())` carries the device, and `x.type(torch.FloatTensor)` names the CPU.
        return isinstance(call.arguments.get(1), str)
    if call.name in _MOVES:
        return call.inputs[-1] in moved
    return any(value in moved for value in call.inputs)


def _stray(call: Call, moved: set[Value]) -> Value | None:
    """The CPU tensor with which `call` would fail."""
    if not any(value in moved for value in call.inputs):
        return None
    first = call.inputs[0]
    if call.name in ("getitem", "setitem") and first not in moved:
        indices = call.inputs[1 : -1 if call.name == "setitem" else None]
        return first if any(value in moved and value.shape for value in indices) else None
    if call.name in _MIXES or call.name == "setitem" or call.name.startswith("new"):
        return None
    for value in call.inputs:
        # A CPU scalar may meet a GPU tensor, but can neither receive one nor be stacked with one.
        strict = call.name in _JOINS or (call.in_place and value is first)
        if value not in moved and (value.shape or strict):
            return value
    return None


def probe_device(case: Case) -> Iterator[Finding]:
    trace = case.traced()
    if any(call.name == "is_cuda" for call in trace.calls):
        raise CannotProbe("the loss takes another branch on a GPU")
    found = list(_strays(case, trace))
    if found and any(call.name == "device" for call in trace.calls):
        # The loss may compare devices, and move what it holds when they differ.
        elsewhere = Trace(_claim_another_device)
        if case.run(case.small.inputs, trace=elsewhere, backward=False).error is None:
            found = list(_strays(case, elsewhere))
    yield from found


def _claim_another_device(call: Call, result: Any) -> Any:
    """`cpu:1` works like the CPU, yet is unequal to it."""
    if call.name == "device" and call.inputs[0].sources and result.type == "cpu":
        call.device = result = torch.device("cpu", 1)
    return result


def _strays(case: Case, trace: Trace) -> Iterator[Finding]:
    moved, reported = moved_values(case, trace), set()
    for call in trace.calls:
        if call.name in ("numpy", "array") and call.inputs[0] in moved and not call.arguments:
            message = "On a GPU this fails: NumPy cannot read a tensor that is not on the CPU."
            fix = "Use torch operations, or call `.cpu()` first."
            root, place = call.place, call.place
        elif call.name not in HOST_READS and (stray := _stray(call, moved)) is not None:
            value = _root(stray, moved)
            root = value.name or (value.call or call).place  # type: ignore[assignment]
            place = (value.call or call).place
            message, fix = _explain(value, call)
        else:
            continue
        if root not in reported:
            reported.add(root)
            yield finding(CODE, "warning", message, fix, place, "the inputs on another device")


def _root(value: Value, moved: set[Value]) -> Value:
    """Where a CPU tensor came from."""
    while value.call is not None:
        parents = [v for v in value.call.inputs if v not in moved]
        if not parents:
            break
        value = max(parents, key=lambda parent: bool(parent.shape))
    return value


def _explain(value: Value, call: Call) -> tuple[str, str]:
    fails = f"so on a GPU `{call.name}` fails"
    if value.name and value.name.startswith("self."):
        return (
            f"`{value.name}` is not a buffer and does not follow `.to(device)`, {fails}.",
            "Hold it in an `nn.Module` with `register_buffer`, or as an `nn.Parameter` if it is "
            "learned.",
        )
    return (
        f"{f'`{value.name}`' if value.name else 'A tensor made here'} stays on the CPU, {fails}.",
        "Take the device from an input: `device=pred.device`, `.to(pred.device)` or "
        "`pred.new_tensor(...)`.",
    )

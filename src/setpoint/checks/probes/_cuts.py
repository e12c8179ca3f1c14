"""Places where a prediction's gradient stops, and what the stopped value is used for.

Disturbing the value at such a place tells the uses apart. A threshold, a weight or a normaliser
changes the gradient. A term that was cut off changes only the loss.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from setpoint.checks._case import Case
from setpoint.checks.inputs._values import magnitude, noise
from setpoint.checks.running._tensors import distance, map_tensors
from setpoint.checks.running._trace import HOST_READS, SUMS, Call, Trace, Value

_STEPS = {"round", "floor", "ceil", "trunc", "sign", "sgn", "floordiv", "floor_divide", "heaviside"}
_TESTS = {"isnan", "isinf", "isfinite", "to_bool"}
KEEP_GRAPH = "Keep it a tensor throughout, and join terms with `torch.stack` or `sum`."
_ATTACH = "Detach only the target or the teacher, and keep to torch operations."
_SMOOTH = "Use `softmax` or `sigmoid`, or `sp.losses.safe.straight_through(hard, soft)`."
_FREEZE = "To freeze a network that the prediction passes through, use `requires_grad_(False)`."
_CUTS = {
    **{name: (f"`.{name}()`", KEEP_GRAPH) for name in HOST_READS},
    **{f"to_{name}": (f"`{name}()`", KEEP_GRAPH) for name in ("float", "int")},
    **{"detach": ("`.detach()`", _ATTACH), "data": ("`.data`", _ATTACH)},
    **{"array": ("conversion to NumPy", KEEP_GRAPH), "tensor": ("`torch.tensor()`", KEEP_GRAPH)},
    "grad": ("`torch.autograd.grad`", "Pass `create_graph=True`."),
}


class Cut(NamedTuple):
    call: Call
    spelling: str
    fix: str
    flat: bool  # Whether it is a step function, such as `argmax`, rather than a detached copy.
    deliberate: bool  # Whether the user asked for no gradient, by `detach` or `no_grad`.
    loss_change: float  # Relative, when its result is disturbed. 0 if that is only rounding.
    is_lost_term: bool  # Whether its result is added to the loss, and leaves the gradient alone.


def _is_flat(call: Call) -> bool:
    discrete = any(not value.dtype.is_floating_point for value in call.outputs)
    return discrete or call.name in _STEPS or call.name == "to_int"


def _stops_gradient(call: Call) -> bool:
    if not call.live or call.in_function or call.name in _TESTS:
        return False
    if call.name == "grad":  # The attribute of that name has one input.
        return len(call.inputs) > 1 and not call.arguments.get("create_graph")
    stopped = (v for v in call.outputs if not v.requires_grad)
    loses = any(live.sources <= value.sources for value in stopped for live in call.live)
    # `torch.tensor(x, requires_grad=True)` starts a new graph.
    return loses or call.name in {*HOST_READS, *_STEPS, "tensor"}


def _disturb(result: Any) -> Any:
    if isinstance(result, list):
        return [_disturb(item) for item in result]
    if isinstance(result, tuple):
        return map_tensors(lambda _, t: t if t.requires_grad else _disturb(t), result)
    if not isinstance(result, Tensor):
        return result * 0.7 if isinstance(result, float) or hasattr(result, "dtype") else result
    if result.is_floating_point():
        shift = result.detach() * (noise(result) * 0.4 - 0.5)
        return result + (shift if result.any() else noise(result) * magnitude(result.detach()))
    if result.dtype == torch.bool:
        # A single flag usually picks a branch, and the other branch is another loss.
        return result ^ (noise(result) < 0.3) if result.numel() > 1 else result
    return result.flatten().roll(1).view_as(result) if result.numel() else result


def find_cuts(case: Case, *, flat: bool | None = None, of: str | None = None) -> Iterator[Cut]:
    """One `Cut` for each line and operation, in the order of the calls."""
    (inputs, _, trace), sites = case.small, dict[Any, Call]()
    for call in trace.calls:
        if _stops_gradient(call) and flat in (None, _is_flat(call)) and of in (None, *call.sources):
            sites.setdefault((call.place, call.name), call)
    # A term with a detached prediction may be meant to train what the loss holds, or an input
    # that the loss itself detaches elsewhere, like a codebook.
    also = {name for name, tensor in case.subject.state.tensors.values() if tensor.requires_grad}
    also |= {name for c in trace.calls if c.name in ("detach", "data") for name in c.sources}
    base = case.run(inputs, also=also) if sites else case.small.outcome
    for site, first in list(sites.items())[:12]:

        def observe(call: Call, result: Any, site: Any = site) -> Any:
            is_site = call.live and not call.in_function and (call.place, call.name) == site
            return _disturb(result) if is_site else result

        if not (other := case.run(inputs, trace=Trace(observe), also=also)).error:
            change = size if (size := distance(base.terms, other.terms)) > 1e-6 else 0
            is_lost = distance(base.gradients, other.gradients) < min(1e-6, change / 1000)
            spelling, fix = _CUTS.get(first.name, (f"`{first.name}` under `no_grad`", _FREEZE))
            spelling, fix = (f"`{first.name}`", _SMOOTH) if _is_flat(first) else (spelling, fix)
            deliberate = first.name == "detach" or fix is _FREEZE
            is_lost = is_lost and _is_added(trace, first)
            yield Cut(first, spelling, fix, _is_flat(first), deliberate, change, is_lost)
        del other  # A model's gradients are large.


def _is_added(trace: Trace, call: Call) -> bool:
    """Whether `call` feeds a summand without a gradient, or the host, where it is out of sight."""
    leaves = any(c.name in {*HOST_READS, "tensor"} for c in (call, *trace.descendants(call)))
    constants = (value for value in trace.summands() if not value.requires_grad or _is_flat(call))
    return leaves or any(call in value.history() for value in constants)


def straight_through(trace: Trace) -> Call | None:
    """The `detach` of `soft + (hard - soft).detach()`, or of `hard - soft.detach() + soft`."""
    for call in (call for call in trace.calls if call.name in ("detach", "data") and call.live):
        join = next((later for later in trace.descendants(call) if later.live), None)
        if join and join.name in SUMS and _addends(join.live[0]) & _addends(call.live[0]):
            return call
    return None


def _addends(value: Value) -> set[Any]:
    """`value` and what it is a sum of, in a form that is equal where they are computed anew."""
    if (call := value.call) is None:
        return {value}
    inner = [_addends(live) for live in call.live] if call.name in SUMS and value.shape else []
    return {(call.name, repr(call.arguments), *call.inputs)}.union(*inner)

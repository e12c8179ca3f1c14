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
from setpoint.checks.running._trace import HOST_READS, RESHAPES, Call, Trace, Value

_STEPS = {"round", "floor", "ceil", "trunc", "sign", "sgn", "floordiv", "floor_divide", "heaviside"}
_TESTS = {"isnan", "isinf", "isfinite", "to_bool"}
_SUMS = {"add", "sub", "rsub", "stack", "cat"}
_LINEAR = RESHAPES - {"detach", "long"} | {"mul", "div", "neg", "mean", "sum"}
_MOST_CUTS = 12
KEEP_GRAPH = "Keep it a tensor throughout, and join terms with `torch.stack` or `sum`."
ADD_GRAPH = "Pass `create_graph=True` to `torch.autograd.grad`, so that the derivative is trained."
_ATTACH = "Detach only the target or the teacher, and keep to torch operations."
_SMOOTH = "Use `softmax` or `sigmoid`, or `sp.losses.safe.straight_through(hard, soft)`."
_FREEZE = "To freeze a network that the prediction passes through, use `requires_grad_(False)`."
_CUTS = {
    **{name: (f"`.{name}()`", KEEP_GRAPH) for name in HOST_READS},
    **{f"to_{name}": (f"`{name}()`", KEEP_GRAPH) for name in ("float", "int")},
    **{"detach": ("`.detach()`", _ATTACH), "data": ("`.data`", _ATTACH)},
    **{"array": ("conversion to NumPy", KEEP_GRAPH), "tensor": ("`torch.tensor()`", KEEP_GRAPH)},
    "grad": ("`torch.autograd.grad`", ADD_GRAPH),
}


class Cut(NamedTuple):
    call: Call
    spelling: str
    fix: str
    flat: bool  # Whether it is a step function, such as `argmax`, rather than a detached copy.
    deliberate: bool  # Whether the user asked for no gradient, by `detach` or `no_grad`.
    loss_change: float  # Relative, when its result is disturbed. 0 if that is only rounding.
    is_lost_term: bool  # Whether its result is added to the loss, and leaves the gradient alone.


def is_flat(call: Call) -> bool:
    discrete = any(not value.dtype.is_floating_point for value in call.outputs)
    return discrete or call.name in _STEPS or call.name == "to_int"


def lacks_graph(call: Call) -> bool:
    """Whether it is a derivative without `create_graph`. The attribute `grad` has one input."""
    return call.name == "grad" and len(call.inputs) > 1 and not call.arguments.get("create_graph")


def _stops_gradient(call: Call) -> bool:
    if not call.live or call.in_function or call.name in _TESTS:
        return False
    if call.name == "grad":
        return lacks_graph(call)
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
        if _stops_gradient(call) and flat in (None, is_flat(call)) and of in (None, *call.sources):
            sites.setdefault((call.place, call.name), call)
    # A term with a detached prediction may be meant to train what the loss holds, or an input
    # that the loss itself detaches elsewhere, like a codebook.
    also = {name for name, tensor in case.subject.state.tensors.items() if tensor.requires_grad}
    also |= {name for c in trace.calls if c.name in ("detach", "data") for name in c.sources}
    base = case.run(inputs, also=also) if sites else case.small.outcome
    for site, first in list(sites.items())[:_MOST_CUTS]:

        def observe(call: Call, result: Any, site: Any = site) -> Any:
            is_site = call.live and not call.in_function and (call.place, call.name) == site
            return _disturb(result) if is_site else result

        if not (other := case.run(inputs, trace=Trace(observe), also=also)).error:
            change = size if (size := distance(base.terms, other.terms)) > 1e-6 else 0
            is_lost = distance(base.gradients, other.gradients) < min(1e-6, change / 1000)
            spelling, fix = _CUTS.get(first.name, (f"`{first.name}` under `no_grad`", _FREEZE))
            spelling, fix = (f"`{first.name}`", _SMOOTH) if is_flat(first) else (spelling, fix)
            is_detached = first.name == "detach" or fix is _FREEZE
            if fix is ADD_GRAPH:
                is_detached = any(c.name in ("detach", "data") for c in trace.descendants(first))
            is_lost = is_lost and _is_added(trace, first)
            yield Cut(first, spelling, fix, is_flat(first), is_detached, change, is_lost)
        del other  # A model's gradients are large.


def _is_added(trace: Trace, call: Call) -> bool:
    """Whether `call` feeds a summand without a gradient, or the host, where it is out of sight."""
    leaves = any(c.name in {*HOST_READS, "tensor"} for c in (call, *trace.descendants(call)))
    constants = (value for value in summands(trace) if not value.requires_grad or is_flat(call))
    return leaves or any(call in value.history() for value in constants)


def summands(trace: Trace, *, scalars: bool = False) -> set[Value]:
    """What the loss adds up, found through sums and constant factors, or only of `scalars`."""
    parts: dict[Value, list[Value]] = {}
    pending = list(trace.terms)
    while pending:
        if (value := pending.pop()) not in parts:
            name, operands = (value.call.name, value.call.operands) if value.call else ("", [])
            data = [
                v for v in operands if v.sources & (v.sources if scalars else trace.predictions)
            ]
            scales = name in _LINEAR and len(data) == 1 and (name != "div" or data == operands[:1])
            is_whole = not value.requires_grad or (scalars and any(v.shape for v in data))
            parts[value] = data if (scales or name in _SUMS) and not is_whole else []
            pending += parts[value]
    return {value for value, inner in parts.items() if not inner}


def straight_through(trace: Trace) -> Call | None:
    """The `detach` of `soft + (hard - soft).detach()`, or of `hard - soft.detach() + soft`."""
    for call in (call for call in trace.calls if call.name in ("detach", "data") and call.live):
        join = next((later for later in trace.descendants(call) if later.live), None)
        if join and join.name in _SUMS and _addends(join.live[0]) & _addends(call.live[0]):
            return call
    return None


def _addends(value: Value) -> set[Any]:
    """`value` and what it is a sum of, in a form that is equal where they are computed anew."""
    if (call := value.call) is None:
        return {value}
    inner = [_addends(live) for live in call.live] if call.name in _SUMS and value.shape else []
    return {(call.name, repr(call.arguments), *call.inputs)}.union(*inner)

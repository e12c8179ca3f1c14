"""Places where the prediction's gradient stops, and what the stopped value is used for.

Disturbing the value at such a place tells the uses apart. A threshold, a weight or a normaliser
changes the gradient. A term that was cut off changes only the loss.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from setpoint.checks._case import Case
from setpoint.checks.inputs._values import magnitude, noise
from setpoint.checks.running._subject import Sample
from setpoint.checks.running._tensors import distance, map_tensors
from setpoint.checks.running._trace import HOST_READS, Call, Trace, Value, ancestors

_STEPS = {"round", "floor", "ceil", "trunc", "sign", "sgn", "floordiv", "floor_divide", "heaviside"}
_TESTS = {"isnan", "isinf", "isfinite", "to_bool"}
_SPELLINGS = {
    "to_float": "`float()`",
    "to_int": "`int()`",
    "array": "conversion to NumPy",
    "data": "`.data`",
    "grad": "`torch.autograd.grad` without `create_graph=True`",
    "tensor": "`torch.tensor()`",
    **dict.fromkeys(("gt", "ge", "lt", "le", "eq", "ne"), "a comparison"),
}
KEEP_GRAPH = (
    "Keep the value a tensor from the prediction to the result: use torch operations, and "
    "`torch.stack` or `sum` to join terms. `requires_grad=True` on a new tensor does not "
    "reconnect it."
)
_SMOOTH = (
    "Use the probabilities (`softmax`, `sigmoid`) in place of the hard decision, or "
    "`sp.losses.safe.straight_through(hard, soft)` to keep the hard value."
)
_ATTACH = (
    "Detach only the target or the teacher, and keep to torch operations from the prediction to "
    "the result. `requires_grad=True` on a new tensor does not reconnect it."
)
_FREEZE = (
    "Only the target's side belongs under `torch.no_grad()`. To freeze a network that the "
    "prediction passes through, call `network.requires_grad_(False)`."
)
_SUMS = ("add", "sub", "rsub")
_MOST_PLACES = 12


@dataclass
class Cut:
    """A call that stops the gradient.

    Attributes:
        flat: Whether it is a step function, such as `argmax`, rather than a detached copy.
        loss_change: The relative change of the loss when its result is disturbed.
        is_lost_term: Whether its result is added to the loss, and leaves the gradient alone.
    """

    call: Call
    flat: bool
    loss_change: float
    is_lost_term: bool

    @property
    def moves_loss(self) -> bool:
        return self.loss_change > 1e-6

    @property
    def is_deliberate(self) -> bool:
        return self.call.name == "detach" or self._under_no_grad

    @property
    def spelling(self) -> str:
        name = self.call.name
        if self._under_no_grad:
            return f"`{name}` under `torch.no_grad()`"
        return _SPELLINGS.get(name, f"`.{name}()`")

    @property
    def fix(self) -> str:
        if self.flat:
            return _SMOOTH
        if self._under_no_grad:
            return _FREEZE
        if self.call.name == "grad":
            return "Pass `create_graph=True`."
        return _ATTACH if self.call.name in ("detach", "data") else KEEP_GRAPH

    @property
    def _under_no_grad(self) -> bool:
        return not self.flat and self.call.name not in {*HOST_READS, "detach", *_SPELLINGS}


def _is_flat(call: Call) -> bool:
    discrete = any(not value.dtype.is_floating_point for value in call.outputs)
    return discrete or call.name in _STEPS or call.name == "to_int"


def _is_stopped(call: Call, output: Value) -> bool:
    """Whether `output` has no gradient, although it is computed from something that has one."""
    return not output.requires_grad and any(live.sources <= output.sources for live in call.live)


def _stops_gradient(call: Call) -> bool:
    if not call.live or call.in_function or call.name in _TESTS:
        return False
    if call.name == "grad":  # The attribute has one input.
        return len(call.inputs) > 1 and not call.arguments.get("create_graph")
    stopped = any(_is_stopped(call, value) for value in call.outputs)
    # `torch.tensor(x, requires_grad=True)` starts a new graph.
    return stopped or call.name in {*HOST_READS, *_STEPS, "tensor"}


def _disturb(result: Any) -> Any:
    def disturb_tensor(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            with torch.no_grad():
                shift = tensor * (noise(tensor) * 0.4 - 0.5)
                shift = shift if tensor.any() else noise(tensor) * magnitude(tensor)
            return tensor + shift
        if tensor.dtype == torch.bool:
            # A single flag usually picks a branch, and the other branch is another loss.
            return tensor ^ (noise(tensor) < 0.3) if tensor.numel() > 1 else tensor
        return tensor.flatten().roll(1).view_as(tensor) if tensor.numel() else tensor

    if isinstance(result, list):
        return [_disturb(item) for item in result]
    if isinstance(result, float):
        return result * 0.7
    if isinstance(result, tuple):
        return map_tensors(lambda _, t: t if t.requires_grad else disturb_tensor(t), result)
    if isinstance(result, Tensor):
        return disturb_tensor(result)
    return result * 0.7 if hasattr(result, "dtype") else result


def find_cuts(case: Case, sample: Sample, *, flat: bool | None = None) -> Iterator[Cut]:
    """One `Cut` for each line and operation, in the order of the calls."""
    sites: dict[Any, Call] = {}
    for call in sample.trace.calls:
        if _stops_gradient(call) and flat in (None, _is_flat(call)):
            sites.setdefault((call.place, call.name), call)
    if not sites:
        return
    trained = _trained_elsewhere(case, sample.trace)
    base = case.run(sample.inputs, also=trained)
    for site, first in list(sites.items())[:_MOST_PLACES]:

        def observe(call: Call, result: Any, site: Any = site) -> Any:
            live = bool(call.live) and not call.in_function
            return _disturb(result) if live and (call.place, call.name) == site else result

        other = case.run(sample.inputs, trace=Trace(observe), also=trained)
        if other.error is None:
            change = distance(base.terms, other.terms)
            is_lost = change > 1e-6 and _is_added(sample.trace, first)
            is_lost = is_lost and distance(base.gradients, other.gradients) < min(
                1e-6, change / 1e3
            )
            yield Cut(first, _is_flat(first), change, is_lost)
        del other


def _is_added(trace: Trace, call: Call) -> bool:
    """Whether `call` feeds a summand without a gradient, or the host, where it is out of sight."""
    if any(c.name in HOST_READS for c in (call, *trace.descendants(call))) or call.name == "tensor":
        return True
    constant = (v for v in trace.summands() if not v.requires_grad or _is_flat(call))
    return any(part.call is call for value in constant for part in ancestors(value))


def _trained_elsewhere(case: Case, trace: Trace) -> set[str]:
    """What else the loss may train: a term with a detached prediction can be meant for those.

    An input that the loss itself detaches, like a codebook, is taken to be trained too.
    """
    held = {name for name, tensor in case.subject.state.tensors.values() if tensor.requires_grad}
    detached = (call for call in trace.calls if call.name in ("detach", "data"))
    inputs = {name for call in detached for name in call.operands[0].sources}
    return held | inputs


def straight_through(trace: Trace) -> Call | None:
    """The `detach` of `soft + (hard - soft).detach()`, or of `hard - soft.detach() + soft`."""
    for call in trace.calls:
        if call.name in ("detach", "data") and call.live:
            source = call.live[0]
            softs = {source}
            if source.call is not None and source.call.name in _SUMS:
                softs.update(source.call.live)
            join = next((later for later in trace.descendants(call) if later.live), None)
            if join and join.name in _SUMS and _is_one_of(join.live[0], softs):
                return call
    return None


def _is_one_of(value: Value, softs: set[Value]) -> bool:
    """Whether `value` is in `softs`, or is one of them plus something without a gradient."""
    if any(_same_expression(value, soft) for soft in softs):
        return True
    call = value.call
    if call is None or call.name not in _SUMS or len(call.live) != 1:
        return False
    return _is_one_of(call.live[0], softs)


def _same_expression(a: Value, b: Value) -> bool:
    if a is b or a.call is None or b.call is None:
        return a is b
    first, second = a.call, b.call
    return (
        (first.name, repr(first.arguments)) == (second.name, repr(second.arguments))
        and len(first.inputs) == len(second.inputs)
        and all(map(_same_expression, first.inputs, second.inputs))
    )

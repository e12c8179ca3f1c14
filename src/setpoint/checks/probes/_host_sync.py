"""`host-sync`: the CPU has to wait for the GPU to read a value or learn a shape."""

import torch

from setpoint.checks._case import Case
from setpoint.checks._report import Findings, finding
from setpoint.checks.inputs._values import is_whole
from setpoint.checks.probes._device import moved_values
from setpoint.checks.running._trace import Call, Value

_READ = "Keep it a tensor. To log it, return `value.detach()` and read it after the step."
_BRANCH = "Use `torch.where` or `clamp`, and build distributions with `validate_args=False`."
_SELECT = "Keep the shape fixed: `torch.where(mask, x, 0).sum() / mask.sum().clamp(min=1)`."
_GUARDS = {"isnan", "isinf", "isfinite", "any", "all", "is_all_true"}
_READS = ("item", "tolist", "numpy", "cpu", "to_float", "to_int", "array", "repr", "format")
_SELECTS = ("nonzero", "argwhere", "masked_select", "unique", "bincount")
_BRANCHES = ("to_bool", "equal", "allclose")
_SYNCS = {
    **dict.fromkeys(_READS, ("Reading a tensor's value", _READ)),
    **dict.fromkeys(_BRANCHES, ("Branching on a tensor", _BRANCH)),
    **{name: (f"`{name}`", _SELECT) for name in _SELECTS},
    "index": ("A tensor used as a Python integer", _READ),
}


def probe(case: Case) -> Findings:
    moved = moved_values(case)
    syncs = [(call, kind) for call in case.traced().calls if (kind := _kind(call, moved))]
    for call, (what, fix) in sorted(syncs, key=lambda sync: _is_routine(case, sync[0]))[:1]:
        message = f"{what} makes the CPU wait for the GPU, and breaks a compiled graph."
        if others := {str(c.place): c for c, _ in syncs if c.place and c.place != call.place}:
            message += f" The loss also waits at {', '.join(others)}."
        yield finding("note" if _is_routine(case, call) else "warning", message, fix, call.place)


def _is_routine(case: Case, call: Call) -> bool:
    """Whether it logs a metric, guards against bad inputs, or selects by a mask or by labels."""
    inputs, outcome, _ = case.given
    values = call.operands[1:] if call.name in ("getitem", "setitem") else call.operands
    sources = {name for value in values for name in value.sources}
    is_guard = any(step.name in _GUARDS for value in values for step in value.history())
    if call.name in _BRANCHES and (is_guard or sources.isdisjoint(outcome.gradients)):
        return True
    if call.name in ("getitem", "setitem") and all(v.shape in ((), (1,)) for v in values[:1]):
        # It guards one statistic, or slices by lengths.
        return bool(values) or any(mask.cuts for mask in case.roles.masks)
    masks = {mask.name for mask in case.roles.masks}
    by_labels = call.name != "bincount" and any(n in masks or is_whole(inputs[n]) for n in sources)
    # What is compared for equality is a label too, or a filler.
    by_labels |= any(value.call and value.call.name in ("eq", "ne") for value in values)
    return by_labels or (call.name in _READS and outcome.returned is not torch.Tensor)


def _kind(call: Call, moved: set[Value]) -> tuple[str, str] | None:
    if call.name in ("getitem", "setitem"):
        assigns, key = call.name == "setitem", call.arguments.get(1)
        slices = [s for s in (key if isinstance(key, tuple) else [key]) if isinstance(s, slice)]
        if any(isinstance(end, torch.Tensor) for s in slices for end in (s.start, s.stop)):
            return _SYNCS["index"]
        fills = assigns and (2 in call.arguments or not call.inputs[-1].shape)  # `masked_fill_`
        indices = [] if fills else call.inputs[1 : -1 if assigns else None]
        selects = any(index.dtype == torch.bool and index in moved for index in indices)
        return ("Boolean indexing", _SELECT) if selects else None
    if not moved.intersection(call.operands):
        return None
    is_nonzero = call.name == "where" and len(call.inputs) == 1 and not call.arguments
    takes_number = call.name in ("topk", "kthvalue", "narrow", "tensor") and call.inputs[1:]
    return _SYNCS.get("nonzero" if is_nonzero else "index" if takes_number else call.name)

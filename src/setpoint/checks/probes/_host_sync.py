"""`host-sync`: the CPU has to wait for the GPU to read a value or learn a shape."""

from collections.abc import Iterator

import torch

from setpoint.checks._case import Case
from setpoint.checks._report import Finding, finding
from setpoint.checks.inputs._values import is_whole
from setpoint.checks.probes._device import moved_values
from setpoint.checks.running._trace import Call, Value, ancestors

CODE = "host-sync"
_READ = "Keep it a tensor. To log it, return `value.detach()` and read it after the step."
_BRANCH = (
    "Use `torch.where` or `clamp` in place of the branch, and check values outside the loss. "
    "Build distributions with `validate_args=False`."
)
_SELECT = (
    "Keep the shape fixed: `torch.where(mask, x, 0).sum() / mask.sum().clamp(min=1)`, or pass "
    "`mask=` to a loss of `sp.losses`."
)
_SIZE = "Give it the size of its result (`num_classes`, `output_size`), so that it need not count."
_GUARDS = {"isnan", "isinf", "isfinite", "any", "all", "is_all_true"}
_SYNCS = {
    **{name: (f"`.{name}()`", _READ) for name in ("item", "tolist", "numpy", "cpu")},
    **{f"to_{name}": (f"`{name}()` of a tensor", _READ) for name in ("float", "int")},
    "array": ("Conversion to NumPy", _READ),
    "index": ("A tensor used as a Python integer", _READ),
    **dict.fromkeys(("repr", "format"), ("Printing a tensor", _READ)),
    "to_bool": ("Branching on a tensor", _BRANCH),
    **{name: (f"`{name}`", _BRANCH) for name in ("equal", "allclose", "is_nonzero")},
    **{
        name: (f"`{name}`, whose shape depends on the values,", _SELECT)
        for name in ("nonzero", "argwhere", "masked_select", "unique", "bincount")
    },
}


def probe_host_sync(case: Case) -> Iterator[Finding]:
    trace = case.traced()
    moved = moved_values(case, trace)
    syncs = [(call, kind) for call in trace.calls if (kind := _kind(call, moved))]
    if not syncs:
        return
    syncs.sort(key=lambda sync: _is_routine(case, sync[0]))
    (call, (what, fix)), places = syncs[0], dict.fromkeys(call.place for call, _ in syncs)
    message = f"{what} makes the CPU wait for the GPU, and breaks a compiled graph."
    if others := [str(place) for place in places if place and place != call.place]:
        message += f" The loss also waits at {', '.join(others)}."
    yield finding(CODE, "note" if _is_routine(case, call) else "warning", message, fix, call.place)


def _is_routine(case: Case, call: Call) -> bool:
    """Whether it logs a metric, guards against bad inputs, or selects by a mask or by labels."""
    if (
        call.name in ("item", "to_float", "tolist", "cpu")
        and case.given.outcome.returned is not torch.Tensor
    ):
        return True
    selects = call.name in ("getitem", "setitem")
    values = call.operands[1:] if selects else call.operands
    if call.name in ("to_bool", "equal", "allclose"):
        makers = {part.call.name for value in values for part in ancestors(value) if part.call}
        if makers & _GUARDS or not call.sources.intersection(case.subject.predictions):
            return True
    inputs, masks = case.given.inputs, {mask.name for mask in case.roles.masks}
    sources = {name for value in values for name in value.sources}
    by_labels = any(name in masks or is_whole(inputs[name]) for name in sources)
    return by_labels and call.name not in ("bincount", "one_hot")


def _kind(call: Call, moved: set[Value]) -> tuple[str, str] | None:
    if call.name in ("getitem", "setitem"):
        assigns, key = call.name == "setitem", call.arguments.get(1)
        slices = [s for s in (key if isinstance(key, tuple) else [key]) if isinstance(s, slice)]
        if any(isinstance(end, torch.Tensor) for s in slices for end in (s.start, s.stop)):
            return _SYNCS["index"]
        if assigns and (2 in call.arguments or not call.inputs[-1].shape):
            return None  # `x[mask] = 0` becomes `masked_fill_`.
        indices = call.inputs[1 : -1 if assigns else None]
        if any(index.dtype == torch.bool and index in moved for index in indices):
            return "Boolean indexing", _SELECT
        return None
    if not any(value in moved for value in call.operands):
        return None
    if call.name == "where" and len(call.inputs) == 1 and not call.arguments:
        return _SYNCS["nonzero"]
    if call.name == "repeat_interleave" and len(call.inputs) > 1:
        return None if "output_size" in call.arguments else ("`repeat_interleave`", _SIZE)
    if call.name in ("topk", "kthvalue", "narrow") and len(call.inputs) > 1:
        return _SYNCS["index"]
    if call.name == "one_hot" and not call.arguments:
        return "`one_hot`", _SIZE
    if call.name == "tensor" and len(call.inputs) > 1:
        return "`torch.tensor` of a list of tensors", "Use `torch.stack`."
    return _SYNCS.get(call.name)

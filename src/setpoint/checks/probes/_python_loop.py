"""`python-loop`: the number of operations grows with the input."""

import contextlib
from collections import Counter

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Findings, finding
from setpoint.checks.inputs._resize import narrow, tile
from setpoint.checks.running._tensors import Inputs
from setpoint.checks.running._trace import Call, TooManyCalls

_FIX = "Compute on the whole tensor and reduce with `dim=`, or use `torch.vmap`."


def probe(case: Case) -> Findings:
    case.traced()
    if not case.has_batch:
        raise CannotProbe("no prediction has a batch axis")
    inputs, lead, masks = case.small.inputs, case.lead, case.roles.masks
    for axis, size in enumerate(inputs[lead].shape):
        if size == 1 and axis:
            continue
        short, few, long = size, case.small.trace.calls, 2 * size
        if not (many := _calls(case, tile(inputs, lead, axis, 2))):
            short, long, many = size // 2, size, few
            few = _calls(case, narrow(inputs, lead, axis, 0, short))
        before, after = (Counter(call.place for call in calls) for calls in (few, many))
        growing = [place for place, count in after.items() if count >= 1.6 * before[place] > 0]
        grows = growing and len(many) - len(few) >= (long - short) / 8
        # A branch on the size adds calls once, and a loop goes on adding them.
        if grows and len(_calls(case, tile(inputs, lead, axis, 3))) != len(many):
            message = f"The loss makes {len(few):,} torch calls when axis {axis} of `{lead}` has "
            message += f"length {short}, and {len(many):,} when it has length {long}."
            # Samples of different sizes, and recurrences over constants, leave little choice.
            inside = [call for call in many if call.place in growing]
            picks = (c for c in inside if c.name in ("getitem", "masked_select", "nonzero"))
            is_ragged = any(value.dtype == torch.bool for call in picks for value in call.operands)
            needed = is_ragged or not any(c.live for c in inside) or any(m.cuts for m in masks)
            yield finding("note" if needed else "warning", message, _FIX, growing[0], "two sizes")
            return


def _calls(case: Case, inputs: Inputs) -> list[Call]:
    """The loss's calls on `inputs`, or none if it refuses them."""
    with contextlib.suppress(TooManyCalls):
        sample = case.sample(inputs, backward=False, limit=10 * len(case.small.trace.calls) + 99)
        if inputs[case.lead].numel() and sample.outcome.error is None:
            return sample.trace.calls
    return []

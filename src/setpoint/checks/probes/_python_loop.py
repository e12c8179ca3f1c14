"""`python-loop`: the number of operations grows with the input."""

from collections import Counter
from collections.abc import Iterator

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Finding, Skipped, finding
from setpoint.checks.inputs._resize import narrow, tile
from setpoint.checks.running._trace import Call, TooManyCalls, Trace

CODE = "python-loop"
_FIX = (
    "Compute on the whole tensor and reduce with `dim=`, or use `torch.vmap`. For the mean of "
    'each sample\'s mean, the losses of `sp.losses` take `reduction="sample_mean"`.'
)


def probe_python_loop(case: Case) -> Iterator[Finding | Skipped]:
    case.traced()
    if not case.has_batch:
        raise CannotProbe("no prediction has a batch axis")
    base = case.small
    for axis, size in enumerate(base.inputs[case.lead].shape):
        if size == 1 and axis:
            continue
        other = _resized(case, axis, size)
        if other is None:
            # Many losses fix the number of channels, but none should fix the batch.
            if axis == 0:
                yield Skipped(CODE, "the batch axis", "the loss accepts no other batch size")
            continue
        (short, few), (long, many) = sorted([(size, base.trace), other], key=lambda pair: pair[0])
        before, after = (Counter(call.place for call in trace.calls) for trace in (few, many))
        growing = [place for place, count in after.items() if count >= 1.6 * before[place] > 0]
        if growing and len(many.calls) - len(few.calls) >= (long - short) / 8:
            message = (
                f"The loss makes {len(few.calls):,} torch calls when axis {axis} of `{case.lead}` "
                f"has length {short}, and {len(many.calls):,} when it has length {long}."
            )
            # Samples of different sizes and recurrences over constants leave little choice.
            inside = [call for call in many.calls if call.place in growing]
            needed = not any(call.live for call in inside) or any(map(_is_ragged, inside))
            yield finding(
                CODE,
                "note" if needed else "warning",
                message,
                _FIX,
                growing[0],
                "inputs of two sizes",
            )
            return


def _is_ragged(call: Call) -> bool:
    selects = call.name == "getitem" and any(v.dtype == torch.bool for v in call.operands[1:])
    return selects or call.name in ("nonzero", "unique", "masked_select")


def _resized(case: Case, axis: int, size: int) -> tuple[int, Trace] | None:
    """The loss's trace with `axis` doubled or, if it refuses that, halved."""
    inputs = case.small.inputs
    for length in (2 * size, size // 2):
        if length > size:
            resized = tile(inputs, case.lead, axis, 2)
        else:
            resized = narrow(inputs, case.lead, axis, 0, length)
        try:
            sample = case.sample(
                resized, backward=False, limit=8 * len(case.small.trace.calls) + 99
            )
        except TooManyCalls:
            continue
        if length and sample.outcome.error is None:
            return length, sample.trace
    return None

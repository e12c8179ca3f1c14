"""`wrong-gradient`: autograd disagrees with finite differences.

A disagreement is an error only once its cause is found, because some causes are deliberate.
"""

import dataclasses
from collections.abc import Iterator

from setpoint.checks._case import CannotProbe, Case, Sample
from setpoint.checks._custom_backward import check_backward
from setpoint.checks._cuts import find_cuts, straight_through
from setpoint.checks._differences import Disagreement, disagreement
from setpoint.checks._report import NO_FIX, Finding, finding

CODE = "wrong-gradient"
# Torch's own operations whose gradient is, by design, not the derivative of their value.
_SURROGATES = ("ctc_loss", "gumbel_softmax", "fake_quantize")


def probe_wrong_gradient(case: Case) -> Iterator[Finding]:
    sample = case.comparable()
    if not sample.outcome.connected:
        raise CannotProbe("there is no gradient to test")
    found = [
        fault
        for function, args in sample.trace.functions.items()
        if (fault := check_backward(function, args)) is not None
    ]
    gap = disagreement(case.subject, sample.inputs)
    if gap is None:
        # A function can be wrong on its own, yet right in the way that this loss uses it.
        found = [dataclasses.replace(f, severity="warning") for f in found if f.severity != "note"]
    found += _cuts(case, sample, gap)
    if (
        gap
        and not found
        and not any(call.name.startswith(_SURROGATES) for call in sample.trace.calls)
    ):
        fix = (
            "Look for `torch.autograd.grad` without `create_graph=True`, a gradient hook, "
            "a write to `.data`, or a tensor that is rewrapped."
        )
        message = f"The gradient is not that of the loss: {gap}."
        found.append(finding(CODE, "warning", message, fix, case.subject.place))
    for item in found:
        yield dataclasses.replace(item, input=case.describe(sample.inputs, item.input))


def _cuts(case: Case, sample: Sample, gap: Disagreement | None) -> Iterator[Finding]:
    estimator = straight_through(sample.trace)
    if estimator and gap:
        message = "A straight-through estimator gives the gradient of a smoother loss."
        yield finding(CODE, "note", message, NO_FIX, estimator.place)
    cuts = [
        cut
        for cut in find_cuts(case, sample, flat=False)
        if cut.moves_loss and not (estimator and cut.call.place == estimator.place)
    ]
    # A term that passes through float32 or a step function hides from finite differences.
    lost = next((c for c in cuts if c.is_lost_term and (gap or c.loss_change > 1e-4)), None)
    if lost is not None:
        message = (
            f"One term counts in the loss but not in its gradient: {lost.spelling} cuts it off."
        )
        # Beside an estimator, it can be the exact value that the estimator stands in for.
        yield finding(CODE, "warning" if estimator else "error", message, lost.fix, lost.call.place)
    elif cuts and gap:
        message = f"The gradient takes the result of {cuts[0].spelling} for a constant: {gap}."
        fix = (
            "That is usual for a threshold, a weight or a normaliser. If the gradient should flow "
            "through it, keep it an attached tensor."
        )
        yield finding(CODE, "warning", message, fix, cuts[0].call.place)

"""`wrong-gradient`: autograd disagrees with finite differences.

A disagreement is an error only once its cause is found, because some causes are deliberate.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import NO_FIX, Finding, finding
from setpoint.checks.probes._custom_backward import check_backward
from setpoint.checks.probes._cuts import find_cuts, straight_through
from setpoint.checks.probes._differences import disagreement
from setpoint.checks.running._blame import where_defined
from setpoint.checks.running._subject import Sample

CODE = "wrong-gradient"
# Torch's own operations whose gradient is, by design, not the derivative of their value.
_SURROGATES = ("ctc_loss", "gumbel_softmax", "fake_quantize")


def probe_wrong_gradient(case: Case) -> Iterator[Finding]:
    sample = case.comparable()
    if not sample.outcome.connected:
        raise CannotProbe("there is no gradient to test")
    functions = sample.trace.functions
    found = [fault for pair in functions.items() if (fault := check_backward(*pair))]
    gap = disagreement(case.subject, sample.inputs)
    if gap is None:
        # A function can be wrong on its own, yet right in the way that this loss uses it.
        found = [replace(f, severity="warning") for f in found if f.severity != "note"]
    found += _cuts(case, sample, gap)
    if not found and gap and not any(c.name.startswith(_SURROGATES) for c in sample.trace.calls):
        fix = "Look for a gradient hook, a write to `.data`, or a tensor that is rewrapped."
        message = f"The gradient is not that of the loss: {gap}."
        found.append(finding(CODE, "warning", message, fix, case.subject.place))
    with contextlib.suppress(CannotProbe):
        if functions and not found and (gap := disagreement(case.subject, sample.inputs, order=2)):
            message = f"The second derivative is wrong, as a gradient penalty would show: {gap}."
            fix = (
                "Compute `backward` from the saved inputs with torch operations, or mark it "
                "`@once_differentiable`."
            )
            place = where_defined(next(iter(functions)).backward)
            found.append(finding(CODE, "warning", message, fix, place))
    for item in found:
        yield replace(item, input=case.describe(sample.inputs, item.input))


def _cuts(case: Case, sample: Sample, gap: str | None) -> Iterator[Finding]:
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
    if lost := next((c for c in cuts if c.is_lost_term and (gap or c.loss_change > 1e-4)), None):
        message = (
            f"One term counts in the loss but not in its gradient: {lost.spelling} cuts it off."
        )
        # Beside an estimator, it can be the exact value that the estimator stands in for.
        yield finding(CODE, "warning" if estimator else "error", message, lost.fix, lost.call.place)
    elif cuts and gap:
        cut = min(cuts, key=lambda cut: cut.is_deliberate)
        message = f"The gradient takes the result of {cut.spelling} for a constant: {gap}."
        fix = (
            "That is usual for a threshold, a weight or a normaliser, and `.detach()` says so. If "
            "the gradient should flow through it, keep it an attached tensor."
        )
        yield finding(
            CODE, "note" if cut.is_deliberate else "warning", message, fix, cut.call.place
        )

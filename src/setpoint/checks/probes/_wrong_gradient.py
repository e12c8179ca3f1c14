"""`wrong-gradient`: autograd disagrees with finite differences.

A disagreement is an error only once its cause is found, because some causes are deliberate.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from setpoint._torch import node_class
from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import NO_FIX, Finding, finding
from setpoint.checks.probes._custom_backward import check_backward
from setpoint.checks.probes._cuts import find_cuts, straight_through
from setpoint.checks.probes._differences import disagreement
from setpoint.checks.running._blame import where_defined
from setpoint.checks.running._custom_functions import subclasses_running

# Torch's own operations whose gradient is, by design, not the derivative of their value.
_SURROGATES = ("ctc_loss", "gumbel_softmax", "fake_quantize")
_TWICE = "Compute `backward` from the saved inputs, or mark it `@once_differentiable`."
_CONSTANT = "For a threshold, a weight or a normaliser, `.detach()` says so. Else keep it attached."


def probe(case: Case) -> Iterator[Finding]:
    inputs, outcome, trace = case.comparable()
    if not outcome.connected:
        raise CannotProbe("there is no gradient to test")
    uses = ((f, args) for code, args in trace.forwards.items() for f in subclasses_running(code))
    functions = {f: args for f, args in uses if node_class(f) in outcome.nodes}
    gap = disagreement(case.subject, inputs)
    if case.subject.has_large_model and not gap:
        functions = {}  # Testing them alone would copy the parameters many times.
    found = [fault for pair in functions.items() if (fault := check_backward(*pair))]
    if gap is None:
        # A function can be wrong on its own, yet right in the way that this loss uses it.
        found = [replace(f, severity="warning") for f in found if f.severity != "note"]
    found += _cuts(case, gap)
    if gap and not found and not any(call.name.startswith(_SURROGATES) for call in trace.calls):
        fix = "Look for a gradient hook, a write to `.data`, or a tensor that is rewrapped."
        found.append(finding("warning", f"The gradient is not that of the loss: {gap}.", fix))
    with contextlib.suppress(CannotProbe):
        if functions and not found and (gap := disagreement(case.subject, inputs, order=2)):
            place = where_defined(next(iter(functions)).backward)
            message = f"The second derivative is wrong: {gap}."
            found.append(finding("warning", message, _TWICE, place))
    yield from (replace(item, input=case.describe(inputs, item.input)) for item in found)


def _cuts(case: Case, gap: str | None) -> Iterator[Finding]:
    if (estimator := straight_through(case.small.trace)) and gap:
        message = "A straight-through estimator gives the gradient of a smoother loss."
        yield finding("note", message, NO_FIX, estimator.place)
    cuts = [cut for cut in find_cuts(case, flat=False) if cut.loss_change]
    cuts = [cut for cut in cuts if not estimator or cut.call.place != estimator.place]
    # A term that passes through float32 or a step function hides from finite differences.
    if cut := next((c for c in cuts if c.is_lost_term and (gap or c.loss_change > 1e-4)), None):
        message = f"One term is in the loss but not in its gradient: {cut.spelling} cuts it off."
        # Beside an estimator, it can be the exact value that the estimator stands in for.
        yield finding("warning" if estimator else "error", message, cut.fix, cut.call.place)
    elif gap and (cut := min(cuts, key=lambda cut: cut.deliberate, default=None)):
        message = f"The gradient takes the result of {cut.spelling} for a constant: {gap}."
        yield finding("note" if cut.deliberate else "warning", message, _CONSTANT, cut.call.place)

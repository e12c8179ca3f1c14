"""`batch-dependence`: the loss of a batch is not the mean over its parts."""

import math
from collections.abc import Iterator

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._outcome import Inputs
from setpoint.checks._report import Finding, Severity, finding
from setpoint.checks._resize import narrow, tile

CODE = "batch-dependence"


def probe_batch_dependence(case: Case) -> Iterator[Finding]:
    case.batched()
    inputs = case.comparable().inputs
    for mask in case.masks:
        if mask.valid(inputs).all():
            inputs = mask.thinned(inputs)
    size = len(inputs[case.lead])
    whole = _value(case, inputs)
    if case.subject.random.advanced():
        raise CannotProbe("the loss is random")
    if size < 2:
        raise CannotProbe("the batch has one sample")
    half = size // 2
    first = _value(case, narrow(inputs, case.lead, 0, 0, half))
    second = _value(case, narrow(inputs, case.lead, 0, half, size - half))
    mean = (half * first + (size - half) * second) / size
    if math.isclose(whole, mean, rel_tol=2e-5, abs_tol=1e-7):
        return
    severity: Severity = "note"
    message = f"The batch gives {whole:.6g} and its two halves average {mean:.6g}"
    if math.isclose(whole, first + second, rel_tol=2e-5):
        message += ": the loss is a sum, so its gradient grows with the batch."
        fix = "Divide by the batch size, or scale the learning rate with it."
    elif math.isclose(mean, 2 * whole, rel_tol=0.3) and _halves_when_doubled(case, inputs, whole):
        severity = "warning"
        message += ": the loss shrinks as the batch grows."
        fix = "Divide by the batch size once. `mean()` has done so already."
    else:
        message += ", so accumulation and DDP train on another loss than one large batch does."
        fix = (
            "Nothing, if samples are meant to interact. For a masked mean, weight each part by "
            'its count of valid elements, or use `reduction="sample_mean"`.'
        )
    yield finding(CODE, severity, message, fix, case.subject.place, "the batch, split in two")


def _value(case: Case, inputs: Inputs) -> float:
    outcome = case.run(inputs, backward=False)
    if not outcome.healthy:
        raise CannotProbe("the loss gives no finite value on another batch size")
    return sum(float(term.double().mean()) for term in outcome.terms.values())


def _halves_when_doubled(case: Case, inputs: Inputs, whole: float) -> bool:
    try:
        doubled = _value(case, tile(inputs, case.lead, 0, 2))
    except CannotProbe:
        return False
    return math.isclose(2 * doubled, whole, rel_tol=1e-4)

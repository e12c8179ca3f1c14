"""`wrong-optimum`: the loss is worse at a perfect prediction than away from it."""

from collections.abc import Iterator

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Finding, finding
from setpoint.checks.inputs._variations import PERFECT

_FIX = "A similarity or a likelihood is highest at its target: return `1 - x` or `-x`."


def probe(case: Case) -> Iterator[Finding]:
    (inputs, given, trace), masks = case.comparable(), case.roles.masks
    if not case.roles.targets:
        raise CannotProbe("no input acts as a target")
    known = {*case.subject.predictions, *case.roles.targets, *(mask.name for mask in masks)}
    # Another input may ask for it, as a negative advantage or the label of a pair does.
    others = [inputs[name] for term in trace.terms for name in term.sources - known]
    others = [tensor for tensor in others if tensor.numel() > 1]
    for role in [role for role in case.roles.predictions if role.pull < 0][:1]:
        if any(role.link or role.class_axis or tensor.min() <= 0 for tensor in others):
            return
        best = case.run({**inputs, role.name: role.perfect(inputs, masks)}, backward=False)
        if best.total >= given.total:
            message = f"Training drives `{role.name}` away from `{role.target}`: the loss is "
            message += f"{best.value:.4g} where they agree, and {given.value:.4g} as given."
            yield finding("warning", message, _FIX, case.last_line, PERFECT)

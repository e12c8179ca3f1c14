"""`wrong-optimum`: the loss is worse at a perfect prediction than away from it."""

from collections.abc import Iterator

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Finding, finding
from setpoint.checks.inputs._variations import PERFECT

CODE = "wrong-optimum"
_FIX = (
    "A similarity or a likelihood is highest at its target: return `1 - x` or `-x`. Otherwise, "
    "check which way round the labels are."
)


def probe_wrong_optimum(case: Case) -> Iterator[Finding]:
    sample, masks = case.comparable(), case.roles.masks
    if not case.roles.targets:
        raise CannotProbe("no input acts as a target")
    known = {*case.subject.predictions, *case.roles.targets, *(mask.name for mask in masks)}
    read = {name for term in sample.trace.terms for name in term.sources}
    # Another input may ask for that, as a negative advantage or the label of a pair does.
    is_asked = any(sample.inputs[name].numel() > 1 for name in read - known)
    for role in case.roles.predictions:
        if role.pull < 0 and not is_asked:
            perfect = {**sample.inputs, role.name: role.perfect(sample.inputs, masks)}
            best, given = case.run(perfect, backward=False), sample.outcome
            if best.error is None and not best.total < given.total:
                message = (
                    f"Training drives `{role.name}` away from `{role.target}`: the loss is "
                    f"{best.value:.4g} where they agree, and {given.value:.4g} as given."
                )
                yield finding(CODE, "warning", message, _FIX, case.last_line, PERFECT)
                return

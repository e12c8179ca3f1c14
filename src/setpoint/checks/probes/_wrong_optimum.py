"""`wrong-optimum`: training drives a prediction away from its target."""

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Findings, finding
from setpoint.checks.inputs._variations import PERFECT

NO_TARGET = "no input is a target. If one is, pass it through `sp.checks.as_target`"
_NEGATE = (
    "A similarity or a likelihood is highest at its target: use `1 - x` or `-x`. "
    "If it is meant to repel, pass that input through `sp.checks.as_data`."
)


def probe(case: Case) -> Findings:
    (inputs, given, trace), masks = case.comparable(), case.roles.masks
    if (role := next((role for role in case.roles.predictions if role.target), None)) is None:
        raise CannotProbe(NO_TARGET)
    known = {role.name, role.target, *(mask.name for mask in masks), *case.subject.parameters}
    sources = {name for term in trace.terms for name in term.sources}
    # Another input may ask for it, as a negative advantage or the label of a pair does.
    if any(inputs[name].numel() > 1 and inputs[name].min() <= 0 for name in sources - known):
        return
    pred, best = inputs[role.name], role.perfect(inputs, masks)

    def loss(point: torch.Tensor, error: float) -> float:
        return case.total(inputs | {role.name: point + error * (pred - best)})

    # A peak falls off on both sides, but scores have only one. It must also come from matching
    # the target, and not from having values like the target's.
    sides = (1, -1) if role.is_plain and not role.bounded else (1,)
    is_peak = all(loss(best, 0.1 * side) > loss(best, 0.9 * side) for side in sides)
    matched, unmatched = loss(best, 0.1), loss(best.roll(1 + best.numel() // 3), 0.1)
    if is_peak and matched - unmatched > 0.1 * (abs(matched) + abs(unmatched)):
        value = case.run(inputs | {role.name: best}, backward=False).value
        message = f"Training drives `{role.name}` away from `{role.target}`: the loss is "
        message += f"{value:.4g} where they agree, and {given.value:.4g} as given."
        yield finding("warning", message, _NEGATE, case.last_line, PERFECT)

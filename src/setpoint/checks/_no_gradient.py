"""`no-gradient`: the graph is cut, or the loss is flat."""

from collections.abc import Iterator

import torch
from torch import nn

from setpoint.checks._case import Case
from setpoint.checks._cuts import KEEP_GRAPH, Cut, find_cuts, straight_through
from setpoint.checks._outcome import Inputs, Outcome, distance
from setpoint.checks._report import Finding, Severity, finding
from setpoint.checks._roles import bounds, magnitude, noise, words
from setpoint.checks._trace import ancestors

CODE = "no-gradient"
_TOTAL_WORDS = {"loss", "total"}
_METRIC_WORDS = {"acc", "accuracy", "metric", "psnr", "count"}
_CLAMPS = {"clamp", "clamp_min", "clip", "relu", "max", "maximum", "hardtanh"}
_STUCK = "The gradient is zero although the loss is not, so training cannot recover from here."
_UNCLAMP = (
    "A `clamp` or a saturated activation passes no gradient outside its range. Use `softplus`, "
    "or `sp.losses.safe.log` in place of a clamped logarithm."
)


def probe_no_gradient(case: Case) -> Iterator[Finding]:
    outcome = case.working.outcome
    yield from _parameters(case)
    if not outcome.terms:
        message = f"The loss returned a {outcome.returned}, not a tensor, so it has no gradient."
        cut = next((cut for cut in find_cuts(case, case.small)), None)
        yield finding(
            CODE, "error", message, KEEP_GRAPH, cut.call.place if cut else case.subject.place
        )
    elif not outcome.connected:
        yield _disconnected(case)
    elif case.finite() and not _has_slope(case.working.inputs, outcome):
        yield _flat(case)
    else:
        yield from _detached_terms(case)
        yield from _dead_below_zero(case)
        yield from _flat_terms(case)


def _has_slope(inputs: Inputs, outcome: Outcome) -> bool:
    """Whether the gradient is more than the rounding error of a constant."""
    reach = sum(float(g.abs().sum()) * magnitude(inputs[n]) for n, g in outcome.gradients.items())
    return reach > 1e-6 * abs(outcome.total)


def _culprit(case: Case) -> Cut | None:
    cuts = list(find_cuts(case, case.small))
    return next((cut for cut in cuts if cut.moves_loss), cuts[0] if cuts else None)


def _disconnected(case: Case) -> Finding:
    if _elsewhere(case)[1]:
        message = "The result is not attached to the graph here, though it is on other inputs."
        fix = "Where there is nothing to score, return `pred.sum() * 0`, which stays attached."
        return finding(CODE, "error", message, fix, case.subject.place)
    cut = _culprit(case)
    if cut is None:
        message = f"The result is not connected to `{case.lead}`, so nothing can learn from it."
        fix = f"Check that the loss uses `{case.lead}`, and that it is the prediction. {KEEP_GRAPH}"
        return finding(CODE, "error", message, fix, case.subject.place)
    message = f"No gradient reaches `{case.lead}`: {cut.spelling} cuts the graph."
    return finding(CODE, "error", message, cut.fix, cut.call.place)


def _elsewhere(case: Case) -> tuple[bool, bool]:
    """Whether other predictions, under a full mask, give another loss, and a gradient."""
    inputs = case.small.inputs
    for mask in case.masks:
        inputs = mask.replaced(inputs, torch.ones_like(mask.valid(inputs)))
    varies = False
    for scale, shift in ((1, 0), (1, 0.1), (0.01, 0), (0, 1), (-1, 0), (10, 3), (1, -2)):
        other = dict(inputs)
        for name in case.subject.predictions:
            other[name] = scale * inputs[name] + shift * noise(inputs[name])
        outcome = case.run(other)
        if outcome.healthy:
            if _has_slope(other, outcome):
                return True, True
            varies = varies or distance(case.small.outcome.terms, outcome.terms) > 1e-4
    return varies, False


def _flat(case: Case) -> Finding:
    varies, learns = _elsewhere(case)
    at_zero = abs(case.working.outcome.total) < 1e-6
    cut = None if learns else _culprit(case)
    if cut is not None and (cut.moves_loss or varies):
        message = f"The gradient is zero everywhere: {cut.spelling} makes the loss flat."
        return finding(CODE, "error", message, cut.fix, cut.call.place)
    severity: Severity
    if learns and (at_zero or _is_perfect(case)):
        severity, message = "note", "The loss is at its minimum here, so the gradient is zero."
        fix = "Check again with a prediction that is off, so that the gradient can be tested."
    elif learns:
        severity, message, fix = "warning", _STUCK, _UNCLAMP
    else:
        severity = "warning" if at_zero and not varies else "error"
        message = f"The gradient is zero for every `{case.lead}` that was tried."
        fix = (
            "Look for a step function, or for an operation that cancels the prediction, such as "
            "a softmax over an axis of length 1."
        )
    return finding(CODE, severity, message, fix, case.subject.place)


def _is_perfect(case: Case) -> bool:
    inputs, target = case.working.inputs, case.roles[0].target
    return target is not None and distance({"": inputs[case.lead]}, {"": inputs[target]}) < 1e-6


def _flat_terms(case: Case) -> Iterator[Finding]:
    sample = case.comparable()
    if straight_through(sample.trace) or sample.trace.functions:
        return
    for cut in find_cuts(case, sample, flat=True):
        if cut.is_lost_term:
            message = f"One term adds to the loss but not to its gradient: {cut.spelling} is flat."
            yield finding(CODE, "warning", message, cut.fix, cut.call.place)
            return


def _dead_below_zero(case: Case) -> Iterator[Finding]:
    """A clamp that guards a positive prediction leaves a negative one where it is."""
    inputs, role = case.small.inputs, case.roles[0]
    if role.probability or role.target is None or bounds(inputs[role.name])[0] < 0:
        return
    negative = case.sample({**inputs, role.name: -inputs[role.name]})
    outcome = negative.outcome
    is_worse = outcome.healthy and outcome.total > case.small.outcome.total
    calls = (call for call in negative.trace.calls if call.name in _CLAMPS and call.live)
    clamps = [call for call in calls if role.target not in call.live[0].sources]
    if is_worse and clamps and not outcome.gradients[role.name].any():
        yield finding(CODE, "warning", _STUCK, _UNCLAMP, clamps[0].place, "a negative prediction")


def _detached_terms(case: Case) -> Iterator[Finding]:
    """Returned terms that depend on the prediction and have no gradient."""
    outcome, results = case.working.outcome, case.working.trace.results
    has_total = len(outcome.terms) == 1 and words(*outcome.terms) == {"result"}
    has_total |= any(words(name) <= _TOTAL_WORDS for name in outcome.terms)
    for name, tensor in outcome.detached.items():
        if not tensor.is_floating_point() or case.lead not in results[name].sources:
            continue
        calls = {value.call for value in ancestors(results[name]) if not value.requires_grad}
        cut = next((c for c in case.working.trace.calls if c in calls and c.live), None)
        severity: Severity = "warning"
        # Beside a total, or in a container of its own, it is there to be logged.
        if has_total or words(name) & _METRIC_WORDS or name.count("[") > 1:
            severity = "note"
        elif words(name) <= _TOTAL_WORDS:
            severity = "error"
        yield finding(
            CODE,
            severity,
            f"`{name}` has no gradient, so adding it to the loss trains nothing.",
            "That is right for a value that is only logged. Otherwise, do not detach it.",
            cut.place if cut else case.subject.place,
        )


def _parameters(case: Case) -> Iterator[Finding]:
    loss = case.subject.loss
    if not isinstance(loss, nn.Module) or loss is case.subject.model:
        return
    names = [name for name, parameter in loss.named_parameters() if parameter.requires_grad]
    if names:
        listed = ", ".join(f"`{name}`" for name in names[:3]) + " and more" * (len(names) > 3)
        yield finding(
            CODE,
            "warning",
            f"The loss has trainable parameters ({listed}), which an optimizer built from the "
            "model alone never updates.",
            "Add `loss.parameters()` to the optimizer, or freeze them with "
            "`loss.requires_grad_(False)`.",
            case.subject.place,
        )

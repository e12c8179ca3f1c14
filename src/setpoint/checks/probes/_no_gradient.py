"""`no-gradient`: the graph is cut, or the loss is flat."""

from collections.abc import Iterator

from torch import nn

from setpoint.checks._case import Case
from setpoint.checks._report import NO_FIX, Finding, Severity, finding
from setpoint.checks.inputs._values import bounds, magnitude, noise
from setpoint.checks.probes._cuts import KEEP_GRAPH, Cut, find_cuts, straight_through
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._tensors import Inputs, distance
from setpoint.checks.running._terms import depth, is_total, key_words
from setpoint.checks.running._trace import HOST_READS, RESHAPES, ancestors

CODE = "no-gradient"
_CLAMPS = {"clamp", "clamp_min", "clip", "relu", "max", "maximum", "hardtanh"}
_STUCK = "The gradient is zero although the loss is not, so training cannot recover from here."
_UNCLAMP = (
    "A `clamp` or a saturated activation passes no gradient outside its range. Use `softplus`, "
    "or `sp.losses.safe.log` in place of a clamped logarithm."
)


def probe_no_gradient(case: Case) -> Iterator[Finding]:
    outcome, loss = case.working.outcome, case.subject.loss
    held = loss.named_parameters() if isinstance(loss, nn.Module) else ()
    trained = [name for name, parameter in held if id(parameter) in outcome.leaves]
    if trained:
        message = f"The loss has trainable parameters, such as `{trained[0]}`."
        fix = "Add `loss.parameters()` to the optimizer, or call `loss.requires_grad_(False)`."
        yield finding(CODE, "note", message, fix, case.subject.place)
    if not outcome.terms:
        kind = outcome.returned.__name__
        message = f"The loss returned a {kind}, not a tensor, so it has no gradient."
        cut = next(find_cuts(case, case.small), None)
        place = cut.call.place if cut else case.subject.place
        yield finding(CODE, "error", message, KEEP_GRAPH, place)
    elif not outcome.connected:
        yield _disconnected(case)
    elif case.finite() and not _has_slope(case.working.inputs, outcome):
        yield _flat(case)
    else:
        unreached = [name for name in case.subject.declared if name not in outcome.connected]
        found = [_unreached(case, name) for name in unreached if case.small.inputs[name].numel()]
        yield from sorted(found, key=lambda f: (f.severity != "error", f.severity != "warning"))[:1]
        yield from _detached_results(case)
        yield from _dead_below_zero(case)
        yield from _flat_terms(case)


def _has_slope(inputs: Inputs, outcome: Outcome) -> bool:
    """Whether the gradient is more than the rounding error of a constant."""
    reach = sum(float(g.norm(1)) * magnitude(inputs[n]) for n, g in outcome.gradients.items())
    return reach > 1e-6 * abs(outcome.total)


def _culprit(case: Case, name: str | None = None) -> Cut | None:
    cuts = [cut for cut in find_cuts(case, case.small) if name in (None, *cut.call.sources)]
    return next((cut for cut in cuts if cut.moves_loss), cuts[0] if cuts else None)


def _disconnected(case: Case) -> Finding:
    name = case.subject.predictions[0]
    held = (tensor for _, tensor in case.subject.state.tensors.values())
    # A critic's loss detaches its inputs, and trains the network that it holds.
    trains = any(id(t) in case.working.outcome.leaves and t.ndim > 1 for t in held)
    if _elsewhere(case)[1]:
        message = "The result is not attached to the graph here, though it is on other inputs."
        fix = "Where there is nothing to score, return `pred.sum() * 0`, which stays attached."
        return finding(CODE, "error", message, fix, case.subject.place)
    if (cut := _culprit(case)) is None:
        message = f"The result is not connected to `{name}`, so nothing can learn from it."
        fix = f"Check that the loss uses `{name}`, and that it is the prediction. {KEEP_GRAPH}"
        return finding(CODE, "warning" if trains else "error", message, fix, case.subject.place)
    message = f"No gradient reaches `{name}`: {cut.spelling} cuts the graph."
    return finding(CODE, "warning" if trains else "error", message, cut.fix, cut.call.place)


def _unreached(case: Case, name: str) -> Finding:
    """One of several predictions has no gradient. That is right for a teacher or a baseline."""
    trace, cut = case.small.trace, _culprit(case, name)
    severity: Severity
    if cut is None or not cut.moves_loss:
        uses = [call for call in trace.calls if name in call.sources]
        logged = any(name in value.sources for value in trace.results.values()) or cut is not None
        dropped = any(call.name not in RESHAPES for call in uses) and not logged
        # A model's output holds more than any one loss reads, but a list holds things of one kind.
        expected = name in case.subject.arguments or name[-2:-1].isdigit()
        severity = "note" if logged or not (expected or dropped) else "warning"
        if dropped and trace.is_complete and not any(c.name in HOST_READS for c in uses):
            severity = "error" if any(call.sources - {name} for call in uses) else severity
        message = f"`{name}` requires grad, and the loss does not depend on it."
        fix = "Add its term to the total: look for `=` in place of `+=`, or the wrong variable."
        return finding(CODE, severity, message, fix, uses[-1].place if uses else case.subject.place)
    # What is subtracted from a prediction, like a target or an old policy's score, is a constant.
    is_reference = name in case.roles.targets or any(
        call.name == "sub"
        and call.live
        and name in call.sources
        and name not in call.live[0].sources
        for call in trace.calls
    )
    own_term = any(not v.requires_grad and name in v.sources for v in trace.summands())
    is_fault = cut.is_lost_term or own_term or not (cut.is_deliberate or cut.flat)
    severity = "note" if not is_fault or (is_reference and not cut.is_lost_term) else "error"
    message = f"No gradient reaches `{name}`: {cut.spelling} cuts the graph."
    if severity == "error" and cut.flat:
        severity = "warning"
    return finding(
        CODE, severity, message, NO_FIX if severity == "note" else cut.fix, cut.call.place
    )


def _elsewhere(case: Case) -> tuple[bool, bool]:
    """Whether other predictions, under full masks, give another loss, and a gradient."""
    inputs, varies = case.small.inputs, False
    for mask in case.roles.masks:
        inputs = mask.replaced(inputs, True)
    for scale, shift in ((1, 0), (1, 0.1), (0.01, 0), (0, 1), (-1, 0), (10, 3), (1, -2)):
        other = dict(inputs)
        for seed, name in enumerate(case.subject.predictions):
            other[name] = noise(inputs[name], seed).mul_(shift).add_(inputs[name], alpha=scale)
        outcome = case.run(other)
        if outcome.healthy:
            if _has_slope(other, outcome):
                return True, True
            varies = varies or distance(case.small.outcome.terms, outcome.terms) > 1e-4
    return varies, False


def _flat(case: Case) -> Finding:
    (varies, learns), inputs = _elsewhere(case), case.working.inputs
    at_zero = abs(case.working.outcome.total) < 1e-6
    cut = None if learns else _culprit(case)
    if cut is not None and (cut.moves_loss or varies):
        message = f"The gradient is zero everywhere: {cut.spelling} makes the loss flat."
        return finding(CODE, "error", message, cut.fix, cut.call.place)
    is_perfect = any(
        role.target and distance({"": inputs[role.name]}, {"": inputs[role.target]}) < 1e-6
        for role in case.roles.predictions
    )
    severity: Severity
    if learns and (at_zero or is_perfect):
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


def _flat_terms(case: Case) -> Iterator[Finding]:
    sample = case.comparable()
    if not straight_through(sample.trace) and not sample.trace.functions:
        for cut in [cut for cut in find_cuts(case, sample, flat=True) if cut.is_lost_term][:1]:
            message = f"One term adds to the loss but not to its gradient: {cut.spelling} is flat."
            yield finding(CODE, "warning", message, cut.fix, cut.call.place)


def _dead_below_zero(case: Case) -> Iterator[Finding]:
    """A clamp that guards a positive prediction leaves a negative one where it is."""
    inputs = case.small.inputs
    for role in case.roles.predictions[:1]:
        if role.bounded or not role.pull or bounds(inputs[role.name])[0] < 0:
            return
        negative = case.sample({**inputs, role.name: -inputs[role.name]})
        outcome = negative.outcome
        is_worse = outcome.healthy and outcome.total > case.small.outcome.total
        calls = (call for call in negative.trace.calls if call.name in _CLAMPS and call.live)
        clamps = [call for call in calls if role.target not in call.sources]
        if is_worse and clamps and not outcome.gradients[role.name].any():
            where = "a negative prediction"
            yield finding(CODE, "warning", _STUCK, _UNCLAMP, clamps[0].place, where)


def _detached_results(case: Case) -> Iterator[Finding]:
    """A dict of terms with no total is there to be added up. Anything else may be a metric."""
    trace = case.working.trace
    if case.working.outcome.returned in (tuple, list) or any(map(is_total, case.subject.terms)):
        return
    trained = {value for term in trace.terms for value in ancestors(term)}
    for name, value in trace.results.items():
        if not value.requires_grad and depth(name) == 1 and value.dtype.is_floating_point:
            calls = {part.call for part in ancestors(value) if not part.requires_grad}
            cut = next((call for call in trace.calls if call in calls and call.live), None)
            if cut is None or (cut.live[0] in trained and cut is value.call):
                continue
            made_by = cut.live[0].call.name if cut.live[0].call and cut is value.call else ""
            if "loss" in key_words(name) or made_by.endswith("_loss"):
                message = f"`{name}` has no gradient, so adding it to the loss trains nothing."
                fix = "That is right for a value that is only logged. Otherwise, do not detach it."
                yield finding(
                    CODE, "error" if is_total(name) else "warning", message, fix, cut.place
                )

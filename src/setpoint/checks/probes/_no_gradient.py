"""`no-gradient`: the graph is cut, or the loss is flat."""

from torch import nn

from setpoint.checks._case import Case
from setpoint.checks._report import NO_FIX, Finding, Findings, Severity, finding, rank
from setpoint.checks.inputs._values import bounds, magnitude, noise
from setpoint.checks.probes._cuts import KEEP_GRAPH, Cut, find_cuts, straight_through
from setpoint.checks.running._outcome import Outcome, depth, is_total, key_words
from setpoint.checks.running._tensors import Inputs, distance
from setpoint.checks.running._trace import RESHAPES, Trace

_CLAMPS = {"clamp", "clamp_min", "clip", "relu", "max", "maximum", "hardtanh"}
_STUCK = "The gradient is zero although the loss is not, so training cannot recover from here."
_UNCLAMP = "A clamp passes no gradient outside its range. Use `softplus` or `sp.losses.safe.log`."
_USE = "Check that its term is in the total: look for `=` in place of `+=`, or a wrong variable."


def probe(case: Case) -> Findings:
    (inputs, outcome, trace), loss = case.working, case.subject.loss
    held = loss.named_parameters() if isinstance(loss, nn.Module) else ()
    for name in [name for name, parameter in held if id(parameter) in outcome.leaves][:1]:
        fix = "Add `loss.parameters()` to the optimizer, or call `loss.requires_grad_(False)`."
        yield finding("note", f"The loss has trainable parameters, such as `{name}`.", fix)
    if not outcome.terms:
        message = f"The loss returned a {outcome.returned.__name__}, not a tensor."
        cut = _culprit(case)
        yield finding("error", message, KEEP_GRAPH, cut.call.place if cut else None)
    elif not outcome.connected:
        yield _disconnected(case)
    elif outcome.healthy and not _has_slope(inputs, outcome):
        yield _flat(case)
    else:
        case.comparable()
        names = [n for n in case.subject.declared if n not in outcome.connected]
        names = [name for name in names if inputs[name].numel()]
        yield from sorted((_unreached(case, name) for name in names), key=rank)[:1]
        yield from _detached_results(case)
        yield from _dead_below_zero(case)
        yield from _constant_terms(recorded := case.record())
        yield from () if names else _discarded(recorded)
        cuts = () if straight_through(trace) or trace.forwards else find_cuts(case, flat=True)
        for cut in [cut for cut in cuts if cut.is_lost_term][:1]:
            message = f"One term adds to the loss but not to its gradient: {cut.spelling} is flat."
            # A step inside an elementwise formula may only join two pieces of it.
            terms = (v for v in case.small.trace.summands(scalars=True) if not v.requires_grad)
            is_term = any(cut.call in v.history() and v.sources & case.roles.targets for v in terms)
            yield finding("error" if is_term else "warning", message, cut.fix, cut.call.place)


def _has_slope(inputs: Inputs, outcome: Outcome) -> bool:
    """Whether the gradient is more than the rounding error of a constant."""
    reach = sum(float(g.norm(1)) * magnitude(inputs[n]) for n, g in outcome.gradients.items())
    return reach > 1e-6 * abs(outcome.total)


def _culprit(case: Case, name: str | None = None) -> Cut | None:
    return min(find_cuts(case, of=name), key=lambda cut: not cut.loss_change, default=None)


def _disconnected(case: Case) -> Finding:
    if _elsewhere(case)[1]:
        message = "The result is not attached to the graph here, though it is on other inputs."
        return finding("error", message, "With nothing to score, return `(pred * 0).sum()`.")
    # A critic's loss detaches its inputs, and trains the network that it holds.
    held, name = case.subject.state.tensors.values(), case.subject.predictions[0]
    trains = any(id(t) in case.working.outcome.leaves and t.ndim > 1 for _, t in held)
    severity: Severity = "warning" if trains else "error"
    if cut := _culprit(case):
        message = f"No gradient reaches `{name}`: {cut.spelling} cuts the graph."
        return finding(severity, message, cut.fix, cut.call.place)
    return finding(severity, f"The result is not connected to `{name}`.", f"{_USE} {KEEP_GRAPH}")


def _unreached(case: Case, name: str) -> Finding:
    """One of several predictions has no gradient. That is right for a teacher or a baseline."""
    trace, cut = case.small.trace, _culprit(case, name)
    uses = [call for call in trace.reading(name) if call.name not in RESHAPES]
    if cut is None or not cut.loss_change:
        # A model's output holds more than any one loss reads, but a list holds things of one kind.
        is_expected = uses or name in case.subject.arguments or name[-2:-1].isdigit()
        is_logged = cut or any(name in value.sources for value in trace.results.values())
        is_dropped = trace.is_complete and any(call.sources - {name} for call in uses)
        severity: Severity = "error" if is_dropped else "warning"
        severity = severity if is_expected and not is_logged else "note"
        message = f"`{name}` requires grad, and the loss does not depend on it."
        return finding(severity, message, _USE, uses[-1].place if uses else None)
    # What is subtracted from a prediction, like a target or an old policy's score, is a constant.
    subtracted = (c for c in uses if c.name == "sub" and c.live and name not in c.live[0].sources)
    is_reference = name in case.roles.targets or any(subtracted)
    has_own_term = any(name in v.sources and not v.requires_grad for v in trace.summands())
    is_fault = cut.is_lost_term or (not is_reference and (has_own_term or not cut.deliberate))
    message = f"No gradient reaches `{name}`: {cut.spelling} cuts the graph."
    if is_fault and not cut.flat:
        return finding("error", message, cut.fix, cut.call.place)
    return finding("note", message, NO_FIX, cut.call.place)


def _elsewhere(case: Case) -> tuple[bool, bool]:
    """Whether other predictions, under full masks, give another loss, and a gradient."""
    inputs, varies = case.small.inputs, False
    for mask in case.roles.masks:
        inputs = mask.replaced(inputs, True)
    for scale, shift in ((1, 0), (1, 0.1), (0.01, 0), (0, 1), (-1, 0), (10, 3), (1, -2)):
        other = dict(inputs)
        for seed, name in enumerate(case.subject.predictions):
            other[name] = noise(inputs[name], seed).mul_(shift).add_(inputs[name], alpha=scale)
        if (outcome := case.run(other)).healthy and _has_slope(other, outcome):
            return True, True
        varies |= outcome.healthy and distance(case.small.outcome.terms, outcome.terms) > 1e-4
    return varies, False


def _flat(case: Case) -> Finding:
    (varies, learns), (inputs, outcome, _) = _elsewhere(case), case.working
    at_zero = abs(outcome.total) < 1e-6
    if learns:
        pairs = [(inputs[r.name], inputs[r.target]) for r in case.roles.predictions if r.target]
        if at_zero or any(distance({"": pred}, {"": target}) < 1e-6 for pred, target in pairs):
            fix = "Check again with a prediction that is off, so that the gradient can be tested."
            return finding("note", "The loss is at its minimum here, so it has no gradient.", fix)
        return finding("warning", _STUCK, _UNCLAMP)
    if (cut := _culprit(case)) and (cut.loss_change or varies):
        message = f"The gradient is zero everywhere: {cut.spelling} makes the loss flat."
        return finding("error", message, cut.fix, cut.call.place)
    message = f"The gradient is zero for every `{case.lead}` that was tried."
    fix = "Look for a step function, or for what cancels it, such as a softmax over one element."
    # A loss can be 0 because this batch has nothing to score.
    calls = (c for c in case.small.trace.calls if c.name.endswith(("softmax", "cross_entropy")))
    has_one_class = any(c.axis and c.operands[0].shape[c.axis] == 1 for c in calls)
    is_idle = at_zero and not varies and not has_one_class
    return finding("warning" if is_idle else "error", message, fix)


def _constant_terms(trace: Trace) -> Findings:
    """A difference of an input with itself, which is always 0, has a wrong variable."""
    errors = (c for c in trace.calls if c.name.endswith(("_loss", "kl_div", "sub")))
    for call in (c for c in errors if len(c.sources) == 1 and c.outputs[0].data is not None):
        sides = [v for v in call.operands if v.data is not None and v.data.float().std() > 0]
        is_alike = sides[1:] and len({(len(v.history()), v.requires_grad) for v in sides}) == 1
        if is_alike and (call.outputs[0].data.abs() < 1e-6).all():
            message = f"`{call.name}` compares `{min(call.sources)}` with itself."
            yield finding("warning", message, _USE, call.place)


def _discarded(trace: Trace) -> Findings:
    """A term that the loss computes, and then neither adds up nor reports."""
    read = {*trace.results.values(), *(value for call in trace.calls for value in call.inputs)}
    # A helper may return more than its caller needs, and a 0 may stand by for an empty batch.
    own = (c for c in trace.calls if c.live and not (c.in_helper or c.in_place))
    for call in own if trace.is_complete else ():
        scalars = [v for v in call.outputs if v.requires_grad and not v.shape and v.data]
        if scalars and read.isdisjoint(call.outputs):
            yield finding("warning", "One term is computed, and then lost.", _USE, call.place)


def _dead_below_zero(case: Case) -> Findings:
    """A clamp that guards a positive prediction leaves a negative one where it is."""
    inputs, given, _ = case.small
    for role in case.roles.predictions[:1]:
        if role.pull and not role.bounded and bounds(inputs[role.name])[0] >= 0:
            _, outcome, trace = case.sample({**inputs, role.name: -inputs[role.name]})
            clamps = [c for c in trace.calls if c.name in _CLAMPS and c.sources == {role.name}]
            is_worse = outcome.healthy and outcome.total > given.total
            if clamps and is_worse and not outcome.has_gradient:
                yield finding("warning", _STUCK, _UNCLAMP, clamps[0].place, "a negative prediction")


def _detached_results(case: Case) -> Findings:
    """A dict of terms with no total is there to be added up. Anything else may be a metric."""
    _, outcome, trace = case.working
    has_total = outcome.returned in (tuple, list) or any(map(is_total, case.subject.terms))
    trained = {call for term in trace.terms for call in term.history()}
    for name, value in trace.results.items() if not has_total else ():
        made_by = value.call.live[0].call if value.call and value.call.live else None
        is_cut = depth(name) == 1 and not value.requires_grad and made_by not in trained
        is_term = "loss" in key_words(name) or (made_by and made_by.name.endswith("_loss"))
        if is_cut and is_term and value.call and value.sources & {*case.subject.predictions}:
            message = f"`{name}` has no gradient, so adding it to the loss trains nothing."
            fix = "That is right for a value that is only logged. Otherwise, do not detach it."
            yield finding("error" if is_total(name) else "warning", message, fix, value.call.place)

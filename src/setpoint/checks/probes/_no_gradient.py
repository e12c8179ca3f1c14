"""`no-gradient`: the graph is cut, or the loss is flat."""

from numbers import Real

from setpoint.checks._case import Case
from setpoint.checks._report import NO_FIX, Finding, Findings, Severity, finding, rank
from setpoint.checks.inputs._values import magnitude, noise
from setpoint.checks.probes._cuts import KEEP_GRAPH, Cut, find_cuts, straight_through, summands
from setpoint.checks.running._outcome import Outcome, is_total, key_words
from setpoint.checks.running._tensors import Inputs, distance
from setpoint.checks.running._trace import RESHAPES

_STUCK = "The gradient is zero although the loss is not, so training cannot recover from here."
_UNCLAMP = "A clamp passes no gradient outside its range. Use `softplus` or `sp.losses.safe.log`."
_USE = "Check that its term is in the total: look for `=` in place of `+=`, or a wrong variable."


def probe(case: Case) -> Findings:
    inputs, outcome, trace = case.small
    if not outcome.terms or issubclass(outcome.returned, Real):
        message, cut = (
            f"The loss returned a {outcome.returned.__name__}, not a tensor.",
            _culprit(case),
        )
        yield finding("error", message, KEEP_GRAPH, cut.call.place if cut else None)
    elif not outcome.connected:
        yield _disconnected(case)
    elif outcome.healthy and not _has_slope(inputs, outcome):
        yield _flat(case)
    else:
        case.comparable()
        names = [n for n in case.subject.declared if n not in outcome.connected]
        yield from sorted((_unreached(case, n) for n in names if inputs[n].numel()), key=rank)[:1]
        yield from _detached_results(case)
        cuts = () if straight_through(trace) or trace.custom else find_cuts(case, flat=True)
        for cut in [cut for cut in cuts if cut.is_lost_term][:1]:
            message = f"One term adds to the loss but not to its gradient: {cut.spelling} is flat."
            # A step inside an elementwise formula may only join two pieces of it.
            terms = (v for v in summands(trace, scalars=True) if not v.requires_grad)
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
    trains = any(id(t) in case.small.outcome.leaves and t.ndim > 1 for t in held)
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
    has_own_term = any(name in v.sources and not v.requires_grad for v in summands(trace))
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
    (varies, learns), (inputs, outcome, _) = _elsewhere(case), case.small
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
    return finding("warning" if at_zero and not varies else "error", message, fix)


def _detached_results(case: Case) -> Findings:
    """A dict of terms with no total is there to be added up. Anything else may be a metric."""
    _, outcome, trace = case.small
    if outcome.returned in (tuple, list) or any(map(is_total, case.subject.terms)):
        return
    trained = {call for term in trace.terms for call in term.history()}
    for name, value in trace.results.items():
        if value.requires_grad or not (value.call and value.sources & trace.predictions):
            continue
        made_by = value.call.live[0].call if value.call.live else None
        is_term = "loss" in key_words(name) or (made_by and made_by.name.endswith("_loss"))
        if is_term and made_by not in trained:
            message = f"`{name}` has no gradient, so adding it to the loss trains nothing."
            fix = "That is right for a value that is only logged. Otherwise, do not detach it."
            yield finding("error" if is_total(name) else "warning", message, fix, value.call.place)

"""`nonfinite`: NaN or inf in the value or the gradient."""

from collections.abc import Iterator
from dataclasses import replace

from setpoint.checks._case import Case
from setpoint.checks._report import GIVEN, Finding, Severity, Skipped, describe, finding, rank
from setpoint.checks.inputs import _variations as variations
from setpoint.checks.inputs._variations import LARGE, MATCHED, PERFECT, Variation
from setpoint.checks.running._blame import is_deliberate, where_raised
from setpoint.checks.running._origin import origin
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._precision import HALF
from setpoint.checks.running._subject import Stopped
from setpoint.checks.running._tensors import is_finite
from setpoint.checks.running._trace import Call

_ROOT = "Use `sp.losses.safe.sqrt` or `sp.losses.safe.norm`; for RMSE, `sp.losses.rmse_loss`."
_LOG = "Use `sp.losses.safe.log`. After a softmax or a sigmoid, use `log_softmax` or `logsigmoid`."
_ANGLE = "Use `sp.losses.safe.angle`. A clamp to 1 - 1e-8 does not help: in float32 that is 1."
_EXP = "Clamp before the `exp`, or use `logsumexp` or `softplus`, which do not overflow."
_SPREAD = "Use `sp.losses.safe.sqrt(x.var(correction=0))`, which is 0 for one element."
_EMPTY = "Divide the sum by a count that is clamped to 1, as `@sp.losses.pointwise` does."
_DIVIDE = "Add a small constant to the denominator, so that a wrong prediction still costs."
_DIRTY = "Replace those elements before any arithmetic, with `torch.where(valid, x, 1)`."
_ATTACHED = "With nothing to score, return `(pred * 0).sum()`, which stays attached to the graph."
_GUARD = "Keep the operation's input inside its domain; `sp.losses.safe` has guarded operations."
_FIXES = {
    **dict.fromkeys(("sqrt", "rsqrt", "hypot"), _ROOT),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "logit", "xlogy"), _LOG),
    **dict.fromkeys(("acos", "arccos", "asin", "arcsin", "atan2"), _ANGLE),
    **dict.fromkeys(("exp", "expm1", "cosh", "sinh"), _EXP),
    **{"std": _SPREAD, "var": _SPREAD, "mean": _EMPTY, "div": _DIVIDE, "reciprocal": _DIVIDE},
    "pow": "Keep the base of a fractional or negative power above 0, with a small constant.",
}


def probe(case: Case) -> Iterator[Finding | Skipped]:
    given = case.working.outcome
    if not given.healthy:
        if given.defect:
            yield _on_given(case)
        yield Skipped("", "other inputs", "the loss or its gradient is not finite as given")
        return
    if not case.roles.targets:
        yield Skipped("", PERFECT, "no input acts as a target")
    by_line: dict[object, list[Finding]] = {}
    for variation in _variations(case):
        if any(tensor is not case.small.inputs[name] for name, tensor in variation.inputs.items()):
            if isinstance(verdict := _judge(case, variation), Finding):
                by_line.setdefault((verdict.code, verdict.file, verdict.line), []).append(verdict)
            elif verdict:
                yield verdict
    for first, *rest in (sorted(group, key=rank) for group in by_line.values()):
        also = f"; also {', '.join(item.input for item in rest)}" if rest else ""
        yield replace(first, input=first.input + also)


def _on_given(case: Case) -> Finding:
    inputs, given, _ = case.working
    call = origin(case.subject, inputs, given)
    item = _finding(case, "error", given, call, GIVEN)
    for name in sorted(call.sources if call else inputs):
        if not is_finite(inputs[name]):
            message = f"`{name}` holds NaN or inf, and so {given.defect}."
            return replace(item, message=message, fix=_DIRTY)
    return item


def _variations(case: Case) -> Iterator[Variation]:
    roles, inputs, subject = case.roles, case.small.inputs, case.subject
    # A filler of -1e10 says nothing about the size of a prediction.
    padded = (m for m in roles.masks if any(m.has_holes(inputs, name) for name in m.governs))
    plain = next((mask.filled(inputs, subject.predictions) for mask in padded), inputs)
    yield from variations.of_predictions(roles, plain)
    yield from variations.of_masks(roles, inputs)
    yield from variations.of_lists(roles, inputs)
    yield from variations.matched(roles, case.small)
    for name in (name for name in subject.originals if name not in subject.predictions):
        for what, changed in variations.of_data(roles, case.small, name):
            yield Variation(f"{what} in `{name}`", {**inputs, name: changed})
    zeros = {name: inputs[name].new_zeros(inputs[name].shape) for name in subject.parameters}
    yield Variation("parameters of 0", inputs | zeros, usual=False)


def _judge(case: Case, variation: Variation) -> Finding | Skipped | None:
    name, given, outcome = variation.name, case.small.outcome, case.run(variation.inputs)
    if error := outcome.error:
        message, fix = f"The loss raised {describe(error)}.", f"Handle this case. {_ATTACHED}"
        if isinstance(error, Stopped):
            message = "The loss ran far longer than on the given inputs, and was stopped."
            fix = "Give each loop a greatest number of steps."
        elif not variation.usual or is_deliberate(error):
            return Skipped("", name, f"the loss raised {describe(error)}")
        return Finding("exception", "warning", message, fix, name, *where_raised(error) or ())
    if not outcome.defect:
        # A model may leave some of its parameters out, as a mixture of experts does.
        spared = case.subject.parameters if outcome.connected else {}
        if variation.usual and (lost := given.connected - outcome.connected - spared.keys()):
            message = f"`{min(lost)}` is cut off, so `backward()` fails or DDP hangs."
            return Finding("no-gradient", "warning", message, _ATTACHED, name)
        return None
    call = origin(case.subject, variation.inputs, outcome)
    if name == MATCHED:
        # Only the root of a distance fails because the two are equal, rather than because of 0.
        past = call.operands[0].history() if call and call.name in ("sqrt", "pow") else ()
        is_best = any(c.name == "sub" and len(c.sources) > 1 for c in past)
        is_best &= outcome.total < given.total
        return _finding(case, "error", outcome, call, name) if is_best else None
    # No logarithm or division would have brought such an `exp` back down.
    steps = {c.name for c in case.small.trace.calls if c.name != "div" or c.live[1:]}
    overflows = call and call.name in ("exp", "poisson_nll_loss") and not is_finite(outcome.terms)
    is_far = name == LARGE and overflows and steps.isdisjoint(("log", "log1p", "log2", "div"))
    item = _finding(case, "note" if is_far or variation.remote else "warning", outcome, call, name)
    if name == PERFECT and all(role.pull >= 0 for role in case.roles.predictions):
        confirmed = case.run(variations.perfect(case.roles, case.working.inputs, in_range=True))
        return replace(item, severity="error") if confirmed.defect else item
    if call and any(value.dtype in HALF for value in call.outputs):
        return replace(item, code="half-precision", fix="Compute this step in float32.")
    return replace(item, fix=_EMPTY) if variation.empty else item


def _finding(case: Case, level: Severity, seen: Outcome, call: Call | None, name: str) -> Finding:
    message = f"Starting at {f'`{call.name}`' if call else 'an unseen step'}, {seen.defect}."
    fix = _FIXES.get(call.name if call else "", _GUARD)
    if fix is _DIVIDE and call and call.sources <= set(case.subject.predictions):
        fix += " Use `sp.losses.safe.divide` only where 0 is the right result."
    return finding(level, message, fix, call.place if call else None, name)

"""`nonfinite`: NaN or inf in the value or the gradient."""

from collections.abc import Iterator
from dataclasses import replace

from setpoint.checks._case import Case
from setpoint.checks._report import GIVEN, SEVERITIES, Finding, Severity, Skipped, describe, finding
from setpoint.checks.inputs import _variations as variations
from setpoint.checks.inputs._variations import LARGE, PERFECT, Variation
from setpoint.checks.running._blame import is_deliberate, where_raised
from setpoint.checks.running._origin import origin
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._tensors import is_finite
from setpoint.checks.running._time_limit import Stopped
from setpoint.checks.running._trace import Call

CODE = "nonfinite"
_ROOT = "Use `sp.losses.safe.sqrt` or `sp.losses.safe.norm`; for RMSE, `sp.losses.rmse_loss`."
_LOG = (
    "Use `sp.losses.safe.log`, which keeps a gradient where a clamp would not. After a softmax "
    "or a sigmoid, use `log_softmax` or `logsigmoid`."
)
_ANGLE = "Use `sp.losses.safe.angle`. A clamp to 1 - 1e-8 does not help: in float32 that is 1."
_EXP = "Clamp before the `exp`, or use `logsumexp` or `softplus`, which do not overflow."
_SPREAD = "Use `sp.losses.safe.sqrt(x.var(correction=0))`, which is 0 for one element."
_EMPTY = (
    "Divide the sum by a count that is clamped to 1, or decorate the formula with "
    "`@sp.losses.pointwise`, which gives an attached 0 for an empty mask."
)
_DIVIDE = "Add a small constant to the denominator, so that a wrong prediction still costs."
_FIXES = {
    **dict.fromkeys(("sqrt", "rsqrt", "hypot"), _ROOT),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "logit", "xlogy"), _LOG),
    **dict.fromkeys(("acos", "arccos", "asin", "arcsin", "atan2"), _ANGLE),
    **dict.fromkeys(("exp", "expm1", "cosh", "sinh"), _EXP),
    **dict.fromkeys(("std", "var"), _SPREAD),
    **dict.fromkeys(("mean", "median"), _EMPTY),
    **dict.fromkeys(("div", "reciprocal"), _DIVIDE),
    "pow": "Keep the base of a fractional or negative power above 0; for a square root, use "
    "`sp.losses.safe.sqrt`.",
}
_GUARD = "Keep the operation's input inside its domain; `sp.losses.safe` has guarded operations."


def probe_nonfinite(case: Case) -> Iterator[Finding | Skipped]:
    if not case.working.outcome.healthy:
        if case.working.outcome.defect:
            yield _on_given(case)
        yield Skipped(CODE, "other inputs", "the loss or its gradient is not finite as given")
        return
    if not case.roles.targets:
        yield Skipped(CODE, PERFECT, "no input acts as a target")
    # One finding for each line to blame, which names all the inputs that show it.
    by_cause: dict[object, Finding] = {}
    for variation in _variations(case):
        if all(tensor is case.small.inputs[name] for name, tensor in variation.inputs.items()):
            continue
        item = _judge(case, variation, case.run(variation.inputs))
        if isinstance(item, Skipped):
            yield item
        elif item is not None:
            first = by_cause.setdefault(key := (item.code, item.file, item.line), item)
            if first is not item:
                first, item = sorted((first, item), key=lambda f: SEVERITIES.index(f.severity))
                joint = ", " if "; also " in first.input else "; also "
                by_cause[key] = replace(first, input=first.input + joint + item.input)
    yield from by_cause.values()


def _variations(case: Case) -> Iterator[Variation]:
    roles, inputs, subject = case.roles, case.small.inputs, case.subject
    unpadded = inputs
    for mask in roles.masks:
        # A filler of -1e10 says nothing about the size of a prediction.
        if any(mask.has_holes(inputs, name) for name in mask.governs):
            unpadded = mask.filled(unpadded, subject.predictions)
    yield from variations.of_predictions(roles, unpadded)
    yield from variations.of_masks(roles, inputs)
    switches = {mask.name for mask in roles.masks if mask.ignored is None and mask.governs}
    data = [name for name in subject.originals if name not in {*subject.predictions, *switches}]
    yield from variations.of_data(roles, case.small, data)
    if zeros := {n: inputs[n].new_zeros(()).expand_as(inputs[n]) for n in subject.parameters}:
        yield Variation("parameters of 0", inputs | zeros, usual=False)


def _judge(case: Case, variation: Variation, outcome: Outcome) -> Finding | Skipped | None:
    name, error = variation.name, outcome.error
    if isinstance(error, Stopped):
        message = "The loss ran far longer than on the given inputs, and was stopped."
        fix = "Give each loop a greatest number of steps."
        return finding("exception", "warning", message, fix, where_raised(error), name)
    if error is not None:
        if not variation.usual or is_deliberate(error):
            return Skipped(CODE, name, f"the loss raised {describe(error)}")
        fix = "Handle this case. With nothing to score, return `pred.sum() * 0`."
        message = f"The loss raised {describe(error)}."
        return finding("exception", "warning", message, fix, where_raised(error), name)
    if not outcome.defect:
        if outcome.connected or not case.working.outcome.connected or not variation.usual:
            return None
        message = "The result is not attached to the graph, so `backward()` fails or DDP hangs."
        fix = "Return `pred.sum() * 0` in place of a new zero."
        return finding("no-gradient", "warning", message, fix, case.subject.place, name)
    call = origin(case.subject, variation.inputs, outcome)
    severity: Severity = "warning" if variation.likely else "note"
    if name == PERFECT and _fails_at_optimum(case):
        severity = "error"
    elif name == LARGE and call and not is_finite(outcome.terms) and _is_truly_large(case, call):
        severity = "note"
    return _finding(case, severity, outcome, call, name, _EMPTY if variation.empty else None)


def _is_truly_large(case: Case, call: Call) -> bool:
    """Whether an `exp` overflows that no logarithm or division would have brought back down."""
    trace = case.small.trace
    same = next((c for c in trace.calls if (c.place, c.name) == (call.place, call.name)), None)
    later = trace.descendants(same) if same and same.name in ("exp", "poisson_nll_loss") else None
    return later is not None and not any(
        c.name.startswith("log") or (c.name == "div" and c.operands[-1] in c.live[1:])
        for c in later
    )


def _fails_at_optimum(case: Case) -> bool:
    """Confirm at full size, and in the prediction's range."""
    is_best = all(role.pull >= 0 for role in case.roles.predictions)
    return is_best and bool(case.run(variations.matched(case.roles, case.working.inputs)).defect)


def _finding(
    case: Case, severity: Severity, outcome: Outcome, call: Call | None, name: str, fix: str | None
) -> Finding:
    message = f"Starting at {f'`{call.name}`' if call else 'an unseen step'}, {outcome.defect}."
    fix = fix or _FIXES.get(call.name if call else "", _GUARD)
    if fix is _DIVIDE and call and call.sources <= set(case.subject.predictions):
        fix += " Use `sp.losses.safe.divide` only where 0 is the right result."
    return finding(CODE, severity, message, fix, call.place if call else None, name)


def _on_given(case: Case) -> Finding:
    inputs, outcome = case.working.inputs, case.working.outcome
    call = origin(case.subject, inputs, outcome)
    if dirty := [
        name for name in sorted(call.sources if call else inputs) if not is_finite(inputs[name])
    ]:
        return finding(
            CODE,
            "error",
            f"`{dirty[0]}` holds NaN or inf, and so {outcome.defect}.",
            "Replace those elements before any arithmetic, with `torch.where(valid, x, 1)`, or "
            "pass `mask=` to a loss of `sp.losses`. Multiplying by 0, `nanmean` and a `where` "
            "on the result all let NaN into the gradient.",
            call.place if call else case.subject.place,
        )
    return _finding(case, "error", outcome, call, GIVEN, None)

"""`nonfinite`: NaN or inf in the value or the gradient, as given or on a variation."""

from collections.abc import Iterator
from dataclasses import replace

from setpoint.checks._case import Case
from setpoint.checks._report import GIVEN, Finding, Severity, Skipped, describe, finding, rank
from setpoint.checks.inputs._masks import Holes
from setpoint.checks.inputs._variations import (
    LARGE,
    PERFECT,
    SINGLE,
    STRIDED,
    Variation,
    perfect,
    variations,
)
from setpoint.checks.probes._half_precision import UPCAST
from setpoint.checks.probes._mask_leak import MASK_FIRST
from setpoint.checks.probes._wrong_optimum import NO_TARGET
from setpoint.checks.running._blame import is_refusal, where_raised
from setpoint.checks.running._origin import origin
from setpoint.checks.running._outcome import Outcome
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
_INVERSE = (
    "Let the model predict the inverse itself, as `sp.depth.inverse_depth_loss` expects. "
    "A guarded reciprocal is finite, but its gradient near 0 is huge."
)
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
_ON_ERRORS = {
    STRIDED: "Use `reshape` in place of `view`, or call `.contiguous()` first.",
    SINGLE: "Give `squeeze` its axis, and guard what needs two samples.",
}


def probe(case: Case) -> Iterator[Finding | Skipped]:
    if case.given.outcome.defect:
        yield _on_given(case)
    inputs = case.small.inputs
    if not case.small.outcome.healthy:
        reason = "the loss or its gradient is not finite as given. Fix that first"
        yield from (Skipped(code, "other inputs", reason) for code in ("nonfinite", "exception"))
        return
    if not case.roles.targets:
        yield Skipped("", PERFECT, NO_TARGET)
    by_line: dict[object, list[Finding]] = {}
    for variation in variations(case.roles, inputs, case.lead if case.has_batch else None):
        if isinstance(verdict := _judge(case, variation), Finding):
            by_line.setdefault((verdict.code, verdict.file, verdict.line), []).append(verdict)
        elif verdict:
            yield verdict
    for first, *rest in (sorted(group, key=rank) for group in by_line.values()):
        also = f"; also {', '.join(item.input for item in rest)}" if rest else ""
        yield replace(first, input=first.input + also)


def _on_given(case: Case) -> Finding:
    """The code is that of the cure: float32, other values under a mask, or neither."""
    inputs, given, _ = case.given
    call = origin(case.subject, inputs, given)
    item = _finding(case, "error", given, call, GIVEN)
    if case.small.outcome.healthy:
        message = f"{item.message[:-1]} in half precision, and finite in float32."
        return replace(item, code="half-precision", message=message, fix=UPCAST)
    for mask in case.roles.masks:
        if mask.governs and case.run(mask.filled(inputs)).healthy:
            if isinstance(mask, Holes):
                return replace(item, fix=MASK_FIRST)
            message = f"Masked-out elements reach the result: {given.defect}."
            return replace(item, code="mask-leak", message=message, fix=MASK_FIRST)
    for name in sorted(call.sources if call else inputs):
        if not is_finite(inputs[name]):
            message = f"`{name}` holds NaN or inf, and so {given.defect}."
            return replace(item, message=message, fix=MASK_FIRST)
    return item


def _judge(case: Case, variation: Variation) -> Finding | Skipped | None:
    name, given, outcome = variation.name, case.small.outcome, case.run(variation.inputs)
    severity: Severity = "note" if variation.rare else "warning"
    if error := outcome.error:
        message = f"The loss raised {describe(error)}."
        fix = _ON_ERRORS.get(name, f"Handle this case. {_ATTACHED}")
        if isinstance(error, Stopped):
            message = "The loss ran far longer than on the given inputs, and was stopped."
            fix = "Give each loop a greatest number of steps."
        elif name == LARGE or is_refusal(error):
            return Skipped("", name, f"the loss refuses it with {describe(error)}")
        return Finding("exception", severity, message, fix, name, *where_raised(error) or ())
    if not outcome.defect:
        # A model may leave some of its parameters out, as a mixture of experts does.
        spared = case.subject.parameters if outcome.connected else {}
        if lost := given.connected - outcome.connected - spared.keys():
            message = f"`{min(lost)}` is cut off, so `backward()` fails or DDP hangs."
            return Finding("no-gradient", severity, message, _ATTACHED, name)
        return None
    call = origin(case.subject, variation.inputs, outcome)
    if name == PERFECT and case.total(perfect(case.roles, case.small.inputs, 0.1)) < given.total:
        severity = "error"  # Training leads here.
    elif name == LARGE and call and "exp" in call.name and _is_true_overflow(case, outcome):
        severity = "note"
    item = _finding(case, severity, outcome, call, name)
    is_count = variation.empty and call and not (call.outputs and call.outputs[0].shape[1:])
    return replace(item, fix=_EMPTY) if is_count else item


def _is_true_overflow(case: Case, outcome: Outcome) -> bool:
    """Whether no logarithm or division would have brought a large `exp` back down."""
    steps = {call.name for call in case.small.trace.calls if call.name != "div" or call.live[1:]}
    return not is_finite(outcome.terms) and steps.isdisjoint(("log", "log1p", "log2", "div"))


def _finding(case: Case, level: Severity, seen: Outcome, call: Call | None, name: str) -> Finding:
    if call is None:
        return finding(level, f"Starting at an unseen step, {seen.defect}.", _GUARD, input=name)
    fix, last = _FIXES.get(call.name, _GUARD), call.operands[-1:]
    inverts = fix is _DIVIDE or (call.name == "pow" and call.arguments.get(1) == -1)
    if inverts and last and last[0].unshaped().name in case.subject.predictions:
        fix = _INVERSE if call.sources == last[0].sources else fix
    elif fix in (_DIVIDE, _LOG) and last and last[0].unshaped().name in case.roles.targets:
        fix = f"Leave out the elements where the target is 0. {MASK_FIRST}"
    return finding(level, f"Starting at `{call.name}`, {seen.defect}.", fix, call.place, name)

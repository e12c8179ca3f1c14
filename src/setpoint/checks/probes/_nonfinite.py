"""`nonfinite` and `exception`: the loss gives NaN or inf, or raises, as given or on a variation."""

from dataclasses import replace
from typing import Any

from setpoint.checks._case import NOT_FINITE, CannotProbe, Case
from setpoint.checks._report import GIVEN, Finding, Findings, Severity, Skipped, describe, rank
from setpoint.checks.inputs import _variations as varied
from setpoint.checks.inputs._masks import Holes
from setpoint.checks.probes._gradient import ADD_GRAPH
from setpoint.checks.probes._half_precision import UPCAST
from setpoint.checks.probes._mask_leak import MASK_FIRST
from setpoint.checks.running._blame import is_refusal, where_raised
from setpoint.checks.running._subject import Outcome, Stopped
from setpoint.checks.running._tensors import Inputs, is_finite

_ROOT = "Use `sp.losses.safe.sqrt` or `sp.losses.safe.norm`; for RMSE, `sp.losses.rmse_loss`."
_LOG = "Use `sp.losses.safe.log`. After a softmax or a sigmoid, use `log_softmax` or `logsigmoid`."
_ANGLE = "Use `sp.losses.safe.angle`. A clamp to 1 - 1e-8 does not help: in float32 that is 1."
_EXP = "Clamp before the `exp`, or use `logsumexp` or `softplus`, which do not overflow."
_SPREAD = "Use `sp.losses.safe.sqrt(x.var(correction=0))`, which is 0 for one element."
_EMPTY = "Divide the sum by a count that is clamped to 1, as `@sp.losses.pointwise` does."
_DIVIDE = "Add a small constant to the denominator, so that a wrong prediction still costs."
_INVERSE = "Let the model predict the inverse itself, as `sp.depth.inverse_depth_loss` expects."
_ATTACHED = "With nothing to score, return `(pred * 0).sum()`, which stays attached to the graph."
_GUARD = "Keep the operation's input inside its domain; `sp.losses.safe` has guarded operations."
_FIXES = {
    **dict.fromkeys(("sqrt", "rsqrt", "hypot"), _ROOT),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "logit", "xlogy"), _LOG),
    **dict.fromkeys(("acos", "arccos", "asin", "arcsin", "atan2"), _ANGLE),
    **dict.fromkeys(("exp", "expm1", "cosh", "sinh"), _EXP),
    **{"std": _SPREAD, "var": _SPREAD, "mean": _EMPTY, "div": _DIVIDE, "reciprocal": _DIVIDE},
    varied.STRIDED: "Use `reshape` in place of `view`, or call `.contiguous()` first.",
}
_SELECTIONS = ("where", "masked_fill", "masked_select", "clamp", "relu", "abs")
# Phrases of torch's error messages that point to a more telling code, with its fix.
_PHRASES: list[Any] = [
    (("inplace op", "in-place op"), "mutation", "Use the out-of-place form, such as `x = x + y`."),
    (("a second time", "does not require grad"), "no-gradient", ADD_GRAPH),
    (("requires grad", "derivative for"), "no-gradient", "Keep to torch operations throughout."),
    (("cuda", "same device", "nvidia"), "device", "Take the device from an input."),
    (("must match the size", "broadcast", "shape mismatch"), "broadcast", "Make the shapes equal."),
    (("for 'half'", "for 'bfloat16'", "c10::half", "c10::bfloat16"), "half-precision", UPCAST),
]


def on_raising(case: Case) -> Finding | None:
    """The finding of a loss that raises on the given inputs."""
    if (error := case.given.outcome.error) is None:
        return None
    code, fix = "exception", "Check that the inputs have the order, shapes and types that it takes."
    for phrases, *meaning in reversed(_PHRASES):
        code, fix = meaning if any(p in str(error).lower() for p in phrases) else (code, fix)
    part = "backward pass" if case.given.outcome.terms else "loss"
    message = f"The {part} raised {describe(error)}."
    place = where_raised(error) or case.subject.place or ()
    return Finding(code, "error", message, fix, GIVEN, *place)


def probe(case: Case) -> Findings:
    if case.given.outcome.defect:
        yield _on_given(case)
    if not case.small.outcome.healthy:
        yield Skipped("exception", "", NOT_FINITE)
        raise CannotProbe(NOT_FINITE)
    if case.too_long:
        yield Skipped("", "the inputs at full size", "the loss loops for too long. Vectorise it")
    if not case.targets:
        yield Skipped("", varied.PERFECT, "it needs a target. Mark one with `sp.checks.as_target`")
    by_line: dict[object, list[Finding]] = {}
    for variation in varied.variations(case.roles, case.masks, case.small):
        item = _judge(case, variation, outcome := case.run(variation.inputs))
        if variation.name == varied.NEAR:
            is_drawn = not outcome.total >= case.small.outcome.total  # Training leads to it.
        if isinstance(item, Skipped):
            yield item
        elif item:
            if variation.name == varied.PERFECT and is_drawn and outcome.defect:
                item = replace(item, severity="error")
            by_line.setdefault((item.code, item.file, item.line), []).append(item)
    for group in by_line.values():
        first = min(group, key=rank)
        others = ", ".join(dict.fromkeys(f.input for f in group if f.input != first.input))
        yield replace(first, input=first.input + f"; also {others}" * bool(others))


def _on_given(case: Case) -> Finding:
    """Its code and its fix are those of the cure: float32, or other values under a mask."""
    inputs, given, _ = case.given
    item = _finding(case, "error", inputs, given, GIVEN)
    if case.small.outcome.healthy:
        return replace(item, code="half-precision", fix=UPCAST)
    for mask in (m for m in case.masks if m.governs and case.run(m.filled(inputs)).healthy):
        code = "nonfinite" if isinstance(mask, Holes) else "mask-leak"
        return replace(item, code=code, fix=MASK_FIRST, input=f"{GIVEN}, where {mask.off}")
    for name in (name for name in inputs if not is_finite(inputs[name])):
        return replace(item, fix=MASK_FIRST, input=f"{GIVEN}, with NaN or inf in `{name}`")
    return item


def _judge(case: Case, variation: varied.Variation, outcome: Outcome) -> Finding | Skipped | None:
    name, inputs = variation.name, variation.inputs
    severity: Severity = "note" if variation.rare else "warning"
    if isinstance(error := outcome.error, Stopped):
        message = "The loss ran far longer than on the given inputs, and was stopped."
        return Finding("exception", "warning", message, "Limit the steps of each loop.", name)
    if error and (name == varied.LARGE or is_refusal(error)):
        return Skipped("", name, f"the loss refuses it with {describe(error)}")
    if error:
        message, fix = f"The loss raised {describe(error)}.", _FIXES.get(name, _ATTACHED)
        return Finding("exception", severity, message, fix, name, *where_raised(error) or ())
    if outcome.defect:
        item = _finding(case, severity, inputs, outcome, name)
        is_count = variation.empty and item.fix in (_DIVIDE, _GUARD)
        return replace(item, fix=_EMPTY) if is_count else item
    # A model may leave some of its parameters out, as a mixture of experts does.
    spared = case.subject.parameters.keys() if outcome.connected else set()
    if lost := case.small.outcome.connected - outcome.connected - spared:
        message = f"`{min(lost)}` is cut off, so `backward()` fails or DDP hangs."
        return Finding("no-gradient", severity, message, _ATTACHED, name)
    return None


def _finding(case: Case, level: Severity, inputs: Inputs, seen: Outcome, name: str) -> Finding:
    if (call := case.subject.origin(inputs, seen)) is None or not call.operands:
        return Finding("", level, f"Starting at an unseen step, {seen.defect}.", _GUARD, name)
    fix, last = _FIXES.get(call.name, _GUARD), call.operands[-1].unshaped().name
    if call.name == "pow" and isinstance(power := call.arguments.get(1), int | float):
        fix = _DIVIDE if power < 0 else _ROOT if power < 1 else fix
    # `1 / pred`, or of those of its elements that a mask selects.
    divisor = call.operands[-1].unshaped(_SELECTIONS).name
    if fix is _DIVIDE and divisor in case.subject.predictions:
        fix = _DIVIDE if any(value.sources for value in call.operands[:-1]) else _INVERSE
    if fix in (_DIVIDE, _LOG) and last in case.targets - {*case.subject.predictions}:
        fix = f"Leave out the elements where `{last}` is 0. {MASK_FIRST}"
    message = f"Starting at `{call.name}`, {seen.defect}."
    return Finding("", level, message, fix, name, *call.place or ())

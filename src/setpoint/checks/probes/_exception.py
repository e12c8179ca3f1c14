"""`exception`: the loss raises, on the given inputs or on others that training meets."""

from dataclasses import replace

from setpoint.checks._case import Case
from setpoint.checks._report import Finding, Findings, Severity, describe, finding
from setpoint.checks.inputs._resize import narrow
from setpoint.checks.running._blame import is_deliberate, where_raised
from setpoint.checks.running._tensors import Inputs, distance

# Phrases of torch's error messages that point to a more telling code.
_PHRASES = {
    "mutation": ("inplace operation", "in-place operation"),
    "no-gradient": ("requires grad", "does not require grad", "derivative for"),
    "device": ("cuda", "same device", "nvidia"),
    "broadcast": ("must match the size", "broadcast", "shape mismatch", "same as input size"),
    "half-precision": ("for 'half'", "for 'bfloat16'", "c10::half", "c10::bfloat16"),
}
_FIXES = {
    "mutation": "Use the out-of-place form: `x = x + y`, or `torch.where` for `x[mask] = y`.",
    "no-gradient": "Keep to torch operations. `.detach()` would hide this and lose the gradient.",
    "device": "Take the device from an input, as in `.to(pred.device)`.",
    "broadcast": "Give the tensors the same shape, or add the missing axis with `unsqueeze`.",
    "half-precision": "Convert the inputs with `.float()` at the start of the loss.",
    "wrong-gradient": "A `backward` returns one gradient per input of `forward`, of that shape.",
    "exception": "Check that the inputs have the order, shapes and types that the loss expects.",
}
_COPIES = "`reshape` may copy, so a write to its result is lost. Call `.contiguous()` first."


def on_given_inputs(case: Case) -> Finding | None:
    if (error := case.given.outcome.error) is None:
        return None
    in_backward, text = bool(case.given.outcome.terms), str(error).lower()
    known = (code for code, phrases in _PHRASES.items() if any(p in text for p in phrases))
    code = next(known, "wrong-gradient" if in_backward else "exception")
    calls = case.given.trace.calls if code == "mutation" else []
    writes = [call.place for call in calls if call.in_place and call.live]
    message = f"The {'backward pass' if in_backward else 'loss'} raised {describe(error)}."
    place = where_raised(error) or next(reversed(writes), None)
    return replace(finding("error", message, _FIXES[code], place), code=code)


def probe(case: Case) -> Findings:
    """Other layouts and batches. Other values are tried under `nonfinite`."""
    (inputs, given, _), strided = case.small, {}
    for name, original in case.subject.originals.items():
        # The two parts of a complex number stay together.
        axes = (*reversed(range(original.ndim)), *range(original.ndim, inputs[name].ndim))
        strided[name] = inputs[name].permute(axes).contiguous().permute(axes)
    # Maps are often transposed, or have their channels last. The logits of tokens seldom are.
    maps = [r.name for r in case.roles.predictions if inputs[r.name].ndim > 2 + (r.class_axis == 2)]
    fix = "Use `reshape` in place of `view`, or call `.contiguous()` first."
    tries: list[tuple[str, Inputs, Severity, str]] = [
        ("a prediction that is not contiguous", {n: strided[n] for n in maps}, "warning", fix),
        ("inputs that are not contiguous", strided, "note", fix),
    ]
    if case.has_batch:
        fix = "Give `squeeze` its axis, and guard what needs two samples."
        tries.append(("a batch of one", narrow(inputs, case.lead, 0, 0, 1), "note", fix))
    for name, changed, severity, fix in tries:
        outcome = case.run(inputs | changed) if changed else given
        if (error := outcome.error) and not is_deliberate(error):
            message = f"The loss raised {describe(error)}."
            yield finding(severity, message, fix, where_raised(error), name)
        elif changed is strided and given.healthy and not error:
            differs = distance(given.terms, outcome.terms) > 0.02
            if differs and not case.subject.random.advanced() and case.repeatable:
                message = f"The loss is {outcome.value:.6g}, and {given.value:.6g} if contiguous."
                yield finding("warning", message, _COPIES, case.last_line, name)

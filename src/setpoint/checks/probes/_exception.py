"""`exception`: the loss raises, on the given inputs or on others that training meets."""

from collections.abc import Iterator

from torch import Tensor

from setpoint.checks._case import Case
from setpoint.checks._report import Finding, Severity, describe, finding
from setpoint.checks.inputs._resize import narrow
from setpoint.checks.running._blame import is_deliberate, where_raised

CODE = "exception"
# Phrases of torch's error messages, each with a more telling code and its fix.
_KNOWN = {
    ("inplace operation", "in-place operation"): (
        "mutation",
        "Use the out-of-place form: `x = x + y` for `x += y`, `torch.where` for `x[mask] = y`.",
    ),
    ("requires grad", "does not require grad", "derivative for"): (
        "no-gradient",
        "Compute the loss with differentiable torch operations from start to end. `.detach()` "
        "would silence the error and lose the gradient.",
    ),
    ("cuda", "same device", "nvidia"): (
        "device",
        "Take the device from an input, as in `.to(pred.device)`, or register the tensor as a "
        "buffer. A fixed device fails on every other machine.",
    ),
    ("must match the size", "broadcast", "shape mismatch", "same as input size", "of the mask"): (
        "broadcast",
        "Give the tensors the same shape, or add the missing axis with `unsqueeze`.",
    ),
    ("for 'half'", "for 'bfloat16'", "c10::half", "c10::bfloat16"): (
        "half-precision",
        "Convert the inputs with `.float()` at the start of the loss.",
    ),
}


def on_given_inputs(case: Case) -> Finding | None:
    outcome = case.given.outcome
    if outcome.error is None:
        return None
    stage, code = "loss", CODE
    fix = "Check that the inputs have the order, shapes and types that the loss expects."
    if outcome.failed_in_backward:
        stage, code = "backward pass", "wrong-gradient"
        fix = "A custom `backward` returns one gradient per input of `forward`, of that shape."
    text = str(outcome.error).lower()
    known = (both for phrases, both in _KNOWN.items() if any(phrase in text for phrase in phrases))
    code, fix = next(known, (code, fix))
    place = where_raised(outcome.error)
    if place is None and code == "mutation":
        writes = [call for call in case.given.trace.calls if call.in_place and call.live]
        place = writes[-1].place if writes else None
    message = f"The {stage} raised {describe(outcome.error)}."
    return finding(code, "error", message, fix, place or case.subject.place)


def probe_exception(case: Case) -> Iterator[Finding]:
    """The variations of values are run under `nonfinite`. These change the layout and the batch."""
    inputs = case.finite().inputs
    strided = {name: _strided(inputs[name]) for name in case.subject.originals}
    # Maps are often transposed, or have their channels last. The logits of tokens seldom are.
    maps = {
        role.name: strided[role.name]
        for role in case.roles.predictions
        if inputs[role.name].ndim > 2 + (role.class_axis == 2)
    }
    fix = "Use `reshape` in place of `view`, or call `.contiguous()` first."
    tries: list[tuple[str, dict[str, Tensor], Severity, str]] = [
        ("a prediction that is not contiguous", maps, "warning", fix),
        ("inputs that are not contiguous", strided, "note", fix),
    ]
    if case.has_batch:
        fix = "Give `squeeze` its axis, and guard what needs two samples."
        tries.append(("a batch of one", narrow(inputs, case.lead, 0, 0, 1), "note", fix))
    for name, changed, severity, fix in tries:
        error = case.run(inputs | changed).error if changed else None
        if error is not None and not is_deliberate(error):
            message = f"The loss raised {describe(error)}."
            yield finding(CODE, severity, message, fix, where_raised(error), name)


def _strided(tensor: Tensor) -> Tensor:
    """The same values, with the axes in reverse order in memory."""
    axes = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(axes).contiguous().permute(axes)

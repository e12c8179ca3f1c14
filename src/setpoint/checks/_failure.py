"""The finding for a loss that fails on the given inputs."""

from setpoint.checks._case import Case
from setpoint.checks._place import where_raised
from setpoint.checks._report import Finding, describe, finding

# Phrases of torch's error messages, each with the code and the fix that they point to.
_KNOWN = (
    (
        ("inplace operation", "in-place operation"),
        "mutation",
        "Use the out-of-place form: `x = x + y` for `x += y`, `torch.where` for `x[mask] = y`.",
    ),
    (
        ("requires grad", "does not require grad", "derivative for"),
        "no-gradient",
        "Compute the loss with differentiable torch operations from start to end. `.detach()` "
        "would silence the error and lose the gradient.",
    ),
    (
        ("cuda", "same device", "nvidia"),
        "device",
        "Take the device from an input, as in `.to(pred.device)`, or register the tensor as a "
        "buffer. A fixed device fails on every other machine.",
    ),
    (
        ("must match the size", "broadcast", "shape mismatch", "same as input size", "of the mask"),
        "broadcast",
        "Give the tensors the same shape, or add the missing axis with `unsqueeze`.",
    ),
    (
        ("for 'half'", "for 'bfloat16'", "c10::half", "c10::bfloat16"),
        "half-precision",
        "Convert the inputs with `.float()` at the start of the loss.",
    ),
)


def failure(case: Case) -> Finding | None:
    outcome = case.given.outcome
    if outcome.error is None:
        return None
    if outcome.failed_in_backward:
        stage, code = "backward pass", "wrong-gradient"
        fix = "A custom `backward` returns one gradient per input of `forward`, of that shape."
    else:
        stage, code = "loss", "no-gradient"
        fix = "Check that the inputs are what the loss expects, with the prediction first."
    text = str(outcome.error).lower()
    for phrases, known_code, known_fix in _KNOWN:
        if any(phrase in text for phrase in phrases):
            code, fix = known_code, known_fix
            break
    place = where_raised(outcome.error)
    if place is None and code == "mutation":
        writes = [call for call in case.given.trace.calls if call.in_place and call.live]
        place = writes[-1].place if writes else None
    message = f"The {stage} raised {describe(outcome.error)}."
    return finding(code, "error", message, fix, place or case.subject.place)

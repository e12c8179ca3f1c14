"""`exception`: the loss raises on the given inputs. `nonfinite` tries the other inputs."""

from setpoint.checks._case import Case
from setpoint.checks._report import GIVEN, Finding, describe
from setpoint.checks.probes._cuts import ADD_GRAPH, lacks_graph
from setpoint.checks.running._blame import where_raised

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


def on_given_inputs(case: Case) -> Finding | None:
    _, outcome, trace = case.given
    if (error := outcome.error) is None:
        return None
    in_backward, text = bool(outcome.terms), str(error).lower()
    known = (code for code, phrases in _PHRASES.items() if any(p in text for p in phrases))
    code = next(known, "wrong-gradient" if in_backward else "exception")
    fix, suspects = _FIXES[code], []
    if code == "mutation":
        suspects = [call for call in trace.calls if call.in_place and call.live]
    elif derivatives := [call for call in trace.calls if lacks_graph(call)]:
        if "a second time" in text or "does not require grad" in text:
            code, fix, suspects = "no-gradient", ADD_GRAPH, derivatives[:1]
    place = suspects[-1].place if suspects and in_backward else where_raised(error)
    message = f"The {'backward pass' if in_backward else 'loss'} raised {describe(error)}."
    return Finding(code, "error", message, fix, GIVEN, *place or ())

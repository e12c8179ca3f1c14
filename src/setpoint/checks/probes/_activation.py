"""`activation`: a softmax or a sigmoid is applied twice, or a softmax along the wrong axis."""

from setpoint.checks._case import Case
from setpoint.checks._report import Findings, finding
from setpoint.checks.inputs._values import class_axes, simplex_axis
from setpoint.checks.running._trace import Call

_APPLIES = {
    **dict.fromkeys(("softmax", "log_softmax", "cross_entropy"), "softmax"),
    **dict.fromkeys(("sigmoid", "log_sigmoid", "binary_cross_entropy_with_logits"), "sigmoid"),
}
_ONCE = "Pass the logits here, and remove the earlier activation from the loss or the model."


def probe(case: Case) -> Findings:
    trace = case.traced()
    used = {call for term in trace.terms for call in term.history()}
    for call in (call for call in trace.calls if call in used and call.name in _APPLIES):
        applies, earlier = _APPLIES[call.name], call.operands[0].unshaped().call
        # Rows and then columns are normalised on purpose.
        if earlier and earlier.name == applies and _axis(earlier) in (_axis(call), None):
            message = f"`{call.name}` applies a {applies} to a {applies}."
            yield finding("error", message, _ONCE, call.place)
        elif applies == "softmax":
            yield from _on_prediction(case, call)


def _axis(call: Call) -> int | None:
    axis = 1 if call.name == "cross_entropy" else call.arguments.get("dim", call.arguments.get(1))
    return axis % max(1, len(call.operands[0].shape)) if isinstance(axis, int) else None


def _on_prediction(case: Case, call: Call) -> Findings:
    """A softmax of a prediction as it was given, but for a temperature."""
    value, inputs = call.operands[0], case.given.inputs
    if any(step.name not in ("mul", "div", "float", "to") for step in value.history()):
        return
    for role in (r for r in case.roles.predictions if value.sources == {r.name} and r.target):
        pred, target = inputs[role.name], inputs[role.target]
        if role.bounded and role.simplex == _axis(call) and not value.call:
            message = f"`{call.name}` applies a softmax to probabilities, `{role.name}`."
            yield finding("warning", message, _ONCE, call.place)
        shares = [axis] if (axis := simplex_axis(target)) else range(1, pred.ndim)
        axes = class_axes(pred, target) if role.class_axis else shares
        # A square table of all pairs of samples is normalised both ways.
        if len({*pred.shape, 1}) > 2 and _axis(call) not in (*axes, None):
            message = f"`{call.name}` runs along axis {_axis(call)}, which holds no classes."
            fix = f"Normalise along axis {max(axes)}, or move that axis with `movedim` first."
            yield finding("warning", message, fix, call.place)

"""`activation`: a softmax is applied twice, or along an axis that holds no classes."""

from setpoint.checks._case import Case
from setpoint.checks._report import Findings, finding
from setpoint.checks.inputs._values import class_axes, simplex_axis
from setpoint.checks.running._trace import Call

_SOFTMAXES = ("softmax", "log_softmax", "cross_entropy")


def probe(case: Case) -> Findings:
    for call in (call for call in case.traced().calls if call.name in _SOFTMAXES):
        value, axis, earlier = call.operands[0], _axis(call), call.operands[0].unshaped().call
        if earlier and earlier.name == "softmax" and _axis(earlier) == axis:
            message = f"`{call.name}` applies a softmax to a softmax."
            yield finding("error", message, "Pass the logits here.", call.place)
        is_upright = all(step.name in ("mul", "div", "float", "to") for step in value.history())
        for role in (role for role in case.roles if role.target and value.sources == {role.name}):
            pred, target = case.given.inputs[role.name], case.given.inputs[role.target]
            shares = [own] if (own := simplex_axis(target)) else range(1, pred.ndim)
            axes = class_axes(pred, target) if role.class_axis else shares
            # A square table of all pairs of samples is normalised both ways.
            if is_upright and len({*pred.shape, 1}) > 2 and axis not in (*axes, None):
                message = f"`{call.name}` runs along axis {axis}, which holds no classes."
                yield finding("warning", message, f"Normalise along axis {max(axes)}.", call.place)


def _axis(call: Call) -> int | None:
    axis = 1 if call.name == "cross_entropy" else call.arguments.get("dim", call.arguments.get(1))
    return axis % max(1, len(call.operands[0].shape)) if isinstance(axis, int) else None

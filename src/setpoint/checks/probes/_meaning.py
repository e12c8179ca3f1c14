"""`activation` and `wrong-optimum`: the loss runs soundly, and trains something else."""

from torch import Tensor

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Findings, finding
from setpoint.checks.inputs._values import class_axes, simplex_axis
from setpoint.checks.inputs._variations import PERFECT
from setpoint.checks.running._trace import Call

NO_TARGET = "no input is a target. If one is, pass it through `sp.checks.as_target`"
_NEGATE = (
    "Use `1 - x` or `-x`. If it is meant to repel, pass that input through `sp.checks.as_data`."
)


def activation(case: Case) -> Findings:
    """A softmax of a softmax, or along an axis that holds no classes."""
    for call in case.traced().calls:
        if call.name not in ("softmax", "log_softmax", "cross_entropy"):
            continue
        value, axis = call.operands[0], _axis(call)
        if (
            (earlier := value.unshaped().call)
            and earlier.name == "softmax"
            and _axis(earlier) == axis
        ):
            message = f"`{call.name}` applies a softmax to a softmax."
            yield finding("error", message, "Pass the logits here.", call.place)
        is_upright = all(step.name in ("mul", "div", "float", "to") for step in value.history())
        for role in (
            r for r in case.roles if is_upright and value.sources == {r.name} and r.target
        ):
            pred, target = case.given.inputs[role.name], case.given.inputs[role.target]
            shares = [own] if (own := simplex_axis(target)) else range(1, pred.ndim)
            axes = class_axes(pred, target) if role.class_axis else shares
            # A square table of all pairs of samples is normalised both ways.
            if len({*pred.shape, 1}) > 2 and axis not in (*axes, None):
                message = f"`{call.name}` runs along axis {axis}, which holds no classes."
                yield finding("warning", message, f"Normalise along axis {max(axes)}.", call.place)


def _axis(call: Call) -> int | None:
    axis = 1 if call.name == "cross_entropy" else call.arguments.get("dim", call.arguments.get(1))
    return axis % max(1, len(call.operands[0].shape)) if isinstance(axis, int) else None


def optimum(case: Case) -> Findings:
    """The loss is highest at the target."""
    inputs, _, trace = case.comparable()
    if (role := next((role for role in case.roles if role.target), None)) is None:
        raise CannotProbe(NO_TARGET)
    pred, best = inputs[role.name], role.perfect(inputs, case.masks)

    def loss(point: Tensor, error: float) -> float:
        return case.run(inputs | {role.name: point + error * (pred - best)}, backward=False).total

    # Another input may ask for it, as a negative advantage or the label of a pair does.
    known = {*case.subject.predictions, *case.targets, *(mask.name for mask in case.masks)}
    others = (inputs[name] for term in trace.terms for name in term.sources - known)
    is_asked = any(tensor.numel() > 1 and tensor.min() <= 0 for tensor in others)
    # The peak must come from matching the target, and not from having values like the target's.
    matched, unmatched = loss(best, 0.1), loss(best.roll(1 + best.numel() // 3), 0.1)
    is_peak = matched > loss(best, 0.9) and matched - unmatched > 0.1 * (
        abs(matched) + abs(unmatched)
    )
    if is_peak and not is_asked:
        message = f"The loss is highest where `{role.name}` matches `{role.target}`, so training drives them apart."
        yield finding("warning", message, _NEGATE, input=PERFECT)

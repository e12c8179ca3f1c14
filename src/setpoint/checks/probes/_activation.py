"""`activation`: a softmax or a sigmoid is applied twice or wrongly, or a logarithm is missing."""

from collections.abc import Iterator

from setpoint.checks._case import Case
from setpoint.checks._report import Finding, Severity, finding
from setpoint.checks.inputs._values import class_axes, is_binary
from setpoint.checks.running._trace import RESHAPES, Call, Value

_APPLIES = {
    **dict.fromkeys(("softmax", "log_softmax", "cross_entropy"), "softmax"),
    **dict.fromkeys(("sigmoid", "log_sigmoid", "binary_cross_entropy_with_logits"), "sigmoid"),
    **dict.fromkeys(("nll_loss", "kl_div", "ctc_loss"), ""),  # These take logarithms.
}
_KEEP_PROBABILITIES = RESHAPES | {"cat", "stack", "clamp", "detach", "rsub"}
_ONCE = "Pass the logits here, and remove the earlier activation from the loss or the model."
_LOG = "Pass `logits.log_softmax(dim)`, with the axis of the classes."


def probe(case: Case) -> Iterator[Finding]:
    trace = case.traced()
    used = {call for term in trace.terms for call in term.history() if call.name in _APPLIES}
    verdicts = ((_judge(case, call), call) for call in trace.calls if call in used)
    yield from [finding(*verdict, call.place) for verdict, call in verdicts if verdict][:1]


def _judge(case: Case, call: Call) -> tuple[Severity, str, str] | None:
    applies, what, (source, scaled) = _APPLIES[call.name], f"`{call.name}`", _source(call)
    # A sigmoid that is scaled is a way to bound logits.
    if (earlier := source.call) and earlier.name in ("softmax", None if scaled else "sigmoid"):
        if not applies:
            return (
                "warning" if scaled else "error",
                f"{what} expects logarithms, and gets a {earlier.name}.",
                _LOG,
            )
        # Rows and then columns are normalised on purpose, and a gate may feed a softmax.
        differ = (
            scaled or earlier.name != applies or len({_axis(call), _axis(earlier)} - {None}) > 1
        )
        message = f"{what} applies a {applies} to a {earlier.name}, which caps the confidence."
        return "warning" if differ else "error", message, _ONCE
    for role in (
        role for role in case.roles.predictions if role.name == source.name and not scaled
    ):
        pred, target = (case.given.inputs[name or role.name] for name in (role.name, role.target))
        if not applies and pred.max() > 1e-3:
            return "warning", f"{what} expects logarithms, and `{role.name}` is above 0.", _LOG
        scores = (
            applies == "sigmoid" and pred.numel() > 15 and (role.class_axis or is_binary(target))
        )
        if applies and role.bounded and (role.simplex or scores):
            return "warning", f"{what} applies a {applies} to probabilities, `{role.name}`.", _ONCE
        # A table of all pairs of samples is normalised both ways.
        if "softmax" in call.name and source is call.operands[0] and len(set(pred.shape)) > 1:
            axes = class_axes(pred, target) if role.class_axis else range(1, pred.ndim)
            if (role.class_axis or role.pull) and _axis(call) not in (None, *axes):
                return "warning", f"{what} runs along axis {_axis(call)}, with no classes.", _LOG
    return None


def _source(call: Call) -> tuple[Value, bool]:
    """What the operand is a rearrangement of, and whether a temperature has scaled it."""
    value, scaled = call.operands[0], False
    while (step := value.call) and step.operands:
        is_scaling = step.name in ("mul", "div") and len(step.operands) == 1
        if not is_scaling and step.name not in _KEEP_PROBABILITIES:
            break
        value, scaled = step.operands[0], scaled or is_scaling
    return value, scaled


def _axis(call: Call) -> int | None:
    axis = call.arguments.get("dim", call.arguments.get(1))
    return axis % max(1, len(call.operands[0].shape)) if isinstance(axis, int) else None

"""`activation`: a softmax or a sigmoid is applied twice or wrongly, or a logarithm is missing."""

from collections.abc import Iterator

from setpoint.checks._case import Case
from setpoint.checks._report import Finding, Severity, finding
from setpoint.checks.inputs._values import class_axes, is_binary
from setpoint.checks.running._trace import RESHAPES, Call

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
    source, applies, what = call.operands[0], _APPLIES[call.name], f"`{call.name}`"
    while source.call and source.call.name in _KEEP_PROBABILITIES and source.call.operands:
        source = source.call.operands[0]
    if (earlier := source.call) and earlier.name in ("softmax", "sigmoid"):
        if not applies:
            return "error", f"{what} expects logarithms, and gets a {earlier.name}.", _LOG
        # Rows and then columns are normalised on purpose, and a gate may feed a softmax.
        differ = earlier.name != applies or len({_axis(call), _axis(earlier)} - {None}) > 1
        message = f"{what} applies a {applies} to a {earlier.name}, which caps the confidence."
        return "warning" if differ else "error", message, _ONCE
    for role in (role for role in case.roles.predictions if role.name == source.name):
        pred, target = (case.given.inputs[name or role.name] for name in (role.name, role.target))
        if not applies and pred.max() > 1e-3:
            return "warning", f"{what} expects logarithms, and `{role.name}` is above 0.", _LOG
        scores = (
            applies == "sigmoid" and pred.numel() > 15 and (role.class_axis or is_binary(target))
        )
        if applies and role.bounded and (role.simplex or scores):
            return "warning", f"{what} applies a {applies} to probabilities, `{role.name}`.", _ONCE
        is_direct = role.class_axis and source is call.operands[0] and "softmax" in call.name
        if is_direct and _axis(call) not in (None, *class_axes(pred, target)):
            return "warning", f"{what} runs along axis {_axis(call)}, which has no classes.", _LOG
    return None


def _axis(call: Call) -> int | None:
    axis = call.arguments.get("dim", call.arguments.get(1))
    return axis % max(1, len(call.operands[0].shape)) if isinstance(axis, int) else None

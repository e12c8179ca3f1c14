"""`activation`: a softmax or a sigmoid is applied twice, or a logarithm is missing."""

from collections.abc import Iterator

from setpoint.checks._case import Case
from setpoint.checks._report import Finding, Severity, finding
from setpoint.checks.inputs._values import is_binary
from setpoint.checks.running._trace import RESHAPES, Call, Trace, Value

CODE = "activation"
_TAKE_LOGITS = {
    **dict.fromkeys(("softmax", "log_softmax", "cross_entropy"), "softmax"),
    **dict.fromkeys(("sigmoid", "log_sigmoid", "binary_cross_entropy_with_logits"), "sigmoid"),
}
_TAKE_LOGS = ("nll_loss", "kl_div", "ctc_loss")
_ONCE = "Pass the logits here, and remove the earlier activation from the loss or the model."
_LOG = "Pass `logits.log_softmax(dim)`."


def probe_activation(case: Case) -> Iterator[Finding]:
    case.traced()
    trace = case.small.trace
    for call in trace.feeding():
        if call.name in (*_TAKE_LOGITS, *_TAKE_LOGS) and (found := _judge(case, trace, call)):
            yield finding(CODE, *found, call.place)
            return


def _judge(case: Case, trace: Trace, call: Call) -> tuple[Severity, str, str] | None:
    source, applies = _source(call.operands[0]), _TAKE_LOGITS.get(call.name)
    role = next((role for role in case.roles.predictions if role.name == source.name), None)
    earlier = source.call.name if source.call else None
    if source.call and earlier in ("softmax", "sigmoid"):
        if applies is None:
            return "error", f"`{call.name}` expects logarithms, and gets a {earlier}.", _LOG
        # Rows and then columns are normalised on purpose, and a gate may feed a softmax.
        differ = earlier != applies or len({_axis(call), _axis(source.call)} - {None}) > 1
        message = f"`{call.name}` applies a {applies} to a {earlier}, which caps the confidence."
        return "warning" if differ else "error", message, _ONCE
    if role is None:
        return None
    pred = case.small.inputs[role.name]
    if applies is None and pred.max() > 1e-3:
        return "warning", f"`{call.name}` expects logarithms, and `{role.name}` is above 0.", _LOG
    classifies = role.target and (role.class_axis or is_binary(case.small.inputs[role.target]))
    chances = role.simplex is not None or (
        classifies and applies == "sigmoid" and pred.numel() > 15
    )
    if applies and role.bounded and chances:
        message = f"`{call.name}` applies a {applies} to `{role.name}`, which holds probabilities."
        return "warning", message, _ONCE
    return None


def _source(value: Value) -> Value:
    """What `value` is a rearrangement of. `1 - p` and a clamp keep a probability what it is."""
    while (call := value.call) and call.operands:
        is_complement = call.name == "rsub" and call.arguments.get(1) == 1
        if not is_complement and call.name not in {*RESHAPES, "cat", "stack", "clamp", "detach"}:
            break
        value = call.operands[0]
    return value


def _axis(call: Call) -> int | None:
    axis = call.arguments.get("dim", call.arguments.get(1))
    return axis % len(call.operands[0].shape) if isinstance(axis, int) else None

"""`activation`: a softmax or a sigmoid is applied twice or wrongly, or a logarithm is missing."""

from collections.abc import Iterator

from setpoint.checks._case import Case
from setpoint.checks._report import Finding, Severity, finding
from setpoint.checks.inputs._values import bounds, class_axes, is_binary, is_whole, sums_to_one
from setpoint.checks.running._trace import RESHAPES, Call, Value

_APPLIES = {
    **dict.fromkeys(("softmax", "log_softmax", "cross_entropy"), "softmax"),
    **dict.fromkeys(("sigmoid", "log_sigmoid", "binary_cross_entropy_with_logits"), "sigmoid"),
    **dict.fromkeys(("nll_loss", "kl_div", "ctc_loss"), ""),  # These take logarithms.
}
_KEEP_PROBABILITIES = RESHAPES | {
    *("cat", "stack", "clamp", "detach", "rsub", "unbind", "split", "chunk", "narrow"),
    *("index_select", "masked_select"),
}
_ONCE = "Pass the logits here, and remove the earlier activation from the loss or the model."
_LOG = "Pass `logits.log_softmax(dim)`, with the axis of the classes."
_TARGET = "Pass the logits first, and then probabilities. A teacher's logits need a `softmax`."
_Verdict = tuple[Severity, str, str] | None


def probe(case: Case) -> Iterator[Finding]:
    trace = case.traced()
    used = {call for term in trace.terms for call in term.history() if call.name in _APPLIES}
    calls = [call for call in trace.calls if call in used]
    verdicts = ((_judge(case, c, len(used)) or _judge_target(case, c), c) for c in calls)
    yield from [finding(*verdict, call.place) for verdict, call in verdicts if verdict][:1]


def _judge(case: Case, call: Call, activations: int) -> _Verdict:
    applies, what = _APPLIES[call.name], f"`{call.name}`"
    source, scaled = _source(call.operands[0])
    # A sigmoid that is scaled is a way to bound logits.
    if (earlier := source.call) and earlier.name in ("softmax", None if scaled else "sigmoid"):
        if not applies:
            message = f"{what} expects logarithms, and gets a {earlier.name}."
            return "warning" if scaled else "error", message, _LOG
        # Rows and then columns are normalised on purpose, and a gate may feed a softmax.
        crosses = call.name != "cross_entropy" and call.axis != earlier.axis
        differ = scaled or earlier.name != applies or crosses
        message = f"{what} applies a {applies} to a {earlier.name}, which caps the confidence."
        return "warning" if differ else "error", message, _ONCE
    for role in (r for r in case.roles.predictions if r.name == source.name and not scaled):
        pred, target = (case.given.inputs[name or role.name] for name in (role.name, role.target))
        if not applies and pred.max() > 1e-3:
            return "warning", f"{what} expects logarithms, and `{role.name}` is above 0.", _LOG
        has_classes = role.class_axis or is_binary(target)
        scores = applies == "sigmoid" and pred.numel() > 15 and has_classes
        if applies and role.bounded and (role.simplex or scores):
            return "warning", f"{what} applies a {applies} to probabilities, `{role.name}`.", _ONCE
        # A table of all pairs of samples is normalised both ways.
        if applies == "softmax" and source is call.operands[0] and len(set(pred.shape)) > 1:
            is_alike = role.target and target.shape == pred.shape
            shares = [d for d in range(pred.ndim) if is_alike and sums_to_one(target, d)]
            axes = class_axes(pred, target) if role.class_axis else shares
            if (role.class_axis or role.pull) and call.axis not in (axes or range(1, pred.ndim)):
                is_sure = axes and role.pull > 0 and activations == 1
                message = f"{what} runs along axis {call.axis}, with no classes."
                return "error" if is_sure else "warning", message, _LOG
    return None


def _judge_target(case: Case, call: Call) -> _Verdict:
    """A loss of probabilities gets a target that is something else."""
    if not call.name.endswith(("kl_div", "cross_entropy", "with_logits")):
        return None
    (first, second), what = call.operands[:2], f"`{call.name}`"
    logs, steps = call.arguments.get("log_target"), {step.name for step in second.history()}
    if (made_by := second.call) and made_by.name == "softmax" and call.name == "kl_div":
        if logs:
            return "error", f"{what} expects a target of logarithms, and gets a softmax.", _LOG
        if first.call and first.call.name == "log_softmax" and first.call.axis != made_by.axis:
            return "error", f"{what} compares distributions along different axes.", _LOG
    # A mask or a selection may keep a filler out.
    is_raw = steps <= RESHAPES - {"getitem"} and (second in call.live or not case.roles.masks)
    for name in second.sources if is_raw and second.dtype.is_floating_point else ():
        low, high = bounds(target := case.given.inputs[name])
        if not logs and (low < -0.01 or high > 1.01) and not second.is_unseen:
            message = f"{what} needs a target in [0, 1]. `{name}` spans {low:.3g} to {high:.3g}."
            return "warning" if is_whole(target) or low >= 0 else "error", message, _TARGET
    return None


def _source(value: Value) -> tuple[Value, bool]:
    """What `value` is a rearrangement of, and whether a temperature has scaled it."""
    scaled = False
    while (step := value.call) and step.operands:
        is_scaling = step.name in ("mul", "div") and len(step.operands) == 1
        if not is_scaling and step.name not in _KEEP_PROBABILITIES:
            break
        value, scaled = step.operands[0], scaled or is_scaling
    return value, scaled

"""`activation`: a softmax or a sigmoid is applied twice or wrongly, or a logarithm is missing."""

from setpoint.checks._case import Case
from setpoint.checks._report import Findings, Severity, finding
from setpoint.checks.inputs._values import bounds, class_axes, is_binary, is_whole, sums_to_one
from setpoint.checks.running._trace import RESHAPES, Call

_APPLIES = {
    **dict.fromkeys(("softmax", "log_softmax", "cross_entropy", "logsumexp"), "softmax"),
    **dict.fromkeys(("sigmoid", "log_sigmoid", "binary_cross_entropy_with_logits"), "sigmoid"),
    **dict.fromkeys(("nll_loss", "kl_div", "ctc_loss"), ""),  # These take logarithms.
}
_ONCE = "Pass the logits here, and remove the earlier activation from the loss or the model."
_LOG = "Pass `logits.log_softmax(dim)`, with the axis of the classes."
_TARGET = "Pass the logits first, and then probabilities. A teacher's logits need a `softmax`."
_Verdict = tuple[Severity, str, str] | None


def probe(case: Case) -> Findings:
    case.traced()
    trace = case.record()
    used = {call for term in trace.terms for call in term.history() if call.name in _APPLIES}
    calls = [call for call in trace.calls if call in used and call.operands[0].data is not None]
    verdicts = ((_judge(case, c, len(used)) or _judge_target(case, c), c) for c in calls)
    yield from [finding(*verdict, call.place) for verdict, call in verdicts if verdict][:1]


def _judge(case: Case, call: Call, activations: int) -> _Verdict:
    applies, what, data = _APPLIES[call.name], f"`{call.name}`", call.operands[0].data
    source, scaled = call.operands[0].source()
    earlier, steps = source.call and source.call.name, {s.name for s in call.operands[0].history()}
    # Probabilities may have been averaged since their softmax. Rows and then columns are
    # normalised on purpose, a gate may feed a softmax, and a scaled sigmoid bounds logits.
    axis = data.ndim - 1 if call.axis is None else call.axis
    is_twice = any("softmax" in step for step in steps) and sums_to_one(data, axis)
    is_squashed = earlier == "softmax" or (earlier == "sigmoid" and not scaled)
    if is_twice or (is_squashed and call.name != "logsumexp"):
        is_plain = not scaled and (not applies or applies == earlier == "sigmoid")
        is_sure = is_plain or (is_twice and applies != "sigmoid" and call.name != "logsumexp")
        fault = f"applies a {applies} to" if applies else "expects logarithms, and gets"
        message = f"{what} {fault} a {earlier if is_squashed else 'softmax'}."
        return "error" if is_sure else "warning", message, _ONCE if applies else _LOG
    if call.name == "ctc_loss" and not (data.logsumexp(-1).abs() < 0.01).any():
        message = f"{what} has a wrong gradient unless each frame's probabilities sum to 1."
        return "warning" if source.name else "error", message, _LOG
    if not applies and bounds(data)[1] > 1e-3:
        return "warning", f"{what} expects logarithms, and gets values above 0.", _LOG
    for role in (r for r in case.roles.predictions if r.name == source.name and applies):
        pred, target = (case.small.inputs[name or role.name] for name in (role.name, role.target))
        has_classes = role.class_axis or is_binary(target)
        scores = applies == "sigmoid" and pred.numel() > 15 and has_classes
        if role.bounded and (role.simplex or scores) and not scaled:
            return "warning", f"{what} applies a {applies} to probabilities, `{role.name}`.", _ONCE
        # A table of all pairs of samples is normalised both ways.
        is_upright = data.shape == pred.shape and steps <= {"mul", "div", "float", "to"}
        if call.name.endswith(("softmax", "entropy")) and is_upright and len({*pred.shape, 1}) > 2:
            is_alike = role.target and target.shape == pred.shape
            shares = [d for d in range(pred.ndim) if is_alike and sums_to_one(target, d)]
            axes = class_axes(pred, target) if role.class_axis else shares
            if (role.class_axis or role.pull) and call.axis not in (axes or range(1, pred.ndim)):
                is_sure = bool(axes) and role.pull > 0 and activations == 1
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

"""`nonfinite`: NaN or inf in the value or the gradient."""

from collections.abc import Iterator
from dataclasses import dataclass

from setpoint.checks._case import Case
from setpoint.checks._edge_cases import edge_cases, mask_cases, matched_target, perfect
from setpoint.checks._origin import origin
from setpoint.checks._outcome import Inputs, Outcome
from setpoint.checks._place import is_deliberate, where_raised
from setpoint.checks._report import GIVEN, Finding, Severity, Skipped, describe, finding
from setpoint.checks._trace import Call
from setpoint.checks._tree import is_finite

CODE = "nonfinite"
_ROOT = "Use `sp.losses.safe.sqrt` or `sp.losses.safe.norm`; for RMSE, `sp.losses.rmse_loss`."
_LOG = (
    "Use `sp.losses.safe.log`, which keeps a gradient where a clamp would not. After a softmax "
    "or a sigmoid, use `log_softmax` or `logsigmoid`."
)
_ANGLE = "Use `sp.losses.safe.angle`. A clamp to 1 - 1e-8 does not help: in float32 that is 1."
_EXP = "Use `logsumexp`, `softplus` or `sp.losses.log_cosh_loss`, which do not overflow."
_SPREAD = "Use `sp.losses.safe.sqrt(x.var(correction=0))`, which is 0 for one element."
_EMPTY = (
    "Divide the masked sum by `mask.sum().clamp(min=1)`, or decorate the formula with "
    "`@sp.losses.pointwise`, which gives an attached 0 for an empty mask."
)
_IGNORED = (
    'If every label can be ignored, use `reduction="sum"` and divide by the count of the others, '
    "clamped to 1. Keep the score of the right class finite."
)
_FIXES = {
    **dict.fromkeys(("sqrt", "rsqrt", "hypot"), _ROOT),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "logit", "xlogy"), _LOG),
    **dict.fromkeys(("acos", "arccos", "asin", "arcsin", "atan2"), _ANGLE),
    **dict.fromkeys(("exp", "expm1", "cosh", "sinh"), _EXP),
    **dict.fromkeys(("std", "var"), _SPREAD),
    **dict.fromkeys(("mean", "median"), _EMPTY),
    **dict.fromkeys(("cross_entropy", "nll_loss"), _IGNORED),
    **dict.fromkeys(("div", "reciprocal"), "Use `sp.losses.safe.divide`, which is 0 for x / 0."),
    "pow": "Keep the base of a fractional or negative power above 0; for a square root, use "
    "`sp.losses.safe.sqrt`.",
}
_GUARD = "Keep the operation's input inside its domain; `sp.losses.safe` has guarded operations."


@dataclass
class _Hit:
    probe: str
    severity: Severity
    defect: str
    call: Call | None
    fix: str | None = None


def probe_nonfinite(case: Case) -> Iterator[Finding | Skipped]:
    if not case.working.outcome.healthy:
        if case.working.outcome.defect:
            yield _on_given(case)
        yield Skipped(CODE, "other inputs", "the loss or its gradient is not finite as given")
        return
    inputs, hits = case.small.inputs, []
    probes: list[tuple[str, Inputs, bool | None]] = [*mask_cases(case, inputs)]
    probes += [(name, probe, None) for name, probe in edge_cases(case, inputs)]
    if case.roles[0].target is not None:
        probes.insert(0, ("a perfect prediction", perfect(case, inputs), None))
    else:
        yield Skipped(CODE, "a perfect prediction", "no input looks like the target")
    for name, probe, certain_mask in probes:
        if all(probe[key] is inputs[key] for key in inputs):
            continue
        outcome = case.run(probe)
        if outcome.error is not None or (certain_mask is not None and not outcome.defect):
            yield from _without_result(case, name, outcome, through_mask=certain_mask is not None)
        elif outcome.defect:
            is_error = certain_mask or (name == "a perfect prediction" and _fails_at_optimum(case))
            fix = _EMPTY if certain_mask is not None and "empty" in name else None
            severity: Severity = "error" if is_error else "warning"
            call = origin(case, probe, outcome)
            # A single pixel has no neighbours, and no loss over neighbours is meant for one.
            if not (name.startswith("one element") and call and 0 in call.inputs[0].shape):
                hits.append(_Hit(name, severity, outcome.defect, call, fix))
    yield from _merge(hits)


def _without_result(
    case: Case, name: str, outcome: Outcome, *, through_mask: bool
) -> Iterator[Finding | Skipped]:
    error = outcome.error
    if error is None:
        if case.working.outcome.connected and not outcome.connected:
            message = "The result is not attached to the graph, so `backward()` fails or DDP hangs."
            fix = "Return `pred.sum() * 0` in place of a new zero."
            yield finding(
                "no-gradient", "warning", message, fix, case.subject.place, "an empty mask"
            )
    elif through_mask and not is_deliberate(error):
        message = f"The loss has no value: an operation raised {describe(error)}."
        yield finding(CODE, "warning", message, _EMPTY, where_raised(error), name)
    else:
        yield Skipped(CODE, name, f"the loss raised {describe(error)}")


def _fails_at_optimum(case: Case) -> bool:
    """Confirm at full size, in the prediction's range, and for an input that is a target."""
    inputs = case.working.inputs
    if not case.run(matched_target(case, inputs) or perfect(case, inputs)).defect:
        return False
    near = case.run(perfect(case, case.small.inputs, miss=0.05), backward=False)
    return not near.total > case.small.outcome.total + 1e-6 * abs(near.total)


def _on_given(case: Case) -> Finding:
    inputs, defect = case.working.inputs, case.working.outcome.defect or ""
    call = origin(case, inputs, case.working.outcome)
    read = {name for value in (call.operands if call else ()) for name in value.sources}
    if dirty := [name for name in sorted(read or inputs) if not is_finite(inputs[name])]:
        return finding(
            CODE,
            "error",
            f"`{dirty[0]}` holds NaN or inf, and so {defect}.",
            "Replace those elements before any arithmetic, with `torch.where(valid, x, 1)`, or "
            "pass `mask=` to a loss of `sp.losses`. Multiplying by 0, `nanmean` and a `where` "
            "on the result all let NaN into the gradient.",
            call.place if call else case.subject.place,
        )
    return next(_merge([_Hit(GIVEN, "error", defect, call)]))


def _merge(hits: list[_Hit]) -> Iterator[Finding]:
    """One finding for each operation to blame. A warning joins whatever its line has already."""
    groups: dict[tuple[object, object], list[_Hit]] = {}
    for hit in sorted(hits, key=lambda hit: hit.severity != "error"):
        key = (hit.call.place, hit.call.name) if hit.call else (None, None)
        if hit.severity != "error" and key not in groups:
            key = next((other for other in groups if other[0] == key[0]), key)  # type: ignore[assignment]
        groups.setdefault(key, []).append(hit)
    for first, *rest in groups.values():
        call = first.call
        message = f"Starting at {f'`{call.name}`' if call else 'an unseen step'}, {first.defect}."
        also = first.probe + f"; also {', '.join(hit.probe for hit in rest)}" * bool(rest)
        fix = first.fix or _FIXES.get(call.name if call else "", _GUARD)
        yield finding(CODE, first.severity, message, fix, call.place if call else None, also)

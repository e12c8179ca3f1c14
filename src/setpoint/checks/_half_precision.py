"""`half-precision`: overflow, underflow or drift in float16, bfloat16 or autocast."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from setpoint.checks._case import Case
from setpoint.checks._dtypes import HALF, HalfKernels, cast, exact, is_overflow
from setpoint.checks._edge_cases import constant_prediction, perfect, zero_prediction, zero_target
from setpoint.checks._origin import origin
from setpoint.checks._outcome import Inputs, Outcome, distance
from setpoint.checks._place import where_raised
from setpoint.checks._report import GIVEN, Finding, Skipped, describe, finding
from setpoint.checks._resize import narrow, tile
from setpoint.checks._roles import bounds
from setpoint.checks._trace import Call, Trace

CODE = "half-precision"
_MANY = 2**18  # Elements of 0.25 or more then add up to inf in float16.
_LARGEST = 2**21  # Elements in one tensor.
_MOST_WORK = 50_000_000  # Elements written, over all calls.
_TOTALS = re.compile("sum|norm|dot|mm|matmul|dist|trace|scatter|index_add|tensor|full")
_DRIFT = 0.05
_AUTOCAST_LOWERS = ("conv", "mm", "bmm", "addmm", "matmul", "linear", "einsum")
_UPCAST = (
    "Convert the inputs with `.float()` at the start of the loss, as the losses of `sp.losses` "
    "and `@sp.losses.pointwise` do. In float16, 65,520 is inf and 1e-8 is 0."
)
_FINFO = "Take the constant from `torch.finfo(x.dtype)`, or convert the inputs with `.float()`."
_NO_AUTOCAST = (
    "Compute the loss on `.float()` inputs inside `torch.autocast(pred.device.type, "
    "enabled=False)`. Autocast lowers convolutions and matrix products even on float32 inputs."
)


@dataclass(frozen=True)
class _Setting:
    dtype: torch.dtype
    autocast: bool

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.") + " autocast" * self.autocast

    def lower(self, case: Case, inputs: Inputs) -> Inputs:
        """Under autocast the network's output is in half precision, and the data is not."""
        names = case.subject.predictions if self.autocast else inputs
        return {**inputs, **cast({name: inputs[name] for name in names}, self.dtype)}

    def context(self, case: Case) -> contextlib.AbstractContextManager[Any]:
        device = case.given.inputs[case.lead].device
        return torch.autocast(device.type, self.dtype, enabled=self.autocast)

    def run(self, case: Case, inputs: Inputs, *, backward: bool) -> Outcome:
        with HalfKernels():
            return case.run(self.lower(case, inputs), backward=backward, context=self.context(case))


def probe_half_precision(case: Case) -> Iterator[Finding | Skipped]:
    if case.repair == "float32":
        call = origin(case, case.given.inputs, case.given.outcome)
        message = f"In half precision {case.given.outcome.defect}{_at(call)}; in float32 it is not."
        yield finding(CODE, "error", message, _UPCAST, call.place if call else None)
        return
    inputs = case.comparable().inputs
    settings = [_Setting(dtype, False) for dtype in HALF]
    if _lowered_by_autocast(case):
        settings += [_Setting(dtype, True) for dtype in HALF]
    if any(max(map(abs, bounds(t))) > torch.finfo(torch.float16).max for t in inputs.values()):
        yield Skipped(CODE, "float16", "the inputs themselves do not fit")
        settings = [setting for setting in settings if setting.dtype != torch.float16]
    large = _large(case)
    if large[case.lead].numel() < case.working.inputs[case.lead].numel():
        yield Skipped(
            CODE, "the whole batch", f"it is costly, so {len(large[case.lead])} samples stood in"
        )
    for name, probe, is_large in _probes(case, inputs, large):
        # Rounding the inputs first keeps their own rounding error out of the comparison.
        rounded = _rounded(probe)
        reference = case.run(rounded, backward=not is_large)
        if is_large and reference.defect and _casts_to_half(case):
            yield _report(case, settings[0], rounded, reference, reference.defect, name)
            return
        for setting in (settings[:1] if is_large else settings) if reference.healthy else ():
            outcome = setting.run(case, rounded, backward=not is_large)
            if outcome.error is None:
                if symptom := _symptom(case, reference, outcome, setting.dtype):
                    yield _report(case, setting, rounded, outcome, symptom, name)
                    return
            elif is_overflow(outcome.error):
                message = f"In {setting}, the loss raises {describe(outcome.error)}."
                yield finding(CODE, "warning", message, _FINFO, where_raised(outcome.error), name)
                return
            elif probe is inputs:
                yield Skipped(CODE, str(setting), f"the loss raised {describe(outcome.error)}")


def _casts_to_half(case: Case) -> bool:
    return any(value.dtype in HALF for call in case.small.trace.calls for value in call.outputs)


def _lowered_by_autocast(case: Case) -> Call | None:
    return next((c for c in case.small.trace.calls if c.name.startswith(_AUTOCAST_LOWERS)), None)


def _report(
    case: Case, setting: _Setting, inputs: Inputs, outcome: Outcome, symptom: str, name: str
) -> Finding:
    if setting.autocast:
        call = _lowered_by_autocast(case)
    else:
        # A count that overflows gives a finite result too: 0.
        with HalfKernels():
            call = origin(case, setting.lower(case, inputs), outcome, setting.context(case))
    message, fix = (
        f"In {setting}{_at(call)}, {symptom}.",
        _NO_AUTOCAST if setting.autocast else _UPCAST,
    )
    return finding(CODE, "warning", message, fix, call.place if call else case.subject.place, name)


def _rounded(inputs: Inputs) -> Inputs:
    """Values that both half types hold exactly. One too large for float16 stays as it is."""
    coarse = cast(inputs, torch.bfloat16)
    rounded = cast(cast(coarse, torch.float16), torch.float32)
    return {name: t.where(t.isfinite(), coarse[name]) for name, t in rounded.items()}


def _at(call: Call | None) -> str:
    return f", starting at `{call.name}`" if call else ""


def _probes(case: Case, inputs: Inputs, large: Inputs) -> Iterator[tuple[str, Inputs, bool]]:
    """Each probe's name and inputs, and whether it is too large to be worth a backward pass."""
    yield GIVEN, inputs, False
    if large is not inputs and not _is_fine(case, large):
        yield case.describe(large), large, True
    if (target := case.roles[0].target) is not None:
        yield "a perfect prediction", perfect(case, inputs), False
        yield (
            "a zero prediction and target",
            zero_prediction(case, zero_target(case, inputs)),
            False,
        )
        flat, truth = constant_prediction(case, inputs), inputs[target]
        continuous = truth.is_floating_point() and not case.roles[0].probability
        if continuous and truth.shape == flat[case.lead].shape:
            yield "a constant prediction and target", {**flat, target: flat[case.lead] * 0.9}, False
    yield "a zero prediction", zero_prediction(case, inputs), False


def _is_fine(case: Case, large: Inputs) -> bool:
    """A shortcut that needs no float32 run: float16 gives what the given inputs gave."""
    outcome = _Setting(torch.float16, False).run(case, large, backward=False)
    return distance(case.working.outcome.terms, outcome.terms) < _DRIFT


def _large(case: Case) -> Inputs:
    """The given inputs, tiled until a sum can overflow, or cut to an affordable batch."""
    inputs, shape = case.working.inputs, case.working.inputs[case.lead].shape
    if not shape or case.subject.model is not None:
        return inputs
    work = max(1, sum(_sizes(case.working.trace)))
    if work > _MOST_WORK:
        return narrow(inputs, case.lead, 0, 0, max(1, shape[0] * _MOST_WORK // work))
    # Only valid elements are summed and counted, and labels are fewer than their logits.
    counts = [math.prod(shape), *(int(mask.valid(inputs).sum()) for mask in case.masks)]
    counts += [inputs[role.target].numel() for role in case.roles if role.target]
    largest = max(math.prod(shape), *_sizes(case.working.trace), 1)
    times = min(-(-_MANY // max(1, min(counts))), _MOST_WORK // work, _LARGEST // largest)
    if times < 2 or not _accumulates(case):
        return inputs
    keeps_last = len(shape) - 1 in (case.roles[0].class_axis, case.roles[0].simplex)
    for axis in (len(shape) - 1, 0) if len(shape) > 3 and not keeps_last else (0,):
        if _grows_linearly(case, axis):
            return tile(inputs, case.lead, axis, times)
    return inputs


def _accumulates(case: Case) -> bool:
    """Whether a half-precision result can grow with the input. That of a mean cannot."""
    setting, trace = _Setting(torch.float16, False), Trace()
    with HalfKernels():
        case.run(setting.lower(case, case.small.inputs), trace=trace, backward=False)
    calls = [call for call in trace.calls if any(value.dtype in HALF for value in call.outputs)]
    return not trace.calls or any(map(_is_total, calls))


def _is_total(call: Call) -> bool:
    """Whether `call` adds many elements up, or takes in a count or a sum of another type."""
    reduction = call.arguments.get("reduction")
    is_foreign = any(not value.shape and value.dtype not in HALF for value in call.operands)
    return reduction in ("sum", "batchmean") or is_foreign or bool(_TOTALS.search(call.name))


def _grows_linearly(case: Case, axis: int) -> bool:
    doubled = case.sample(tile(case.small.inputs, case.lead, axis, 2), backward=False)
    before, after = _sizes(case.small.trace), _sizes(doubled.trace)
    return len(before) == len(after) and all(
        b < 3 * a or b < 64 for a, b in zip(before, after, strict=True)
    )


def _sizes(trace: Trace) -> list[int]:
    return [math.prod(value.shape) for call in trace.calls for value in call.outputs]


def _norm(tensors: Inputs) -> float:
    return math.hypot(*(float(exact(tensor).norm()) for tensor in tensors.values()))


def _symptom(case: Case, reference: Outcome, outcome: Outcome, dtype: torch.dtype) -> str | None:
    limit = torch.finfo(dtype).max
    if any(g.abs().max() > limit / 16 for g in reference.gradients.values() if g.numel()):
        # No implementation could return this gradient in that type.
        outcome = replace(outcome, gradients={})
    if outcome.defect:
        return f"{outcome.defect}, where float32 gives a finite one"
    if outcome.terms.keys() != reference.terms.keys():
        return None
    error = _norm({n: exact(t) - exact(outcome.terms[n]) for n, t in reference.terms.items()})
    scale = max(_norm(reference.terms), _norm(case.small.outcome.terms))
    if error > _DRIFT * scale and (error > 4 * torch.finfo(dtype).eps or not _norm(outcome.terms)):
        wanted, got = (
            sum(float(exact(t).mean()) for t in o.terms.values()) for o in (reference, outcome)
        )
        return f"the loss is {got:.4g}, where float32 gives {wanted:.4g}"
    expected = _norm(reference.gradients)
    matters = outcome.gradients and expected > 0.1 * _norm(case.small.outcome.gradients) > 0
    return "the gradient vanishes" if matters and _norm(outcome.gradients) < expected / 10 else None

"""`half-precision`: overflow, underflow or drift in float16, bfloat16 or autocast."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import GIVEN, Finding, Severity, Skipped, describe, finding
from setpoint.checks.inputs import _variations as variations
from setpoint.checks.inputs._resize import tile
from setpoint.checks.inputs._values import bounds, in_unit_range
from setpoint.checks.running._blame import where_raised
from setpoint.checks.running._origin import origin
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._precision import HALF, HalfKernels, cast, is_overflow
from setpoint.checks.running._tensors import Inputs, exact
from setpoint.checks.running._trace import Call, Trace

CODE = "half-precision"
_MANY = 2**18  # Elements of 0.25 or more then add up to inf in float16.
_LARGEST = 2**21  # Elements in one tensor.
_MOST_WORK = 30_000_000  # Elements written, over all calls.
_TOTALS = re.compile("sum|norm|dot|mm|matmul|dist|trace|scatter|index_add")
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
        names = [role.name for role in case.roles.predictions] if self.autocast else inputs
        return {**inputs, **cast({name: inputs[name] for name in names}, self.dtype)}

    def context(self, case: Case) -> contextlib.AbstractContextManager[Any]:
        device = case.given.inputs[case.lead].device
        return torch.autocast(device.type, self.dtype, enabled=self.autocast)


def probe_half_precision(case: Case) -> Iterator[Finding | Skipped]:
    if case.repair == "float32":
        call = origin(case.subject, case.given.inputs, case.given.outcome)
        message = f"In half precision {case.given.outcome.defect}{_at(call)}; in float32 it is not."
        yield finding(CODE, "error", message, _UPCAST, call.place if call else None)
        return
    inputs, lowered = case.comparable().inputs, _lowered_by_autocast(case)
    if case.subject.is_large_model:
        raise CannotProbe("the model is too large to copy in half precision")
    settings = [_Setting(dtype, autocast) for autocast in (False, True) for dtype in HALF]
    settings = settings if lowered else settings[:2]
    if any(max(map(abs, bounds(t))) > torch.finfo(torch.float16).max for t in inputs.values()):
        yield Skipped(CODE, "float16", "the inputs themselves do not fit")
        settings = [setting for setting in settings if setting.dtype != torch.float16]
    for name, probe, severity, is_large in _probes(case, inputs):
        # Rounding the inputs first keeps their own rounding error out of the comparison.
        rounded = _rounded(probe)
        reference = case.run(rounded, backward=not is_large)
        if is_large and reference.defect and _casts_to_half(case):
            yield _report(case, settings[0], rounded, reference, reference.defect, name, severity)
            return
        for setting in (settings[:1] if is_large else settings) if reference.healthy else ():
            with HalfKernels():
                half, context = setting.lower(case, rounded), setting.context(case)
                outcome = case.run(half, backward=not is_large, context=context)
            if outcome.error is None:
                if symptom := _symptom(case, reference, outcome, setting.dtype):
                    yield _report(case, setting, rounded, outcome, symptom, name, severity)
                    return
            elif is_overflow(outcome.error):
                message = f"In {setting}, the loss raises {describe(outcome.error)}."
                yield finding(CODE, severity, message, _FINFO, where_raised(outcome.error), name)
                return
            elif probe is inputs:
                yield Skipped(CODE, str(setting), f"the loss raised {describe(outcome.error)}")


def _probes(case: Case, inputs: Inputs) -> Iterator[tuple[str, Inputs, Severity, bool]]:
    """Each probe's name, inputs and severity, and whether it is too large for a backward pass."""
    roles, whole = case.roles, case.working.inputs
    yield GIVEN, inputs, "warning", False
    totals = _casts_to_half(case) or any(
        _TOTALS.search(call.name) or call.arguments.get("reduction") in ("sum", "batchmean")
        for call in case.small.trace.calls
    )
    if whole is not inputs and totals and sum(_sizes(case.working.trace)) < _MOST_WORK:
        yield GIVEN, whole, "warning", True
    if roles.targets:
        yield variations.PERFECT, variations.matched(roles, inputs), "warning", False
    flat = variations.each(roles, inputs, variations.constant)
    for role in roles.predictions:
        if role.pull and role.link == "same" and inputs[role.target or ""].is_floating_point():
            truth = flat[role.name].reshape(inputs[role.target or ""].shape) * 0.9
            yield (
                "a constant prediction and target",
                {**flat, role.target or "": truth},
                "warning",
                False,
            )
            break
    # Few networks give exact zeros, unless the user's inputs are in half precision already.
    rare: Severity = "warning" if case.given.inputs[case.lead].dtype in HALF else "note"
    silent = variations.zero_targets(roles, inputs)
    # Black images and empty segmentations are common.
    unit = all(in_unit_range(inputs[name]) for name in roles.targets) and bool(roles.targets)
    yield "an all-zero target", silent, "warning" if unit else rare, False
    yield (
        "a zero prediction and target",
        variations.each(roles, silent, variations.zero),
        "warning" if unit else rare,
        False,
    )
    if totals and (large := _tiled(case)) is not None:
        yield case.describe(large), large, rare, True


def _tiled(case: Case) -> Inputs | None:
    """The given inputs, tiled until a sum can overflow, if that is affordable."""
    inputs, sizes = case.working.inputs, _sizes(case.working.trace)
    shape = inputs[case.lead].shape
    # Only valid elements are summed and counted, and labels are fewer than their logits.
    counts = [math.prod(shape), *(int(mask.valid(inputs).sum()) for mask in case.roles.masks)]
    counts += [inputs[name].numel() for name in case.roles.targets]
    affordable = _MOST_WORK // max(1, sum(sizes)), _LARGEST // max(math.prod(shape), *sizes, 1)
    times = min(-(-_MANY // max(1, min(counts))), *affordable)
    # The last axis of a map or a signal can be longer, and that of an embedding cannot.
    stretches = len(shape) - 1 not in case.fixed_axes and (len(shape) > 3 or shape[-1:] > (999,))
    axes = [len(shape) - 1] * stretches + [0]
    for axis in axes if times > 1 and case.has_batch else ():
        doubled = case.sample(tile(case.small.inputs, case.lead, axis, 2), backward=False)
        before, after = _sizes(case.small.trace), _sizes(doubled.trace)
        grows_linearly = all(b < 3 * a or b < 64 for a, b in zip(before, after, strict=False))
        if len(before) == len(after) and grows_linearly:
            return tile(inputs, case.lead, axis, times)
    return None


def _casts_to_half(case: Case) -> bool:
    return any(value.dtype in HALF for call in case.small.trace.calls for value in call.outputs)


def _lowered_by_autocast(case: Case) -> Call | None:
    return next((c for c in case.small.trace.calls if c.name.startswith(_AUTOCAST_LOWERS)), None)


def _report(
    case: Case,
    setting: _Setting,
    inputs: Inputs,
    outcome: Outcome,
    symptom: str,
    name: str,
    severity: Severity,
) -> Finding:
    if setting.autocast:
        call, fix = _lowered_by_autocast(case), _NO_AUTOCAST
    else:
        with HalfKernels():
            call, fix = origin(case.subject, setting.lower(case, inputs), outcome), _UPCAST
    message = f"In {setting}{_at(call)}, {symptom}."
    return finding(CODE, severity, message, fix, call.place if call else case.subject.place, name)


def _rounded(inputs: Inputs) -> Inputs:
    """Values that both half types hold exactly. One too large for float16 stays as it is."""
    coarse = cast(inputs, torch.bfloat16)
    rounded = cast(cast(coarse, torch.float16), torch.float32)
    return {name: t.where(t.isfinite(), coarse[name]) for name, t in rounded.items()}


def _at(call: Call | None) -> str:
    return f", starting at `{call.name}`" if call else ""


def _sizes(trace: Trace) -> list[int]:
    return [math.prod(value.shape) for call in trace.calls for value in call.outputs]


def _norm(tensors: Inputs) -> float:
    return math.hypot(*(float(exact(tensor).norm()) for tensor in tensors.values()))


def _symptom(case: Case, reference: Outcome, outcome: Outcome, dtype: torch.dtype) -> str | None:
    limit, usual = torch.finfo(dtype).max, case.small.outcome
    if any(g.abs().max() > limit / 16 for g in reference.gradients.values() if g.numel()):
        # No implementation could return this gradient in that type.
        outcome = replace(outcome, gradients={})
    if outcome.defect:
        return f"{outcome.defect}, where float32 gives a finite one"
    if any(outcome.terms.get(n, t[None]).shape != t.shape for n, t in reference.terms.items()):
        return None
    error = _norm({n: exact(t) - exact(outcome.terms[n]) for n, t in reference.terms.items()})
    scale = max(_norm(reference.terms), _norm(usual.terms))
    if error > _DRIFT * scale and (error > 4 * torch.finfo(dtype).eps or not _norm(outcome.terms)):
        return f"the loss is {outcome.value:.4g}, where float32 gives {reference.value:.4g}"
    expected = _norm(reference.gradients)
    matters = outcome.gradients and expected > 0.1 * _norm(usual.gradients) > 0
    return "the gradient vanishes" if matters and _norm(outcome.gradients) < expected / 10 else None

"""`half-precision`: overflow, underflow or drift in float16, bfloat16 or autocast."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import GIVEN, Finding, Severity, Skipped, describe, finding
from setpoint.checks.inputs import _variations as variations
from setpoint.checks.inputs._resize import fixed_axes, tile
from setpoint.checks.inputs._roles import Roles
from setpoint.checks.inputs._values import bounds, in_unit_range, is_whole, noise
from setpoint.checks.running._blame import where_raised
from setpoint.checks.running._origin import origin
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._precision import HALF, HalfKernels, cast, is_overflow
from setpoint.checks.running._tensors import Inputs, distance, exact
from setpoint.checks.running._trace import Call, Trace

_MANY = 2**18  # Elements of 0.25 or more then add up to inf in float16.
_LARGEST, _MOST_WORK = 2**21, 30_000_000  # Elements in one tensor, and written by all calls.
_DRIFT = 0.05
_TOTALS = re.compile("sum|batchmean|norm|dot|mm|matmul|dist|trace|scatter|index_add")
_AUTOCAST_LOWERS = ("conv", "mm", "bmm", "addmm", "matmul", "linear", "einsum")
_UPCAST = "Convert the inputs with `.float()` first. In float16, 65,520 is inf and 1e-8 is 0."
_FINFO = "Take the constant from `torch.finfo(x.dtype)`, or convert the inputs with `.float()`."
_NO_AUTOCAST = "Compute it on `.float()` inputs, inside `torch.autocast(device, enabled=False)`."


def probe(case: Case) -> Iterator[Finding | Skipped]:
    if case.repair == "float32":
        call, defect = origin(case.subject, *case.given[:2]), case.given.outcome.defect
        message = f"In half precision{_at(call)}, {defect}, where float32 gives a finite one."
        yield finding("error", message, _UPCAST, call.place if call else None)
        return
    inputs, _, trace = case.comparable()
    if case.subject.has_large_model:
        raise CannotProbe("the model is too large to copy in half precision")
    lowered = next((c for c in trace.calls if c.name.startswith(_AUTOCAST_LOWERS)), None)
    fits = all(max(map(abs, bounds(t))) <= torch.finfo(torch.float16).max for t in inputs.values())
    if not fits:
        yield Skipped("", "float16", "the inputs themselves do not fit")
    settings = [(d, auto) for auto in (False, True)[: 1 + bool(lowered)] for d in HALF[not fits :]]
    tries = sorted(_variations(case, inputs), key=lambda entry: entry[2] == "note")
    for name, varied, severity, is_large in tries:
        # Rounding the inputs first keeps their own rounding error out of the comparison.
        coarse = cast(varied, torch.bfloat16)
        rounded = cast(cast(coarse, torch.float16), torch.float32)
        rounded = {n: t.where(t.isfinite(), coarse[n]) for n, t in rounded.items()}
        reference = case.run(rounded, backward=not is_large)
        # A loss that casts to half precision by itself has no float32 to compare with.
        usable = reference.healthy or (is_large and reference.defect and _casts_to_half(trace))
        for dtype, autocast in settings[: 1 if is_large else None] if usable else ():
            # Under autocast the network's output is in half precision, and the data is not.
            names = [role.name for role in case.roles.predictions] if autocast else rounded
            half = rounded | cast({name: rounded[name] for name in names}, dtype)
            context = torch.autocast(inputs[case.lead].device.type, dtype, enabled=autocast)
            setting = str(dtype).removeprefix("torch.") + " autocast" * autocast
            with HalfKernels():
                outcome = case.run(half, backward=not is_large, context=context)
                drifts = name != variations.PERFECT
                symptom = not outcome.error and _symptom(case, reference, outcome, dtype, drifts)
                call = lowered if autocast or not symptom else origin(case.subject, half, outcome)
            if symptom:
                message = f"In {setting}{_at(call)}, {symptom}."
                fix = _NO_AUTOCAST if autocast else _UPCAST
                yield finding(severity, message, fix, call.place if call else None, name)
                return
            if (error := outcome.error) and is_overflow(error):
                message = f"In {setting}, the loss raises {describe(error)}."
                yield finding(severity, message, _FINFO, where_raised(error), name)
                return
            if error and varied is inputs:
                yield Skipped("", setting, f"the loss raised {describe(error)}")


def _variations(case: Case, inputs: Inputs) -> Iterator[tuple[str, Inputs, Severity, bool]]:
    """Each one's name, inputs and severity, and whether it is too large for a backward pass."""
    roles, trace, (whole, _, whole_trace) = case.roles, case.small.trace, case.working
    yield GIVEN, inputs, "warning", False
    words = (f"{call.name} {call.arguments.get('reduction')}" for call in trace.calls)
    adds_up = _casts_to_half(trace) or any(map(_TOTALS.search, words))
    if whole is not inputs and adds_up and sum(_sizes(whole_trace)) < _MOST_WORK:
        yield GIVEN, whole, "warning", True
        for empty in list(variations.of_masks(roles, whole))[:1]:
            yield empty.name, empty.inputs, "warning", True
    best = variations.perfect(roles, inputs, in_range=True)
    if roles.targets:
        yield variations.PERFECT, _partly(roles, inputs, best), "warning", False
    flat = variations.each(roles, inputs, variations.constant)
    plain = [r for r in roles.predictions if r.pull and not r.link and not r.class_axis]
    # Flat regions and exact zeros are common only in images and segmentations.
    rare: Severity = "warning" if case.given.inputs[case.lead].dtype in HALF else "note"
    if near := {r.target: 0.9 * flat[r.name].reshape_as(inputs[r.target]) for r in plain}:
        usual: Severity = "warning" if inputs[case.lead].ndim > 3 else rare
        yield "a constant prediction and target", flat | near, usual, False
    unit = roles.targets and all(in_unit_range(inputs[name]) for name in roles.targets)
    silent = variations.zero_targets(roles, inputs)
    both = variations.zero(roles, silent)
    yield "an all-zero target", silent, "warning" if unit else rare, False
    yield "a zero prediction and target", both, "warning" if unit else rare, False
    if adds_up and case.has_batch and (large := _tiled(case)):
        yield case.describe(large), large, "note", True


def _partly(roles: Roles, inputs: Inputs, best: Inputs) -> Inputs:
    """Rounding makes single values exact, but never a whole signal. Classes saturate anyway."""
    signals = (r for r in roles.predictions if r.pull and not (r.link or r.simplex))
    names = (n for r in signals if not is_whole(inputs[r.target]) for n in (r.name, r.target))
    return best | {name: best[name].where(noise(best[name]) < 0.5, inputs[name]) for name in names}


def _tiled(case: Case) -> Inputs | None:
    """The given inputs, tiled until a sum can overflow, if that is affordable."""
    inputs, sizes = case.working.inputs, _sizes(case.working.trace)
    before = _sizes(case.small.trace)
    # Only valid elements are summed and counted, and labels are fewer than their logits.
    pred, counts = inputs[case.lead], [int(m.valid(inputs).sum()) for m in case.roles.masks]
    fewest = min([pred.numel(), *counts, *(inputs[name].numel() for name in case.roles.targets)])
    affordable = _MOST_WORK // (1 + sum(sizes)), _LARGEST // max([pred.numel(), *sizes])
    last = pred.ndim - 1
    # The last axis of a map or a signal can be longer, and that of an embedding cannot.
    stretches = (last > 2 or pred.shape[-1] > 999) and last not in fixed_axes(inputs, case.lead)
    for axis in [last] * stretches + [0]:
        # A sum may run over one sample alone.
        if (times := min(1 + _MANY // (1 + fewest // (len(pred) if axis else 1)), *affordable)) < 2:
            continue
        doubled = tile(case.small.inputs, case.lead, axis, 2)
        after = _sizes(case.sample(doubled, backward=False).trace)
        is_linear = all(b < 3 * a or b < 64 for a, b in zip(before, after, strict=False))
        if is_linear and len(before) == len(after):
            return tile(inputs, case.lead, axis, times)
    return None


def _casts_to_half(trace: Trace) -> bool:
    return any(value.dtype in HALF for call in trace.calls for value in call.outputs)


def _at(call: Call | None) -> str:
    return f", starting at `{call.name}`" if call else ""


def _sizes(trace: Trace) -> list[int]:
    return [math.prod(value.shape) for call in trace.calls for value in call.outputs]


def _norm(tensors: Inputs) -> float:
    return math.hypot(*(float(exact(tensor).norm()) for tensor in tensors.values()))


def _symptom(case: Case, full: Outcome, half: Outcome, dtype: torch.dtype, drifts: bool) -> str:
    limits, usual = torch.finfo(dtype), case.small.outcome
    if any(g.abs().max() > limits.max / 16 for g in full.gradients.values() if g.numel()):
        half = replace(half, gradients={})  # No implementation could return it in that type.
    if half.defect:
        return half.defect + ", where float32 gives a finite one" * full.healthy
    if not drifts or distance(full.terms, half.terms) == math.inf:
        return ""
    error = _norm({name: exact(t) - exact(half.terms[name]) for name, t in full.terms.items()})
    is_rounding = error <= 4 * limits.eps and _norm(half.terms)
    if error > _DRIFT * max(_norm(full.terms), _norm(usual.terms)) and not is_rounding:
        return f"the loss is {half.value:.4g}, where float32 gives {full.value:.4g}"
    matters = half.gradients and _norm(full.gradients) > 0.1 * _norm(usual.gradients) > 0
    vanishes = matters and _norm(half.gradients) < _norm(full.gradients) / 10
    return "the gradient vanishes" if vanishes else ""

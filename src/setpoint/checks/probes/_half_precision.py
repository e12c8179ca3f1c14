"""`half-precision`: overflow, underflow or drift in float16, bfloat16 or autocast."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import GIVEN, Finding, Severity, Skipped, describe, finding
from setpoint.checks.inputs import _variations as variations
from setpoint.checks.inputs._resize import tile
from setpoint.checks.inputs._values import bounds, in_unit_range, is_whole, noise
from setpoint.checks.running._blame import where_raised
from setpoint.checks.running._origin import origin
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._precision import HALF, HalfKernels, cast, is_overflow
from setpoint.checks.running._tensors import Inputs, distance, exact, norm
from setpoint.checks.running._trace import Trace

_MANY = 2**18  # Elements of 0.25 or more then add up to inf in float16.
_LARGEST, _MOST_WORK = 2**21, 30_000_000  # Elements in one tensor, and written by all calls.
_DRIFT = 0.05
_TOTALS = ("sum", "batchmean", "norm", "dot", "mm", "matmul", "dist", "scatter", "index_add")
_AUTOCAST_LOWERS = ("conv", "mm", "bmm", "addmm", "matmul", "linear", "einsum")
UPCAST = "Convert the inputs with `.float()` first. In float16, 65,520 is inf and 1e-8 is 0."
_FINFO = "Take the constant from `torch.finfo(x.dtype)`, or convert the inputs with `.float()`."
_NO_AUTOCAST = "Compute it on `.float()` inputs, inside `torch.autocast(device, enabled=False)`."


def probe(case: Case) -> Iterator[Finding | Skipped]:
    inputs, _, trace = case.comparable()
    if case.given.outcome.defect:
        return  # `nonfinite` has reported it under this code.
    if case.subject.has_large_model:
        raise CannotProbe("the model is too large to copy. Pass its output, or a smaller model")
    lowered = next((c for c in trace.calls if c.name.startswith(_AUTOCAST_LOWERS)), None)
    fits = all(max(map(abs, bounds(t))) <= torch.finfo(torch.float16).max for t in inputs.values())
    if not fits:
        yield Skipped("", "float16", "the inputs themselves do not fit. Pass them in larger units")
    settings = [(d, auto) for auto in (False, True)[: 1 + bool(lowered)] for d in HALF[not fits :]]
    for name, varied, severity, is_large in sorted(_tries(case), key=lambda t: t[2] == "note"):
        # Rounding the inputs first keeps their own rounding error out of the comparison.
        coarse = cast(varied, torch.bfloat16)
        rounded = cast(cast(coarse, torch.float16), torch.float32)
        rounded = {n: t.where(t.isfinite(), coarse[n]) for n, t in rounded.items()}
        reference = case.run(rounded, backward=not is_large)
        for dtype, autocast in settings[: 1 if is_large else None] if reference.healthy else ():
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
                start = f", starting at `{call.name}`" if call else ""
                message, fix = (
                    f"In {setting}{start}, {symptom}.",
                    _NO_AUTOCAST if autocast else UPCAST,
                )
                yield finding(severity, message, fix, call.place if call else None, name)
                return
            if (error := outcome.error) and is_overflow(error):
                message = f"In {setting}, the loss raises {describe(error)}."
                yield finding(severity, message, _FINFO, where_raised(error), name)
                return
            if error and varied is inputs:
                yield Skipped("", setting, f"the loss refuses it with {describe(error)}")


def _tries(case: Case) -> Iterator[tuple[str, Inputs, Severity, bool]]:
    """Each one's name, inputs and severity, and whether it is too large for a backward pass."""
    roles, (inputs, _, trace), whole = case.roles, case.small, case.given.inputs
    yield GIVEN, inputs, "warning", False
    words = " ".join(f"{call.name} {call.arguments.get('reduction')}" for call in trace.calls)
    adds_up = any(word in words for word in _TOTALS)
    if whole is not inputs and adds_up and sum(_sizes(case.given.trace)) < _MOST_WORK:
        yield GIVEN, whole, "warning", True
    # Rounding makes single values exact, but never a whole signal. Classes saturate anyway.
    best = variations.perfect(roles, inputs)
    for role in (r for r in roles.predictions if r.is_plain and not is_whole(inputs[r.target])):
        for name in (role.name, role.target):
            best[name] = best[name].where(noise(best[name]) < 0.5, inputs[name])
    yield variations.PERFECT, best, "warning", False
    # Flat regions and exact zeros are common only in images and segmentations.
    is_image = roles.targets and all(in_unit_range(inputs[name]) for name in roles.targets)
    severity: Severity = "warning" if is_image or whole[case.lead].dtype in HALF else "note"
    flat, plain = variations.constant(roles, inputs), [r for r in roles.predictions if r.is_plain]
    near = {r.target: 0.9 * flat[r.name].reshape_as(inputs[r.target]) for r in plain}
    near = {name: tensor for name, tensor in near.items() if not is_whole(inputs[name])}
    yield "a constant prediction and target", flat | near, severity, False
    black = variations.zero(roles, variations.zero_targets(roles, inputs))
    yield "a zero prediction and target", black, severity, False
    if adds_up and case.has_batch and (large := _tiled(case)):
        yield case.describe(large), large, "note", True


def _tiled(case: Case) -> Inputs | None:
    """The given batch, repeated until a sum can overflow, if that is affordable."""
    inputs, sizes = case.given.inputs, _sizes(case.given.trace)
    # Only valid elements are summed and counted, and labels are fewer than their logits.
    counts = [int(mask.valid(inputs).sum()) for mask in case.roles.masks]
    fewest = min(counts + [inputs[name].numel() for name in (case.lead, *case.roles.targets)])
    affordable = _MOST_WORK // (1 + sum(sizes)), _LARGEST // max([1, *sizes])
    if (times := min(1 + _MANY // (1 + fewest), *affordable)) < 2:
        return None
    # A table of all pairs, or a loop over the batch, would take too long.
    before = _sizes(case.small.trace)
    after = _sizes(case.sample(tile(case.small.inputs, case.lead, 0, 2)).trace)
    is_linear = all(b < 3 * a or b < 64 for a, b in zip(before, after, strict=False))
    return tile(inputs, case.lead, 0, times) if is_linear and len(before) == len(after) else None


def _sizes(trace: Trace) -> list[int]:
    return [math.prod(value.shape) for call in trace.calls for value in call.outputs]


def _symptom(case: Case, full: Outcome, half: Outcome, dtype: torch.dtype, drifts: bool) -> str:
    limits, usual = torch.finfo(dtype), case.small.outcome
    if any(g.abs().max() > limits.max / 16 for g in full.gradients.values() if g.numel()):
        half = replace(half, gradients={})  # No implementation could return it in that type.
    if half.defect:
        return f"{half.defect}, where float32 gives a finite one"
    if not drifts or distance(full.terms, half.terms) == math.inf:
        return ""
    error = norm({name: exact(t) - exact(half.terms[name]) for name, t in full.terms.items()})
    is_rounding = error <= 4 * limits.eps and norm(half.terms)
    if error > _DRIFT * max(norm(full.terms), norm(usual.terms)) and not is_rounding:
        return f"the loss is {half.value:.4g}, where float32 gives {full.value:.4g}"
    matters = half.gradients and norm(full.gradients) > 0.1 * norm(usual.gradients) > 0
    vanishes = matters and norm(half.gradients) < norm(full.gradients) / 10
    return "the gradient vanishes" if vanishes else ""

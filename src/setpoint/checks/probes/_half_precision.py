"""`half-precision`: overflow, underflow or drift in float16, bfloat16 or autocast."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import GIVEN, Findings, Skipped, describe, finding
from setpoint.checks.inputs._values import bounds, in_unit_range, noise
from setpoint.checks.inputs._variations import BLACK, FLAT, PERFECT, variations
from setpoint.checks.running._blame import where_raised
from setpoint.checks.running._kernels import HALF, OVERFLOW, HalfKernels, cast
from setpoint.checks.running._subject import Outcome
from setpoint.checks.running._tensors import Inputs, distance, norm

_DRIFT = 0.05
_AUTOCAST_LOWERS = ("conv", "mm", "bmm", "addmm", "matmul", "linear", "einsum")
UPCAST = "Convert the inputs with `.float()` first. In float16, 65,520 is inf and 1e-8 is 0."
_NO_AUTOCAST = "Compute it on `.float()` inputs, inside `torch.autocast(device, enabled=False)`."


def probe(case: Case) -> Findings:
    inputs, _, trace = case.comparable()
    if not case.subject.can_cast:
        raise CannotProbe("the model is too large to copy. Pass its output, or a smaller model")
    lowered = next((c for c in trace.calls if c.name.startswith(_AUTOCAST_LOWERS)), None)
    fits = all(max(map(abs, bounds(t))) <= torch.finfo(torch.float16).max for t in inputs.values())
    if not fits:
        yield Skipped("", "float16", "the inputs themselves do not fit. Pass them in larger units")
    settings = [(d, auto) for auto in (False, True)[: 1 + bool(lowered)] for d in HALF[not fits :]]
    for name, varied in _tries(case) if not case.given.outcome.defect else ():
        # Rounding the inputs first keeps their own rounding error out of the comparison.
        rounded = cast(cast(cast(varied, torch.bfloat16), HALF[not fits]), torch.float32)
        is_small = varied[case.lead].shape == inputs[case.lead].shape
        reference = case.run(rounded, backward=is_small)
        for dtype, autocast in settings[: None if is_small else 1] if reference.healthy else ():
            # Under autocast the network's output is in half precision, and the data is not.
            names = [role.name for role in case.roles] if autocast else rounded
            half = rounded | cast({name: rounded[name] for name in names}, dtype)
            context = torch.autocast(inputs[case.lead].device.type, dtype, enabled=autocast)
            setting = str(dtype).removeprefix("torch.") + " autocast" * autocast
            with HalfKernels():
                outcome = case.run(half, backward=is_small, context=context)
                symptom = _symptom(case, reference, outcome, dtype, drifts=name != PERFECT)
                call = lowered if autocast or not symptom else case.subject.origin(half, outcome)
            if symptom:
                at = where_raised(outcome.error) if outcome.error else call.place if call else None
                fix = _NO_AUTOCAST if autocast else UPCAST
                yield finding("warning", f"In {setting}, {symptom}.", fix, at, name)
                return
            if outcome.error and varied is inputs:
                yield Skipped("", setting, f"the loss refuses it with {describe(outcome.error)}")


def _tries(case: Case) -> Iterator[tuple[str, Inputs]]:
    inputs, whole = case.small.inputs, case.given.inputs
    yield GIVEN, inputs
    if inputs[case.lead].numel() < whole[case.lead].numel():
        yield GIVEN, whole  # Only a sum over all of it may overflow.
    # Flat regions and exact zeros are common only in images and segmentations.
    is_image = all(in_unit_range(inputs[name]) for name in case.targets)
    for name, varied, *_ in variations(case.roles, case.masks, case.small):
        if name == PERFECT:
            # Rounding makes single values exact, but never a whole signal. Scores saturate anyway.
            signals = (n for r in case.roles if r.is_plain for n in (r.name, r.target))
            some = {n: varied[n].where(noise(inputs[n]) < 0.5, inputs[n]) for n in signals}
            yield name, varied | some
        elif name in (FLAT, BLACK) and is_image:
            yield name, varied


def _symptom(case: Case, full: Outcome, half: Outcome, dtype: torch.dtype, drifts: bool) -> str:
    if half.error:
        return f"the loss raises {describe(half.error)}" * (OVERFLOW in str(half.error))
    if any(max(map(abs, bounds(g))) > torch.finfo(dtype).max / 16 for g in full.gradients.values()):
        half = replace(half, gradients={})  # No implementation could return it in that type.
    if half.defect:
        return f"{half.defect}, where float32 gives a finite one"
    # A loss near 0 is held neither to its own size nor to the last bits of 1.
    usual, rounding = case.small.outcome, 4 * torch.finfo(dtype).eps * bool(norm(half.terms))
    floor, slope = max(norm(usual.terms), rounding / _DRIFT), norm(full.gradients)
    if drifts and distance(full.terms, half.terms, floor) > _DRIFT:
        return f"the loss is {half.value:.4g}, where float32 gives {full.value:.4g}"
    matters = drifts and half.gradients and slope > norm(usual.gradients) / 10
    return "the gradient vanishes" if matters and norm(half.gradients) < slope / 10 else ""

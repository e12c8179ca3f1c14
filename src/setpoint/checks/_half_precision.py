"""`half-precision`: overflow, underflow or drift in float16, bfloat16 or autocast."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from setpoint.checks._case import Case
from setpoint.checks._dtypes import HALF, HalfKernels, cast
from setpoint.checks._edge_cases import constant_prediction, perfect, zero_prediction, zero_target
from setpoint.checks._origin import origin
from setpoint.checks._report import GIVEN, Finding, Skipped, describe, finding
from setpoint.checks._resize import tile
from setpoint.checks._subject import Inputs, Outcome
from setpoint.checks._trace import Call, Trace

CODE = "half-precision"
_OVERFLOWS_AT = 65_536
_DRIFT = 0.05
_AUTOCAST_LOWERS = ("conv", "mm", "bmm", "addmm", "matmul", "linear", "einsum")
_UPCAST = (
    "Convert the inputs with `.float()` at the start of the loss, as the losses of `sp.losses` "
    "and `@sp.losses.pointwise` do. In float16, 65,520 is inf and 1e-8 is 0."
)
_NO_AUTOCAST = (
    "Compute the loss on `.float()` inputs inside `torch.autocast(pred.device.type, "
    "enabled=False)`. Autocast lowers convolutions and matrix products even on float32 inputs."
)


def probe_half_precision(case: Case) -> Iterator[Finding | Skipped]:
    if case.repair == "float32":
        call = origin(case, case.given.inputs)
        message = f"In half precision {case.given.outcome.defect}{_at(call)}; in float32 it is not."
        yield finding(CODE, "error", message, _UPCAST, call.place if call else None)
        return
    lowered = [c for c in case.comparable().trace.calls if c.name.startswith(_AUTOCAST_LOWERS)]
    settings = [(dtype, autocast) for autocast in {False, bool(lowered)} for dtype in HALF]
    refused = set()
    for name, inputs, backward in _probes(case):
        # Rounding the inputs first keeps their own rounding error out of the comparison.
        rounded = cast(cast(cast(inputs, torch.bfloat16), torch.float16), torch.float32)
        rounded = _keep_in_range(rounded, inputs)
        reference = case.run(rounded, backward=backward)
        if not reference.healthy:
            continue
        for dtype, autocast in settings if backward else settings[:1]:
            setting = str(dtype).removeprefix("torch.") + " autocast" * autocast
            # Under autocast the network's output is in half precision and the data is not.
            lower = case.subject.predictions if autocast else rounded
            probe = {**rounded, **cast({key: rounded[key] for key in lower}, dtype)}
            with HalfKernels():
                outcome = case.run(
                    probe, backward=backward, context=_autocast(case, dtype, autocast)
                )
                symptom = None if outcome.error else _symptom(case, reference, outcome, dtype)
                if symptom and outcome.defect:
                    call = origin(case, probe, _autocast(case, dtype, autocast))
                else:
                    call = lowered[0] if autocast else None
            if symptom:
                message = f"In {setting}{_at(call)}, {symptom}."
                place = call.place if call else case.subject.place
                fix = _NO_AUTOCAST if autocast else _UPCAST
                yield finding(CODE, "warning", message, fix, place, name)
                return
            if outcome.error and name == GIVEN and setting not in refused:
                refused.add(setting)
                yield Skipped(CODE, setting, f"the loss raised {describe(outcome.error)}")


def _keep_in_range(rounded: Inputs, inputs: Inputs) -> Inputs:
    """A value too large for float16 stays as it is: that is the data's limit, not the loss's."""
    return {
        name: tensor.where(tensor.isfinite(), inputs[name].to(tensor.dtype))
        for name, tensor in rounded.items()
    }


def _at(call: Call | None) -> str:
    return f", starting at `{call.name}`" if call else ""


def _autocast(case: Case, dtype: torch.dtype, on: bool) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(case.small.inputs[case.lead].device.type, dtype, enabled=on)


def _probes(case: Case) -> Iterator[tuple[str, Inputs, bool]]:
    """Each probe's name and inputs, and whether it is small enough for a backward pass."""
    inputs = case.small.inputs
    yield GIVEN, inputs, True
    if (large := _large(case)) is not inputs:
        yield case.describe(large), large, False
    if (target := case.roles[0].target) is not None:
        yield "a perfect prediction", perfect(case, inputs), True
        yield "a zero prediction and target", zero_prediction(case, zero_target(case, inputs)), True
        flat, truth = constant_prediction(case, inputs), inputs[target]
        continuous = truth.is_floating_point() and not case.roles[0].probability
        if continuous and truth.shape == flat[case.lead].shape:
            yield "a constant prediction and target", {**flat, target: flat[case.lead] * 0.9}, True
    yield "a zero prediction", zero_prediction(case, inputs), True


def _large(case: Case) -> Inputs:
    """The given inputs, tiled until a sum over them can overflow, if that costs in proportion."""
    inputs, shape = case.working.inputs, case.working.inputs[case.lead].shape
    times = -(-_OVERFLOWS_AT // math.prod(shape))
    if times == 1 or not shape or case.subject.model is not None:
        return inputs
    keeps_last = len(shape) - 1 in (case.roles[0].class_axis, case.roles[0].simplex)
    axis = len(shape) - 1 if len(shape) > 3 and not keeps_last else 0
    doubled = case.sample(tile(case.small.inputs, case.lead, axis, 2), backward=False)
    before, after = _sizes(case.small.trace), _sizes(doubled.trace)
    linear = len(before) == len(after) and all(
        b < 3 * a or b < 64 for a, b in zip(before, after, strict=True)
    )
    affordable = times * max(_sizes(case.working.trace), default=0) < 64 * _OVERFLOWS_AT
    return tile(inputs, case.lead, axis, times) if linear and affordable else inputs


def _sizes(trace: Trace) -> list[int]:
    return [math.prod(value.shape) for call in trace.calls for value in call.outputs]


def _norm(tensors: Inputs) -> float:
    return math.hypot(*(float(tensor.double().norm()) for tensor in tensors.values()))


def _symptom(case: Case, reference: Outcome, outcome: Outcome, dtype: torch.dtype) -> str | None:
    limit = torch.finfo(dtype).max
    if any(g.abs().max() > limit / 16 for g in reference.gradients.values() if g.numel()):
        # No implementation could return this gradient in that type.
        outcome.gradients.clear()
    if outcome.defect:
        return f"{outcome.defect}, where float32 gives a finite one"
    if outcome.terms.keys() != reference.terms.keys():
        return None
    error = _norm({n: t.double() - outcome.terms[n].double() for n, t in reference.terms.items()})
    scale = max(_norm(reference.terms), _norm(case.small.outcome.terms))
    if error > _DRIFT * scale and (error > 4 * torch.finfo(dtype).eps or not _norm(outcome.terms)):
        exact, got = (
            sum(float(t.double().mean()) for t in o.terms.values()) for o in (reference, outcome)
        )
        return f"the loss is {got:.4g}, where float32 gives {exact:.4g}"
    expected = _norm(reference.gradients)
    matters = outcome.gradients and expected > 0.1 * _norm(case.small.outcome.gradients) > 0
    return "the gradient vanishes" if matters and _norm(outcome.gradients) < expected / 10 else None

"""`wrong-gradient`: autograd disagrees with finite differences.

A disagreement is an error only once its cause is found, because some causes are deliberate.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from setpoint.checks._case import CannotProbe, Case, Sample
from setpoint.checks._cuts import find_cuts, straight_through
from setpoint.checks._differences import Disagreement, disagreement
from setpoint.checks._no_gradient import KEEP_GRAPH
from setpoint.checks._place import where_defined
from setpoint.checks._report import Finding, Severity, finding
from setpoint.checks._roles import magnitude, noise
from setpoint.checks._subject import Subject
from setpoint.checks._tree import named_tensors

CODE = "wrong-gradient"
# Torch's own operations whose gradient is, by design, not the derivative of their value.
_SURROGATES = ("ctc_loss", "gumbel_softmax", "fake_quantize")
_NO_FIX = "Nothing, if that is what you meant."


def probe_wrong_gradient(case: Case) -> Iterator[Finding]:
    sample = case.comparable()
    if not sample.outcome.connected:
        raise CannotProbe("there is no gradient to test")
    found = [
        fault
        for function, args in sample.trace.functions.items()
        if (fault := _custom_backward(function, args)) is not None
    ]
    gap = disagreement(case.subject, sample.inputs)
    if gap is None:
        # A function can be wrong on its own, yet right in the way that this loss uses it.
        found = [dataclasses.replace(f, severity="warning") for f in found if f.severity != "note"]
    found += _cuts(case, sample, gap)
    if (
        gap
        and not found
        and not any(call.name.startswith(_SURROGATES) for call in sample.trace.calls)
    ):
        fix = "Look for a gradient hook, a write to `.data`, or a tensor that is rewrapped."
        message = f"The gradient is not that of the loss: {gap}."
        found.append(finding(CODE, "warning", message, fix, case.subject.place))
    for item in found:
        yield dataclasses.replace(item, input=case.describe(sample.inputs, item.input))


def _cuts(case: Case, sample: Sample, gap: Disagreement | None) -> Iterator[Finding]:
    estimator = straight_through(sample.trace)
    if estimator and gap:
        message = "A straight-through estimator gives the gradient of a smoother loss."
        yield finding(CODE, "note", message, _NO_FIX, estimator.place)
    cuts = [
        cut
        for cut in find_cuts(case, sample, flat=False)
        if cut.moves_loss and not (estimator and cut.call.place == estimator.place)
    ]
    # A term that passes through float32 or a step function hides from finite differences.
    lost = next((c for c in cuts if c.is_lost_term and (gap or c.loss_change > 1e-4)), None)
    if lost is not None:
        message = (
            f"One term counts in the loss but not in its gradient: {lost.spelling} cuts it off."
        )
        # Beside an estimator, it can be the exact value that the estimator stands in for.
        yield finding(
            CODE, "warning" if estimator else "error", message, KEEP_GRAPH, lost.call.place
        )
    elif cuts and gap:
        message = f"The gradient takes the result of {cuts[0].spelling} for a constant: {gap}."
        fix = (
            "That is usual for a threshold, a weight or a normaliser. If the gradient should flow "
            "through it, keep it an attached tensor."
        )
        yield finding(CODE, "warning", message, fix, cuts[0].call.place)


def _custom_backward(function: Any, args: tuple[Any, ...]) -> Finding | None:
    """Test a custom `autograd.Function` alone, on the arguments that the loss gave it."""
    live = [i for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad]
    if not live:
        return None

    def alone(tensors: list[Tensor]) -> Any:
        swapped = dict(zip(live, tensors, strict=True))
        return function.apply(*(swapped.get(i, _copy(arg)) for i, arg in enumerate(args)))

    subject = Subject(alone, ([args[i] for i in live],), {})
    first = subject.predictions[0]
    for scale in (1, 10, -1, 0.1):
        inputs = {**subject.inputs, first: subject.inputs[first] * scale}
        with contextlib.suppress(CannotProbe):
            if (gap := disagreement(subject, inputs)) is not None:
                break
    else:
        return None
    place, name = where_defined(function.backward), function.__name__
    severity: Severity
    tensors = list(inputs.values())
    flat, unchanged = _local_behaviour(alone, tensors)
    if flat.all():
        message = f"`{name}` is a step function with a surrogate gradient."
        return finding(CODE, "note", message, _NO_FIX, place)
    if (flat | unchanged).all():
        severity, fix = "warning", "That is right for gradient reversal, scaling or clipping only."
        message = f"`{name}` passes values through and alters their gradient: {gap}."
    elif _ignores_incoming(alone, tensors):
        severity, fix = "error", "Multiply what `backward` returns by its `grad_output`."
        message = (
            f"`{name}.backward` ignores its incoming gradient, so a weight on the loss, or a "
            "`GradScaler`, has no effect."
        )
    else:
        severity = "error" if scale == 1 else "warning"
        message = f"`{name}.backward` is not the derivative of its `forward`: {gap}."
        fix = "Derive it again, constant factors included, or leave the gradient to autograd."
    where = "the given inputs" + f", with the input of `{name}` times {scale}" * (scale != 1)
    return finding(CODE, severity, message, fix, place, where)


def _copy(arg: Any) -> Any:
    return arg.clone() if isinstance(arg, Tensor) else arg


def _first_output(alone: Any, tensors: list[Tensor]) -> Tensor:
    return next(iter(named_tensors(alone([tensor.clone() for tensor in tensors])).values()))


def _local_behaviour(alone: Any, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Which outputs stay put when the inputs move a little, and which equal the first input."""
    before = _first_output(alone, tensors)
    moved = [tensor + 1e-4 * magnitude(tensor) * noise(tensor) for tensor in tensors]
    flat = _first_output(alone, moved) == before
    if flat.numel() > 20 and flat.float().mean() > 0.95 and before.unique().numel() < flat.sum():
        flat = torch.ones_like(flat)  # The few that moved crossed a step.
    same_shape = before.shape == tensors[0].shape
    return flat, before == tensors[0] if same_shape else torch.zeros_like(flat)


def _ignores_incoming(alone: Any, tensors: list[Tensor]) -> bool:
    def gradient(weight: float) -> Tensor:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = _first_output(alone, leaves)
        return torch.autograd.grad((weight * output).sum(), leaves[0], materialize_grads=True)[0]

    once = gradient(1)
    return bool(once.any()) and torch.equal(once, gradient(3))

"""Testing a custom `autograd.Function` on its own."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from setpoint.checks._case import CannotProbe
from setpoint.checks._report import NO_FIX, Finding, Severity, finding
from setpoint.checks.inputs._values import magnitude, noise
from setpoint.checks.probes._differences import disagreement
from setpoint.checks.running._blame import where_defined
from setpoint.checks.running._subject import Subject
from setpoint.checks.running._tensors import named_tensors


def check_backward(function: Any, args: tuple[Any, ...]) -> Finding | None:
    """Compare `function` with finite differences, on the arguments that the loss gave it."""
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
        return finding("wrong-gradient", "note", message, NO_FIX, place)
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
    return finding("wrong-gradient", severity, message, fix, place, where)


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

"""Testing a custom `autograd.Function` on its own."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from setpoint.checks._case import CannotProbe
from setpoint.checks._report import GIVEN, NO_FIX, Finding, finding
from setpoint.checks.inputs._values import magnitude, noise
from setpoint.checks.probes._differences import disagreement
from setpoint.checks.running._blame import where_defined
from setpoint.checks.running._subject import Subject
from setpoint.checks.running._tensors import map_tensors, named_tensors


def check_backward(function: Any, args: tuple[Any, ...]) -> Finding | None:
    """Compare `function` with finite differences, on the arguments that the loss gave it."""
    subject = Subject(function.apply, args, {})
    if not subject.declared:
        return None
    first, place, name = subject.declared[0], where_defined(function.backward), function.__name__
    for scale in (1, 10, -1, 0.1):
        inputs = {**subject.inputs, first: subject.inputs[first] * scale}
        with contextlib.suppress(CannotProbe):
            if gap := disagreement(subject, inputs):
                break
    else:
        return None

    def output(leaf: Tensor) -> Tensor:
        swapped = map_tensors(lambda n, t: (leaf if n == first else t).clone(), args, "args")
        return next(iter(named_tensors(function.apply(*swapped)).values()))

    x = inputs[first].detach().requires_grad_()
    flat = output(x + 1e-4 * magnitude(inputs[first]) * noise(x)) == (y := output(x))
    # The few outputs that moved crossed a step.
    if flat.all() or (flat.float().mean() > 0.95 and len(y.unique()) < flat.sum()):
        return finding("note", f"`{name}` is a step with a surrogate gradient.", NO_FIX, place)
    where = GIVEN + f", with the input of `{name}` times {scale}" * (scale != 1)
    if y.shape == x.shape and (flat | (y == x)).all():
        message = f"`{name}` passes values through and alters their gradient: {gap}."
        fix = "Only reversal, scaling or clipping should."
        return finding("warning", message, fix, place, where)
    totals = ((k * output(x)).sum() for k in (1, 3))
    once, thrice = (torch.autograd.grad(total, x, materialize_grads=True) for total in totals)
    if once[0].any() and torch.equal(once[0], thrice[0]):
        message = f"`{name}.backward` ignores its incoming gradient, and so any weight or scaler."
        return finding("error", message, "Multiply its result by its `grad_output`.", place, where)
    message = f"`{name}.backward` is not the derivative of its `forward`: {gap}."
    fix = "Derive it again, constant factors included, or leave the gradient to autograd."
    return finding("error" if scale == 1 else "warning", message, fix, place, where)

"""Eager fast paths, and the fall-back to the plain formula wherever they would be wrong.

A fused kernel computes a loss's totals and their gradient (the slope) together, in place and
without a graph. Backward is then one multiplication.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from setpoint.losses._core.execution import is_plain_eager
from setpoint.losses._core.selection import Selection, spread

Plain = Callable[..., Tensor]
Fused = Callable[..., tuple[Tensor, Tensor]]


def fast_path(
    plain: Plain,
    fused: Fused,
    selection: Selection,
    pred: Tensor,
    *others: Tensor | None,
    **options: Any,
) -> Tensor:
    """`plain(selection, pred, *others, **options)`, by way of `fused` where that is safe.

    `fused` takes the same arguments, and also returns the gradient with respect to `pred`. The
    result is a scalar, or has one value for each index of the leading axes of `pred` that
    depends on that part of `pred` alone.
    """
    constants = (selection.valid, selection.weight, *others)
    if not (pred.requires_grad and may_fuse() and _are_constant(constants)):
        return plain(selection, pred, *others, **options)
    return _Fused.apply(plain, fused, selection, options, pred, *others)


def may_fuse() -> bool:
    return is_plain_eager() and torch.is_grad_enabled()


def plain_gradients(plain: Plain, inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `plain(*inputs)`, inside a backward. With grad on, they have a graph."""
    # Aliases, so that a hook on an input does not run twice.
    with torch.enable_grad():
        aliases = [x.view_as(x) for x in inputs]
        result = plain(*aliases)
    return torch.autograd.grad(result, aliases, grad, create_graph=torch.is_grad_enabled())


def _are_constant(tensors: Sequence[Tensor | None]) -> bool:
    # A tensor made in inference mode cannot be saved for the second derivative.
    return not any(x is not None and (x.requires_grad or x.is_inference()) for x in tensors)


class _Fused(torch.autograd.Function):
    setpoint_repeatable = True  # an objective may run this backward to measure a gradient

    @staticmethod
    def forward(
        ctx: Any,
        plain: Plain,
        fused: Fused,
        selection: Selection,
        options: dict[str, Any],
        pred: Tensor,
        *others: Tensor | None,
    ) -> Tensor:
        result, slope = fused(selection, pred, *others, **options)
        ctx.plain = partial(plain, **options)
        ctx.settings = selection.factor, selection.reduction
        ctx.save_for_backward(
            slope, pred, selection.like, selection.valid, selection.weight, *others
        )
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slope, pred, like, valid, weight, *others = ctx.saved_tensors
        if torch.is_grad_enabled():
            selection = Selection(like, valid, weight, *ctx.settings)
            (gradient,) = plain_gradients(lambda x: ctx.plain(selection, x, *others), [pred], grad)
        else:
            gradient = slope * spread(grad, slope)
        return None, None, None, None, gradient, *[None] * len(others)

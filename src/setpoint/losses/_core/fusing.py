"""Hand-written gradients, and the fall-back to the formula wherever they would be wrong.

A fused form computes a loss and its gradient (the slope) together, in place and without a graph.
Backward is then one multiplication. A loss has one only if it would otherwise be slower than its
best peer, or under twice as fast as indexing. `python -m benchmarks.losses` times it both ways.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from setpoint.losses._core.execution import is_plain_eager
from setpoint.losses._core.selection import Selection, spread

Plain = Callable[..., Tensor]
Fused = Callable[..., tuple[Tensor, ...]]


def fast_path(plain: Plain, fused: Fused, selection: Selection, *inputs: Tensor) -> Tensor:
    """`plain(selection, pred, *others)`, by way of `fused` where that is safe.

    Both may use only the selection's validity. `fused` also returns the gradient with respect to
    `pred`. The result is a scalar, has one value for each index of the leading axes of `pred`, or
    broadcasts to `pred`; each value depends on its part of `pred` alone. A third return value, a
    tensor like the result, divides the gradient, which saves a pass over it.
    """
    if not can_fuse(*inputs, selection.valid):
        return plain(selection, *inputs)
    return _Fused.apply(plain, fused, selection, *inputs)


def can_fuse(pred: Tensor, *others: Tensor | None) -> bool:
    """Whether the gradient of `pred`, and no other, is wanted in plain eager mode."""
    if not (pred.requires_grad and torch.is_grad_enabled() and is_plain_eager(pred, *others)):
        return False
    # A tensor made in inference mode cannot be saved for the second derivative.
    return not any(x is not None and (x.requires_grad or x.is_inference()) for x in others)


def plain_gradients(
    plain: Callable[..., Any], inputs: Sequence[Tensor], grad: Tensor | Sequence[Tensor]
) -> list[Any]:
    """The gradients of `plain(*inputs)`, inside a backward. With grad on, they have a graph."""
    # Aliases, so that a hook on an input does not run twice.
    with torch.enable_grad():
        aliases = [x.view_as(x) for x in inputs]
        result = plain(*aliases)
    wanted = [x for x in aliases if x.requires_grad]
    found = iter(torch.autograd.grad(result, wanted, grad, create_graph=torch.is_grad_enabled()))
    return [next(found) if x.requires_grad else None for x in aliases]


class _Fused(torch.autograd.Function):
    setpoint_repeatable = True  # an objective may run this backward to measure a gradient

    @staticmethod
    def forward(ctx: Any, plain: Plain, fused: Fused, selection: Selection, *inputs: Any) -> Tensor:
        result, slope, *rest = fused(selection, *inputs)
        ctx.plain = plain
        ctx.save_for_backward(slope, rest[0] if rest else None, selection.valid, *inputs)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slope, divisor, valid, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            plain = partial(ctx.plain, Selection(inputs[0], valid))
            return None, None, None, *plain_gradients(plain, inputs, grad)
        gradient = slope * spread(grad if divisor is None else grad / divisor, slope)
        return None, None, None, gradient, *[None] * (len(inputs) - 1)

"""Boolean masks, applied so that NaN and inf stop at them in both directions.

On a CPU, torch's `where` branches at every element, and a scattered mask makes it 10 times as slow
as arithmetic. So large CPU tensors are masked as vector units do it, by clearing their bits.
"""

from typing import Any

import torch
from torch import Tensor

from setpoint.losses._core.execution import is_plain_backward, is_plain_eager

# Below this many elements, an autograd function costs more to enter than it saves.
LARGE = 16_384
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64, torch.int64: torch.int64}


def keep(values: Tensor, valid: Tensor | None, filler: float = 0) -> Tensor:
    """`torch.where(valid, values, filler)`. With no mask, `values` itself."""
    if valid is None:
        return values
    if _is_large_on_a_cpu(values):
        return _Keep.apply(values, valid, filler)
    return values.where(valid, filler)


def keep_(values: Tensor, valid: Tensor | None) -> Tensor:
    """`keep` in place, without a graph."""
    if valid is None:
        return values
    if not _is_large_on_a_cpu(values):
        return values.masked_fill_(~valid, 0)
    values.view(_BITS[values.dtype]).mul_(as_numbers(valid))
    return values


def as_numbers(mask: Tensor) -> Tensor:
    """A mask to multiply by or to sum. On a CPU, bytes convert 6 times as fast as booleans."""
    return mask.view(torch.uint8) if mask.is_cpu and is_plain_eager(mask) else mask


def times(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The product, which for masks is their overlap. None stands for ones."""
    if first is None or second is None:
        return second if first is None else first
    return first & second if first.dtype == second.dtype == torch.bool else first * second


def _is_large_on_a_cpu(values: Tensor) -> bool:
    # In this order, the compiler never sees the size, on which it would specialise.
    is_plain = values.is_cpu and is_plain_eager(values)
    return is_plain and values.numel() >= LARGE and values.dtype in _BITS


class _Keep(torch.autograd.Function):
    setpoint_repeatable = True  # an objective may run this backward to measure a gradient

    @staticmethod
    def forward(ctx: Any, values: Tensor, valid: Tensor, filler: float) -> Tensor:
        ctx.save_for_backward(valid)
        bits = values.view(_BITS[values.dtype])
        ones = as_numbers(valid).to(bits.dtype)
        is_like = ones.shape == bits.shape and bits.is_contiguous()
        kept = (ones.mul_(bits) if is_like else bits * ones).view(values.dtype).detach()
        return kept.add_(as_numbers(~valid), alpha=filler) if filler else kept

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (valid,) = ctx.saved_tensors
        return keep(grad, valid) if is_plain_backward(grad) else grad.where(valid, 0), None, None

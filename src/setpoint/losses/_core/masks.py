"""Masks as ones and zeros, called gates. On a CPU, every kernel that touches booleans is slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from setpoint.losses._core.arguments import broadcast, check_mask
from setpoint.losses._core.execution import is_plain_compiled, is_plain_eager


def gate(mask: Tensor, like: Tensor) -> Tensor:
    """A caller's mask as a gate, with the shape, dtype and device of `like`."""
    check_mask(mask)
    if is_plain_eager():
        mask = _as_bytes(mask)
    elif _compiling_for_cpu(mask):
        mask = torch.ops.setpoint.store(mask, like.dtype)
    return broadcast("mask", mask.to(like), like.shape)


def compared(compare: Callable[..., Tensor], values: Tensor, other: Tensor | float) -> Tensor:
    """A comparison such as `torch.ne(values, other)` as a gate, with the dtype of `values`."""
    if is_plain_eager():
        return compare(values, other, out=values.new_empty(0))
    return stored(compare(values, other).to(values.dtype))


def stored(values: Tensor) -> Tensor:
    """`values`, held in memory. For a CPU, Inductor would compute them again for each neighbour."""
    return _Store.apply(values) if _compiling_for_cpu(values) else values


def keep(values: Tensor, gate: Tensor | None) -> Tensor:
    """`where(gate > 0, values, 0)`, which stops NaN and inf in both directions.

    This is ReLU's backward kernel. Unlike `where` it is vectorised on a CPU, and unlike a custom
    function it has every derivative and `torch.func` rule.
    """
    if gate is None:
        return values
    kept = keep_above(values, gate, 0)
    # The product changes nothing, but makes the compiler save the gate instead of booleans.
    return kept * gate if _compiling_for_cpu(gate) and kept.requires_grad else kept


def keep_above(values: Tensor, levels: Tensor, threshold: float) -> Tensor:
    """`values`, with 0 where `levels <= threshold`. `levels` must not require grad."""
    return torch.ops.aten.threshold_backward.default(values, levels, threshold)


def keep_(values: Tensor, gate: Tensor | None) -> Tensor:
    """`keep` in place, for the fused kernels."""
    if gate is None:
        return values
    return torch.ops.aten.threshold_backward.grad_input(values, gate, 0, grad_input=values)


def times(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The product, where None stands for ones."""
    return first if second is None else second if first is None else first * second


def _compiling_for_cpu(tensor: Tensor) -> bool:
    return is_plain_compiled() and tensor.device.type == "cpu"


class _Store(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return torch.ops.setpoint.store(values, values.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _allocate(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.new_empty(values.shape, dtype=dtype)


def _store(values: Tensor, dtype: torch.dtype) -> Tensor:
    return _allocate(values, dtype).copy_(
        _as_bytes(values) if values.dtype == torch.bool else values
    )


def _as_bytes(mask: Tensor) -> Tensor:
    # Bytes convert six times as fast as booleans.
    return mask.view(torch.uint8)


# A copy that the compiler cannot see into.
_library = torch.library.Library("setpoint", "FRAGMENT")
_library.define("store(Tensor values, ScalarType dtype) -> Tensor")
_library.impl("store", _store, "CPU")
_library.impl("store", _allocate, "Meta")

"""What torch is doing around a loss: compiling, transforming or autocasting."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from setpoint._torch import are_transforms_active, is_legacy_batched


def is_plain_eager(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors, outside `torch.compile`, `torch.func` and forward mode.

    Only then may a loss work in place, or use an autograd function of its own.
    """
    if torch.compiler.is_compiling() or are_transforms_active():
        return False
    for tensor in tensors:
        if tensor is not None and not (is_ordinary(tensor) and unpack_dual(tensor).tangent is None):
            return False
    return True


def is_plain_backward(grad: Tensor) -> bool:
    """Whether a backward has one upstream gradient, and will not be differentiated itself."""
    return not (is_legacy_batched(grad) or torch.is_grad_enabled()) and is_plain_eager(grad)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is not a subclass, such as the shard of a distributed tensor."""
    return type(tensor) is Tensor or type(tensor) is nn.Parameter


def savable(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it was made in inference mode, since autograd cannot save that."""
    if torch.compiler.is_compiling() or not tensor.is_inference():
        return tensor
    return tensor.clone() if torch.is_grad_enabled() else tensor


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)

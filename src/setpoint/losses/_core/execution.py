"""What torch is doing around a loss: compiling, transforming or autocasting."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from setpoint._torch import are_transforms_active, is_legacy_batched


def is_transformed() -> bool:
    """Whether a `torch.func` transform is running. Custom autograd functions are then avoided."""
    return are_transforms_active()


def is_plain_eager() -> bool:
    return not torch.compiler.is_compiling() and not are_transforms_active()


def is_plain_compiled() -> bool:
    """Whether compiling with no transform, in which case no second derivative can follow."""
    return torch.compiler.is_compiling() and not is_transformed()


def is_batched(grad: Tensor) -> bool:
    """Whether an eager backward runs for many upstream gradients at once."""
    return is_transformed() or is_legacy_batched(grad)


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)


def exp(values: Tensor, out: Tensor | None = None) -> Tensor:
    """`torch.exp` with no graph. On some CPUs, a product and `exp2` take a third of the time."""
    if values.is_cpu:
        return torch.mul(values, math.log2(math.e), out=out).exp2_()
    return torch.exp(values, out=out)


def exp_(values: Tensor) -> Tensor:
    return exp(values, out=values)

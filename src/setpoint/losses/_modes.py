"""What torch is doing around a loss: compiling, transforming or autocasting."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def is_plain_eager() -> bool:
    """Whether operations simply run: nothing compiles them, and no `torch.func` wraps them."""
    return not torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active()


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)

"""Python numbers as tensors on a device.

A copy from the host would make it wait for the device, and cannot be captured in a CUDA graph. So
the device fills the numbers in itself, and the result is kept for the next step.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from setpoint.losses._core.execution import is_plain_eager


def on_device(values: Any, like: Tensor) -> Tensor:
    """A few numbers, as a tensor or in sequences, in the dtype and on the device of `like`.

    The result may be shared, so never change it in place.
    """
    if isinstance(values, Tensor):
        if like.is_cpu or not values.is_cpu or values.requires_grad or not is_plain_eager(values):
            return values.to(like)
        values = values.tolist()
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=like.dtype, device=like.device)
    table = np.asarray(values, dtype=np.float64)
    # What a transform or a CUDA graph makes is only valid inside it.
    is_captured = like.is_cuda and torch.cuda.is_current_stream_capturing()
    lasts = is_plain_eager(like) and not is_captured and not torch.is_inference_mode_enabled()
    fill = _kept if lasts else _filled
    return fill(tuple(table.ravel().tolist()), like.dtype, like.device).view(table.shape)


def _filled(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if not numbers:
        return torch.empty(0, dtype=dtype, device=device)
    filled = {x: torch.full((), x, dtype=dtype, device=device) for x in set(numbers)}
    return torch.stack([filled[x] for x in numbers])


_kept = lru_cache(maxsize=64)(_filled)

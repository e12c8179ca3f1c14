"""The dissimilarity of windows by torch or by Triton, for SSIM, MS-SSIM and the photometric loss.

`pred` and `target` may have any real dtype, and anything at their invalid pixels.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, get_args

from torch import Tensor

from setpoint.losses._core.arguments import upcast
from setpoint.losses._core.execution import is_plain_eager
from setpoint.losses._core.selection import Selection
from setpoint.losses._ssim import by_torch
from setpoint.losses._ssim.window import Window

Backend = Literal["auto", "torch", "triton"]
BACKENDS = get_args(Backend)


def dissimilarity(
    pred: Tensor, target: Tensor, valid: Tensor | None, window: Window, backend: str
) -> Tensor:
    """`1 - SSIM` for each window, and 0 if its centre is invalid."""
    kernels = _kernels(backend, window, pred, target)
    if kernels is None:
        pred, target = upcast(pred=pred, target=target)
        return by_torch.dissimilarity(pred, target, valid, window)
    return kernels.compare(pred, target, valid, None, window, None)


def total(
    pred: Tensor, target: Tensor, pixels: Selection, window: Window, backend: str
) -> tuple[Tensor, Selection]:
    """The `Selection.total` of `dissimilarity` over the windows, and those windows."""
    windows, weight = window.select(pixels), pixels.given_weight
    kernels = _kernels(backend, window, pred, target)
    is_learned = weight is not None and (weight.requires_grad or not is_plain_eager(weight))
    if kernels is None or is_learned:
        return windows.total(dissimilarity(pred, target, pixels.valid, window, backend)), windows
    kept = int(pixels.per_sample)
    loss, *sums = kernels.compare(pred, target, pixels.valid, weight, window, kept)
    windows.known_count, windows.known_weight_sum = sums
    return loss, windows


def _kernels(backend: str, window: Window, pred: Tensor, target: Tensor) -> Any:
    """The module that launches the kernels, or None if torch is to compute this."""
    # "auto" stays on torch until the kernels have passed their tests on a real GPU.
    if backend != "triton" or not is_plain_eager(pred, target):
        return None
    if find_spec("triton") is None:
        raise ImportError(
            "backend='triton' needs Triton, which comes with torch's CUDA builds for Linux. Run "
            "`pip install triton`, or pass backend='torch'."
        )
    if pred.is_cpu and not import_module("triton").knobs.runtime.interpret:
        raise ValueError(
            "backend='triton' needs images on a GPU, got them on the CPU. Move them there, or pass "
            "backend='torch'."
        )
    if not pred.numel() or (window.padding == "reflect" and window.is_too_wide_to_reflect(pred)):
        return None
    return import_module("setpoint.losses._ssim.by_triton")

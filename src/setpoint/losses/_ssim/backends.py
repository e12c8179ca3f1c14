"""The dissimilarity of windows by torch or by Triton, for SSIM, MS-SSIM and the photometric loss.

`pred` and `target` may have any real dtype, and anything at their invalid pixels.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, get_args

from torch import Tensor

from setpoint._validate import one_of
from setpoint.losses._core.arguments import cast, upcast
from setpoint.losses._core.execution import is_plain_eager
from setpoint.losses._core.selection import Selection
from setpoint.losses._ssim import by_torch
from setpoint.losses._ssim.window import Window

Backend = Literal["auto", "torch", "triton"]
_BACKENDS = get_args(Backend)


def check_backend(backend: str) -> str:
    return one_of(backend, "backend", _BACKENDS)


def dissimilarity(
    pred: Tensor, target: Tensor, valid: Tensor | None, window: Window, backend: str
) -> Tensor:
    """`1 - SSIM` for each window, and 0 if its centre is invalid."""
    kernels = _kernels(backend, window, pred, target)
    if kernels is None:
        pred, target = upcast(pred=pred, target=target)
        return by_torch.dissimilarity(pred, target, valid, window)
    return kernels.compare(pred, target, valid, None, window, None)


def plane_totals(
    pred: Tensor, target: Tensor, pixels: Selection, window: Window, backend: str
) -> Tensor:
    """The weighted sum of `dissimilarity` over each plane, which is one channel of one sample."""
    kernels, weight = _kernels(backend, window, pred, target), pixels.given_weight
    if kernels is not None and _is_constant(weight):
        kept = pred.ndim - len(window.axes)
        return kernels.compare(pred, target, pixels.valid, weight, window, kept)[0]
    windows, dtype = select_windows(pixels, window), pixels.like.dtype
    if kernels is not None:
        losses = dissimilarity(pred, target, pixels.valid, window, backend)
        return windows.weighted(losses).sum(window.axes)
    return by_torch.plane_totals(
        windows, cast(pred, dtype), cast(target, dtype), pixels.valid, window
    )


def reduced(
    pred: Tensor, target: Tensor, pixels: Selection, window: Window, backend: str
) -> Tensor:
    """`dissimilarity`, reduced over the windows as `pixels` asks."""
    windows, weight = select_windows(pixels, window), pixels.given_weight
    if pixels.reduction == "none":
        return windows.reduce(dissimilarity(pred, target, pixels.valid, window, backend))
    kernels = _kernels(backend, window, pred, target)
    if kernels is None or not _is_constant(weight):
        return windows.finish(windows.sum(plane_totals(pred, target, pixels, window, backend)))
    total, *sums = kernels.compare(
        pred, target, pixels.valid, weight, window, int(pixels.per_sample)
    )
    windows.take_sums(*sums)
    return windows.finish(total)


def select_windows(pixels: Selection, window: Window) -> Selection:
    """The windows, each with the validity and the weight of its centre."""
    if window.padding != "valid":
        return pixels
    given = pixels.valid, pixels.given_weight
    valid, weight = [x if x is None else window.centres(x) for x in given]
    return pixels.over(window.centres(pixels.like), valid, weight)


def _is_constant(weight: Tensor | None) -> bool:
    return weight is None or (not weight.requires_grad and is_plain_eager(weight))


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

"""The SSIM losses and their modules."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional

from setpoint._validate import one_of, positive_number, whole_number
from setpoint.losses._core.arguments import (
    Reduction,
    Weight,
    check_channels_first,
    check_equal_shapes,
    check_tensor,
    matched,
    working_dtype,
)
from setpoint.losses._core.constants import on_device
from setpoint.losses._core.masks import as_numbers
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, nonzero, select
from setpoint.losses._ssim.backends import BACKENDS, Backend, dissimilarity, total
from setpoint.losses._ssim.window import Window

Padding = Literal["valid", "reflect", "zeros"]
_PADDINGS = get_args(Padding)
_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
_MOST_CHANNELS = 4


def ssim_loss(
    pred: Tensor,
    target: Tensor,
    *,
    data_range: float,
    window_size: int = 11,
    sigma: float | None = 1.5,
    padding: Padding = "valid",
    backend: Backend = "auto",
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`1 - SSIM` (Wang et al., 2004), from 0 to 2.

    The defaults match pytorch-msssim, and scikit-image with Gaussian weights and population
    covariances. Shift signed images so that they start at 0.

    Args:
        pred: Images `(B, C, H, W)` or `(B, H, W)`, or volumes `(B, C, D, H, W)`.
        data_range: The span of possible values: 1 for images in [0, 1], 255 for bytes.
        window_size: The window's side, an odd number.
        sigma: The Gaussian window's width, or None for a box.
        padding: `"valid"` uses only the windows that fit. `"reflect"` (as in kornia) and `"zeros"`
            (as in Gaussian splatting) give one to each pixel.
        backend: `"triton"` runs fused kernels on a GPU, and `"torch"` torch's operations. `"auto"`
            is `"torch"` for now. Compiled code, `torch.func` and second derivatives always take
            torch's operations.
        mask: A window counts where its centre is valid, and its moments are over its valid pixels.
        weight: A window's weight is that of its centre.
        reduction: Over windows. `"none"` gives the map of windows.
    """
    one_of(backend, "backend", BACKENDS)
    window = _window(pred, data_range, window_size, sigma, padding)
    # No input is converted here, since the kernels read any dtype.
    dtype = working_dtype(pred=pred, target=target)
    check_equal_shapes(pred=pred, target=target)
    least = window.size if padding == "valid" else 0
    _check_shape(pred, window, least, "Pass a smaller window_size, or padding='reflect'.")
    like = pred.new_empty((), dtype=dtype).expand(pred.shape)
    pixels = select(like, mask, weight, reduction, maps=True)
    if reduction == "none":
        losses = dissimilarity(pred, target, pixels.valid, window, backend)
        return window.select(pixels).reduce(losses)
    loss, windows = total(pred, target, pixels, window, backend)
    return windows.finish(loss)


def ms_ssim_loss(
    pred: Tensor,
    target: Tensor,
    *,
    data_range: float,
    window_size: int = 11,
    sigma: float | None = 1.5,
    scale_weights: Sequence[float] = _SCALE_WEIGHTS,
    backend: Backend = "auto",
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`1 - MS-SSIM` (Wang et al., 2003), as in pytorch-msssim. It shares `ssim_loss`'s arguments.

    It is taken for each channel of each sample, and those that have a valid window are averaged.
    A scale with no valid window is left out of the product.

    A negative similarity at any scale makes the product 0, and the published loss flat at 1. This
    one rises above 1 by that similarity's size times its exponent, so that it keeps a gradient.

    Args:
        pred: By default every side must exceed 160.
        scale_weights: The exponent of each scale, finest first. Each scale halves the image.
        mask: A coarser pixel is the mean of its valid ones, if it has any.
        weight: Weighs the windows at each scale, and multiplies the loss by its mean.
        reduction: `"none"` gives each sample's value. There is no `"sum"`.
    """
    whole_number(len(scale_weights), "The length of scale_weights", least=1)
    exponents = [positive_number(x, "Each of scale_weights") for x in scale_weights]
    one_of(backend, "backend", BACKENDS)
    window = _window(pred, data_range, window_size, sigma, "valid")
    pred, target = matched(pred=pred, target=target)
    last = len(exponents) - 1
    least = (window.size - 1) * 2**last + 1
    _check_shape(pred, window, least, "Pass fewer scale_weights or a smaller window_size.")
    pixels = select(pred, mask, weight, reduction, pooled=True, maps=True)

    # From here on, each channel of each sample is a sample of its own.
    leading = pred.shape[: window.axes[0]]
    given = pixels.keep(pred), pixels.keep(target), pixels.valid, pixels.given_weight
    flat: list[Any] = [x if x is None else x.flatten(0, len(leading) - 1)[:, None] for x in given]
    pred, target, valid, shares = flat
    planes, means = Selection(pred, valid, shares), []
    for scale in range(last + 1):
        if scale:
            pred, target, planes = _coarser(pred, target, planes, window)
        compared = Window(*window[:-1], luminance=scale == last)
        loss, windows = total(pred, target, planes, compared, backend)
        means.append(loss / nonzero(windows.weight_sum()))
        if not scale:
            counts, masses = windows.count().view(leading), windows.weight_sum().view(leading)
    similarities = 1 - torch.stack(means, -1).unflatten(0, leading)
    powers = on_device(exponents, pred)
    # A power of 0 or less has no finite gradient.
    product = (similarities.masked_fill(similarities <= 0, 1).log() * powers).sum(-1).exp()
    shortfall = (similarities.clamp_max(0) * powers).sum(-1)
    losses = 1 - product * (similarities > 0).all(-1) - shortfall
    planes = pixels.over(losses, counts > 0, masses / counts.clamp_min(1))
    return planes.finish(planes.total(losses))


def _coarser(
    pred: Tensor, target: Tensor, pixels: Selection, window: Window
) -> tuple[Tensor, Tensor, Selection]:
    """The means of blocks of side 2. An odd side gains a leading zero, as in pytorch-msssim."""
    widths = [width for axis in window.axes[::-1] for width in (pred.shape[axis] % 2, 0)]

    def block_sums(maps: Tensor, fill: float = 0.0) -> Tensor:
        maps = functional.pad(maps, widths, value=fill) if any(widths) else maps
        for axis in window.axes:
            even, odd = maps.unflatten(axis, (-1, 2)).unbind(axis)
            maps = even + odd
        return maps

    valid, weight = pixels.valid, pixels.weight
    valid = None if valid is None else as_numbers(valid).to(pred.dtype)
    if weight is not None:
        counts = block_sums(torch.ones_like(weight) if valid is None else valid)
        weight = block_sums(weight) / counts.clamp_min(1)
    sizes = 2 ** len(window.axes) if valid is None else block_sums(valid, 1.0).clamp_min(1)
    pred, target = block_sums(pred) / sizes, block_sums(target) / sizes
    valid = None if valid is None else block_sums(valid) > 0
    return pred, target, pixels.over(pred, valid, weight)


def _window(pred: Tensor, data_range: float, size: int, sigma: float | None, pad: str) -> Window:
    data_range = positive_number(data_range, "data_range")
    size = whole_number(size, "window_size", least=1)
    if size % 2 == 0:
        raise ValueError(f"window_size must be odd, so that it has a centre, got {size}.")
    sigma = None if sigma is None else positive_number(sigma, "sigma")
    one_of(pad, "padding", _PADDINGS)
    check_tensor("pred", pred)
    return Window(size, sigma, data_range, (-3, -2, -1) if pred.ndim == 5 else (-2, -1), pad)


def _check_shape(pred: Tensor, window: Window, least: int, remedy: str) -> None:
    if not 3 <= pred.ndim <= 5:
        raise ValueError(
            "pred must have shape (B, C, H, W), (B, H, W) or (B, C, D, H, W), got "
            f"{tuple(pred.shape)}. For a single (H, W) image, use `[None, None]`."
        )
    check_channels_first("pred", pred)
    if min([pred.shape[axis] for axis in window.axes]) < least:
        if pred.shape[-1] <= _MOST_CHANNELS:
            remedy = "If its last axis holds channels, move them to axis 1, after a batch axis."
        elif pred.ndim == 5 and pred.shape[2] < least:
            remedy += " Five axes are read as volumes: for videos, fold time into the batch."
        raise ValueError(
            f"pred must be at least {least} pixels long on each of its last {len(window.axes)} "
            f"axes, got shape {tuple(pred.shape)}. {remedy}"
        )


class SSIMLoss(Loss, function=ssim_loss): ...


class MSSSIMLoss(Loss, function=ms_ssim_loss, pooled=True): ...

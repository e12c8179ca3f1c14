"""SSIM and multi-scale SSIM, with a validity mask."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor
from torch.nn import functional

from setpoint.losses._blur import window_taps
from setpoint.losses._core.arguments import (
    Reduction,
    Weight,
    check_choice,
    check_count,
    check_images,
    check_positive,
    matched,
)
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, nonzero, select
from setpoint.losses._windows import Window, dissimilarity, plane_totals, reflect, whole_windows

Padding = Literal["valid", "reflect"]
_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)


def ssim_loss(
    pred: Tensor,
    target: Tensor,
    *,
    data_range: float,
    window_size: int = 11,
    sigma: float | None = 1.5,
    padding: Padding = "valid",
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`1 - SSIM` (Wang et al., 2004), from 0 to 2.

    The defaults match pytorch-msssim, and scikit-image with Gaussian weights and population
    covariances.

    Args:
        pred: Shape `(B, C, H, W)` or `(B, H, W)`.
        target: The same shape.
        data_range: The span of possible values: 1 for images in [0, 1], 255 for bytes.
        window_size: The window's side, an odd number.
        sigma: The Gaussian window's width, or None for a box.
        padding: `"valid"` uses only the windows that fit; `"reflect"` gives one to each pixel.
        mask: A window counts only where all of it is valid.
        weight: A window's weight is that of its centre.
        reduction: As for `mse_loss`, over windows. `"none"` gives the map of windows.
    """
    _check_window(data_range, window_size, sigma)
    check_choice("padding", padding, ("valid", "reflect"))
    pred, target = matched(pred=pred, target=target)
    check_images("pred", pred)
    pixels = select(pred, mask, weight, reduction)
    pred, target = pixels.keep(pred), pixels.keep(target)
    if padding == "reflect":
        margin = window_size // 2
        pred, target = reflect(pred, margin), reflect(target, margin)
        valid, weight = [
            x if x is None else reflect(x, margin) for x in (pixels.valid, pixels.weight)
        ]
        pixels = pixels.over(pred, valid, weight)
    _check_size(pred, window_size, "Pass a smaller window_size, or padding='reflect'.")
    windows = whole_windows(pixels, window_size)
    window = Window(window_taps(window_size, sigma), data_range)
    if reduction == "none":
        return windows.reduce(windows.discard(dissimilarity(pred, target, window)))
    return windows.finish(windows.sum(plane_totals(windows, pred, target, window)))


def ms_ssim_loss(
    pred: Tensor,
    target: Tensor,
    *,
    data_range: float,
    window_size: int = 11,
    sigma: float | None = 1.5,
    scale_weights: Sequence[float] = _SCALE_WEIGHTS,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`1 - MS-SSIM` (Wang et al., 2003), as in pytorch-msssim.

    It is taken for each channel of each sample, and those that have a valid window are averaged.
    A scale with no valid window is left out of the product.

    A negative similarity at any scale makes the product 0, and the published loss flat at 1. This
    one rises above 1 by that similarity's size times its exponent, so that it keeps a gradient.

    Args:
        pred: Shape `(B, C, H, W)` or `(B, H, W)`. By default both sides must exceed 160.
        target: The same shape.
        data_range: The span of possible values: 1 for images in [0, 1], 255 for bytes.
        window_size: The window's side, an odd number.
        sigma: The Gaussian window's width, or None for a box.
        scale_weights: The exponent of each scale, finest first. Each scale halves the image.
        mask: A window counts only where all of it is valid.
        weight: Weighs the windows at each scale, and multiplies the loss by its mean.
        reduction: `"none"` gives each sample's value. There is no `"sum"`.
    """
    _check_window(data_range, window_size, sigma)
    _check_scale_weights(scale_weights)
    pred, target = matched(pred=pred, target=target)
    check_images("pred", pred)
    last = len(scale_weights) - 1
    _check_size(
        pred, (window_size - 1) * 2**last + 1, "Pass fewer scale_weights or a smaller window_size."
    )
    pixels = select(pred, mask, weight, reduction, pooled=True)
    pred, target = pixels.keep(pred), pixels.keep(target)
    taps = window_taps(window_size, sigma)

    windows = whole_windows(pixels, window_size)
    counts, masses = _plane_sums(windows)
    product, shortfall, mass = pred.new_ones(()), pred.new_zeros(()), masses
    for scale, exponent in enumerate(scale_weights):
        if scale:
            pred, target = _halve(pred), _halve(target)
            pixels = _coarser(pixels, pred)
            windows = whole_windows(pixels, window_size)
            _, mass = _plane_sums(windows)
        totals = plane_totals(windows, pred, target, Window(taps, data_range, scale == last))
        similarity = 1 - totals / nonzero(mass)
        # A power of 0 or less has no finite gradient.
        product = product * functional.threshold(similarity, 0, 1) ** exponent * (similarity > 0)
        shortfall = shortfall.sub(similarity.clamp_max(0), alpha=exponent)
    planes = pixels.over(product, counts.sign(), masses / counts.clamp_min(1))
    return planes.finish(planes.total(1 - product + shortfall))


def _plane_sums(windows: Selection) -> tuple[Tensor, Tensor]:
    """The number of valid windows in each plane, and their summed weights."""
    shape = windows.like.shape
    if windows.valid is None:
        counts = windows.like.new_full(shape[:-2], shape[-2] * shape[-1])
    else:
        counts = windows.valid.sum((-2, -1))
    return counts, counts if windows.weight is None else windows.weight.sum((-2, -1))


def _halve(maps: Tensor) -> Tensor:
    """Means of 2 x 2 blocks. An odd side gains a leading zero, as in pytorch-msssim."""
    height, width = maps.shape[-2:]
    if height % 2 or width % 2:
        maps = functional.pad(maps, (width % 2, 0, height % 2, 0))
    top, bottom = maps.unflatten(-2, (-1, 2)).unbind(-2)
    left, right = (top + bottom).unflatten(-1, (-1, 2)).unbind(-1)
    return (left + right) / 4


def _coarser(pixels: Selection, like: Tensor) -> Selection:
    valid, weight = pixels.valid, pixels.weight
    return pixels.over(
        like,
        None if valid is None else 1 - _halve(1 - valid).sign(),
        None if weight is None else _halve(weight) / _halve(weight.new_ones(weight.shape[-2:])),
    )


def _check_window(data_range: float, window_size: int, sigma: float | None) -> None:
    check_positive("data_range", data_range)
    check_count("window_size", window_size)
    if window_size % 2 == 0:
        raise ValueError(f"window_size must be odd, so that it has a centre, got {window_size}.")
    if sigma is not None:
        check_positive("sigma", sigma)


def _check_scale_weights(scale_weights: Sequence[float]) -> None:
    check_count("The length of scale_weights", len(scale_weights))
    for exponent in scale_weights:
        check_positive("Each of scale_weights", exponent)


def _check_size(pred: Tensor, least: int, remedy: str) -> None:
    if min(pred.shape[-2], pred.shape[-1]) < least:
        raise ValueError(
            f"pred must be at least {least} pixels high and wide, got shape {tuple(pred.shape)}. "
            + remedy
        )


class SSIMLoss(Loss):
    """`ssim_loss` as a module."""

    function = staticmethod(ssim_loss)

    def __init__(
        self,
        *,
        data_range: float,
        window_size: int = 11,
        sigma: float | None = 1.5,
        padding: Padding = "valid",
        weight: Weight = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        _check_window(data_range, window_size, sigma)
        check_choice("padding", padding, ("valid", "reflect"))
        self._hold(data_range=data_range, window_size=window_size, sigma=sigma, padding=padding)


class MSSSIMLoss(Loss):
    """`ms_ssim_loss` as a module."""

    function = staticmethod(ms_ssim_loss)
    pooled = True

    def __init__(
        self,
        *,
        data_range: float,
        window_size: int = 11,
        sigma: float | None = 1.5,
        scale_weights: Sequence[float] = _SCALE_WEIGHTS,
        weight: Weight = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        _check_window(data_range, window_size, sigma)
        _check_scale_weights(scale_weights)
        self._hold(
            data_range=data_range, window_size=window_size, sigma=sigma, scale_weights=scale_weights
        )

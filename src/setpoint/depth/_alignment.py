"""Fitting a prediction's unknown scale and shift to the target, image by image."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from setpoint.depth._pixels import check_maps, select_pixels
from setpoint.losses._core.arguments import check_choice
from setpoint.losses._core.selection import Selection, spread

Alignment = Literal["least_squares", "median"]
ALIGNMENTS = ("least_squares", "median")

# Dividing by less than this would overflow a float32 gradient.
_NEGLIGIBLE = 1e-20


class Fit(NamedTuple):
    """A least-squares fit. The aligned prediction is `scale * (pred - pred_mean) + target_mean`."""

    scale: Tensor
    pred_mean: Tensor
    target_mean: Tensor
    residuals: Tensor


def least_squares(images: Selection, pred: Tensor, target: Tensor, *, frozen: bool = False) -> Fit:
    """Fit each image, from centred moments, since the raw normal equations cancel in float32.

    If `frozen`, no gradient flows through the scale or the means.
    """
    ours, pred_mean = images.centred(pred.detach() if frozen else pred)
    theirs, target_mean = images.centred(target.detach() if frozen else target)
    variance, covariance = images.average(ours * ours), images.average(ours * theirs)
    # Every scale fits a constant prediction equally well. With 1 it still gets a useful gradient.
    rounding = 4 * torch.finfo(pred.dtype).eps * pred_mean.detach()
    constant = variance <= rounding.square() + _NEGLIGIBLE
    scale = covariance.masked_fill(constant, 1) / variance.masked_fill(constant, 1)
    if frozen:
        ours, theirs = pred - spread(pred_mean, pred), target - spread(target_mean, pred)
    residuals = spread(scale, pred) * ours - theirs
    return Fit(scale, pred_mean, target_mean, images.keep(residuals) if frozen else residuals)


def median(images: Selection, values: Tensor) -> Tensor:
    """Each image's lower median over its valid pixels, for values that are 0 elsewhere."""
    if values.numel() == 0:
        return images.sum(values)
    # 0 / 0 marks each hole as NaN.
    marked = values.detach() if images.valid is None else values.detach() / images.valid
    return values.flatten(1).gather(1, _median_index(marked.flatten(1))).squeeze(1)


def _median_index(rows: Tensor) -> Tensor:
    """Where each row has its lower median, with NaN left out."""
    if not torch.are_deterministic_algorithms_enabled():
        return rows.nanmedian(1, keepdim=True).indices
    # In that mode CUDA refuses `nanmedian`. Filling gives each NaN the sign that sorts last.
    holes = rows.isnan()
    order = rows.masked_fill(holes, math.nan).argsort(dim=1, stable=True)
    return order.gather(1, ((~holes).sum(1, keepdim=True) - 1).clamp_min(0) // 2)


def standardised(images: Selection, values: Tensor) -> Tensor:
    """Each image less its median, over its mean absolute deviation from that."""
    values = images.keep(values)
    centred = images.keep(values - spread(median(images, values), values))
    return centred / spread(divisor_or_one(images.average(centred.abs())), centred)


def divisor_or_one(sizes: Tensor) -> Tensor:
    return functional.threshold(sizes, _NEGLIGIBLE, 1)


def align(
    pred: Tensor, target: Tensor, *, method: Alignment = "least_squares", mask: Tensor | None = None
) -> Tensor:
    """Fit each predicted map to its target on the valid pixels, and return the whole fitted map.

    It is differentiable. An image with no valid pixel is returned as it is.

    Args:
        pred: Shape `(B, 1, H, W)` or `(B, H, W)`.
        target: The same shape. A pixel counts where it is finite and positive.
        method: `"least_squares"` fits a scale and a shift, as MiDaS and Marigold do. `"median"`
            multiplies by `median(target) / median(pred)`, as Monodepth2 does.
        mask: Boolean. It narrows the pixels that are fitted.
    """
    check_choice("method", method, ALIGNMENTS)
    pred, target, images = select_pixels(pred, target, mask, None, "none")
    check_maps("pred", pred)
    # A NaN at a hole stays there, and must not reach the gradient of the scale.
    finite = pred.abs() < math.inf
    clean = pred.where(finite, 0)
    if method == "median":
        ours, theirs = median(images, images.keep(pred)), median(images, images.keep(target))
        vanishing = ours.abs() <= _NEGLIGIBLE
        aligned = clean * spread(
            theirs.masked_fill(vanishing, 1) / ours.masked_fill(vanishing, 1), pred
        )
    else:
        fit = least_squares(images, pred, target)
        centred = clean - spread(fit.pred_mean, pred)
        aligned = spread(fit.scale, pred) * centred + spread(fit.target_mean, pred)
    return aligned.where(finite, pred)

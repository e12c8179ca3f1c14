"""Fitting a prediction's unknown scale and shift to the target, image by image."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from setpoint._validate import one_of
from setpoint.depth._pixels import Validity, check_maps, select_pixels
from setpoint.losses._core.masks import as_numbers
from setpoint.losses._core.selection import Selection, spread

Alignment = Literal["least_squares", "median"]
ALIGNMENTS = ("least_squares", "median")

# Dividing by less than this would overflow a float32 gradient.
_NEGLIGIBLE = 1e-20


class Fit(NamedTuple):
    """Each image's line of least squares, `theirs = scale * ours`, through the centred maps.

    A constant prediction is given a `scale` and a `variance` of 1.
    """

    ours: Tensor
    theirs: Tensor
    pred_mean: Tensor
    target_mean: Tensor
    variance: Tensor
    covariance: Tensor
    scale: Tensor


def least_squares(images: Selection, pred: Tensor, target: Tensor) -> Fit:
    """Fit each image, from centred moments, since the raw normal equations cancel in float32."""
    ours, pred_mean = images.centred(images.keep(pred))
    theirs, target_mean = images.centred(images.keep(target))
    variance, covariance = images.average(ours * ours), images.average(ours * theirs)
    # Every scale fits a constant prediction equally well. With 1 it still gets a useful gradient.
    constant = is_constant(variance, pred_mean)
    variance = variance.masked_fill(constant, 1)
    scale = covariance.masked_fill(constant, 1) / variance
    return Fit(ours, theirs, pred_mean, target_mean, variance, covariance, scale)


def is_constant(variance: Tensor, mean: Tensor) -> Tensor:
    """Whether a variance is no more than the rounding of its mean."""
    rounding = 4 * torch.finfo(mean.dtype).eps * mean.detach()
    return variance <= rounding.square() + _NEGLIGIBLE


def medians(images: Selection, *maps: Tensor) -> list[Tensor]:
    """Each image's lower median over its valid pixels, or any of its values if it has none."""
    assert images.valid is not None
    if images.like.numel() == 0:
        return [images.sum(values) for values in maps]
    ones = as_numbers(images.valid).to(images.like.dtype)
    marks = ones / ones  # NaN at each hole
    rows = [(values.flatten(1), (values.detach() * marks).flatten(1)) for values in maps]
    return [values.gather(1, _median_index(marked)).squeeze(1) for values, marked in rows]


def _median_index(rows: Tensor) -> Tensor:
    """Where each row has its lower median, with NaN left out."""
    if not torch.are_deterministic_algorithms_enabled():
        return rows.nanmedian(1, keepdim=True).indices
    # In that mode CUDA refuses `nanmedian`. Filling gives each NaN the sign that sorts last.
    holes = rows.isnan()
    order = rows.masked_fill(holes, math.nan).argsort(dim=1, stable=True)
    return order.gather(1, ((~holes).sum(1, keepdim=True) - 1).clamp_min(0) // 2)


def standardised(images: Selection, values: Tensor, median: Tensor) -> Tensor:
    """Each image less its median, over twice its mean absolute deviation from that."""
    centred = images.keep(values - spread(median, values))
    sizes = divisor_or_one(images.average(centred.abs()))
    # Backward is cheaper for a product than for a quotient. A plain reciprocal's would overflow.
    return centred * spread(sizes.detach() / sizes / (2 * sizes.detach()), centred)


def divisor_or_one(sizes: Tensor) -> Tensor:
    return sizes.masked_fill(sizes <= _NEGLIGIBLE, 1)


def align(
    pred: Tensor,
    target: Tensor,
    *,
    method: Alignment = "least_squares",
    valid: Validity = "auto",
    mask: Tensor | None = None,
) -> Tensor:
    """Fit each predicted map to its target on the valid pixels, and return the whole fitted map.

    It is differentiable. An image with no valid pixel is returned as it is. A map is never turned
    upside down: where the best scale is negative, its size is used.

    `method="least_squares"` fits a scale and a shift, as MiDaS and Marigold do. `"median"`
    multiplies by `median(target) / median(pred)`, as Monodepth2 does. The other arguments are those
    of `scale_shift_invariant_loss`.
    """
    one_of(method, "method", ALIGNMENTS)
    pred, target, images = select_pixels(pred, target, mask, None, "none", validity=valid)
    check_maps("pred", pred)
    # A NaN at a hole stays there, and must not reach the gradient of the scale.
    finite = pred.abs() < math.inf
    clean = pred.where(finite, 0)
    if method == "median":
        ours, theirs = medians(images, images.keep(pred), images.keep(target))
        vanishing = ours.abs() <= _NEGLIGIBLE
        scale = theirs.masked_fill(vanishing, 1) / ours.masked_fill(vanishing, 1)
        aligned = clean * spread(scale.abs(), pred)
    else:
        fit = least_squares(images, pred, target)
        centred = clean - spread(fit.pred_mean, pred)
        aligned = spread(fit.scale.abs(), pred) * centred + spread(fit.target_mean, pred)
    return aligned.where(finite, pred)

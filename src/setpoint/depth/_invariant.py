"""The losses for depth that is known only up to scale and shift."""

import math
from typing import Any

import torch
from torch import Tensor

from setpoint._validate import one_of, unit_interval, whole_number
from setpoint.depth import _alignment
from setpoint.depth._alignment import Alignment, Fit, is_constant, least_squares, standardised
from setpoint.depth._pixels import Validity, check_maps, select_pixels
from setpoint.losses import safe
from setpoint.losses._core.arguments import Reduction, Weight
from setpoint.losses._core.fusing import fast_path
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, spread
from setpoint.losses._variation import collect_parts, variation

_EVERY_OTHER = (..., slice(None, None, 2), slice(None, None, 2))


def scale_shift_invariant_loss(
    pred: Tensor,
    target: Tensor,
    *,
    alignment: Alignment = "least_squares",
    trim: float = 0.0,
    valid: Validity = "auto",
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The error that is left after aligning each image (MiDaS; Ranftl et al., 2020).

    MiDaS's least squares may pick a negative scale, which makes an inverted map perfect. Here an
    image whose correlation `c` with its target is negative has the mean error
    `variance(target) * (1/2 - c)`, which falls steadily as it turns the right way up.

    Args:
        pred: Shape `(B, 1, H, W)` or `(B, H, W)`.
        target: The same shape, taken as given: pass inverse depth to train as MiDaS does.
        alignment: `"least_squares"` fits a scale and a shift, and gives
            `residual^2 / 2`. `"median"` takes its median from each map, divides it by its mean
            absolute deviation, and gives `abs(residual) / 2`.
        trim: The share of each image's valid pixels, those with the largest error, whose loss is
            set to 0. They stay in the divisor. MiDaS uses 0.2 with `"median"`.
        valid: Which targets count. Under `"auto"`, holes are 0, NaN, inf, or an image's only
            negative value, such as -1, so standardised and log depth count whole. `"positive"`
            leaves out every negative target. `"finite"` counts 0 too, for sky in a disparity.
        weight: Weighs the errors, and not the alignment.
    """
    one_of(alignment, "alignment", _alignment.ALIGNMENTS)
    trim = unit_interval(trim, "trim", one=False)
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction, valid)
    check_maps("pred", pred)
    images = pixels.images()
    if alignment == "median":
        ours, theirs = _alignment.medians(images, pred, target)
        losses = (standardised(images, pred, ours) - standardised(images, target, theirs)).abs()
    elif trim or reduction == "none" or pixels.weight is not None:
        losses = _half_squares(images, pred, target)
    else:
        totals = fast_path(_plain, _fused, images, pred, target)
        return pixels.finish(totals if pixels.per_sample else totals.sum())
    return pixels.reduce(_trimmed(images, losses, trim) if trim else losses)


def pearson_loss(
    pred: Tensor,
    target: Tensor,
    *,
    valid: Validity = "auto",
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """1 minus each image's correlation with its target, from 0 to 2, averaged over images.

    A constant prediction scores 1 and has a gradient. An image whose valid targets are all equal
    has no correlation, and is left out. `weight` weighs the moments, and multiplies an image's loss
    by its mean. There is no `"sum"`. The other arguments are those of `scale_shift_invariant_loss`.
    """
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction, valid, pooled=True)
    check_maps("pred", pred)
    images = Selection(pred, pixels.valid, pixels.weight)
    fit = least_squares(images, pred, target)
    variance = images.average(fit.theirs * fit.theirs)
    flat = is_constant(variance, fit.target_mean)
    # In this order, equal maps give exactly 1.
    correlation = (
        fit.covariance / fit.variance * (fit.variance / variance.masked_fill(flat, 1)).sqrt()
    )
    weights = None if pixels.weight is None else images.weight_sum() / images.count().clamp_min(1)
    counted = pixels.over(correlation, ~flat, weights)
    return counted.reduce(counted.times_valid((1 - correlation).clamp_min(0)))


def gradient_matching_loss(
    pred: Tensor,
    target: Tensor,
    *,
    scales: int = 4,
    valid: Validity = "auto",
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`abs(dx r) + abs(dy r)` for `r = pred - target`, summed over scales, as in MiDaS.

    Scale `k` takes every `2^k`-th pixel, sums over the neighbouring pairs that have two valid
    pixels, and divides by its number of valid pixels. A scale with no such pair adds 0.

    `pred` is taken as given: to train as MiDaS does, pass `align(pred, target)`. `valid` is as for
    `scale_shift_invariant_loss`, and `weight` and `reduction` as for `total_variation`.
    """
    scales = whole_number(scales, "scales", least=1)
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction, valid)
    check_maps("pred", pred)
    residuals: Any = pixels.keep(pred - target)
    parts, coarse = variation(pixels, residuals, per_pixel=True), pixels
    for _ in range(scales - 1):
        residuals, counted, shares = [
            x if x is None else x[_EVERY_OTHER].contiguous()
            for x in (residuals, coarse.valid, coarse.weight)
        ]
        coarse = pixels.over(residuals, counted, shares)
        parts = parts + variation(coarse, residuals, per_pixel=True)
    return collect_parts(pixels, parts)


def _half_squares(images: Selection, pred: Tensor, target: Tensor) -> Tensor:
    fit = least_squares(images, pred, target)
    inversion = images.times_valid(spread(_inversion(images, fit)[0], pred))
    residuals = _residuals(fit)
    return torch.addcmul(inversion, residuals, residuals, value=0.5)


def _residuals(fit: Fit) -> Tensor:
    """The target less the fitted line."""
    return torch.addcmul(fit.theirs, spread(-fit.scale, fit.ours), fit.ours)


def _inversion(images: Selection, fit: Fit) -> tuple[Tensor, Tensor]:
    """What a negative scale adds to each pixel's loss; and the scale that matches the spreads."""
    ours, theirs = fit.variance.sqrt(), safe.sqrt(images.average(fit.theirs * fit.theirs))
    explained = (-fit.scale).relu() * ours
    return explained * theirs.add(explained, alpha=0.5), theirs / ours


def _plain(images: Selection, pred: Tensor, target: Tensor) -> Tensor:
    return images.sum(_half_squares(images, pred, target))


def _fused(images: Selection, pred: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    # The fit minimises the squares, so their derivative needs none of the scale or the shift.
    fit = least_squares(images, pred, target)
    residuals, (inversion, matching) = _residuals(fit), _inversion(images, fit)
    totals = inversion.mul_(images.count()).add_(images.sum(residuals * residuals), alpha=0.5)
    return totals, residuals.mul_(spread(matching.where(fit.scale < 0, fit.scale).neg_(), pred))


def _trimmed(images: Selection, losses: Tensor, trim: float) -> Tensor:
    flat = losses.detach().flatten(1)
    most = min(math.ceil(trim * flat.shape[1]), flat.shape[1])
    # Just under the share, so that rounding does not turn 20% of 5 pixels into 2.
    dropped = images.count() * (trim * (1 - 4 * torch.finfo(flat.dtype).eps))
    # Each image drops its own number of pixels. Stand-ins that outrank them all make that up to one
    # number, so the largest need no sorting.
    is_spare = torch.arange(most, device=flat.device) >= dropped[:, None]
    ranked = torch.cat([flat, torch.where(is_spare, math.inf, -1.0).to(flat.dtype)], 1)
    gate = torch.ones_like(ranked).scatter(1, ranked.topk(most, sorted=False).indices, 0.0)
    # A product, so that a NaN is never trimmed away.
    return losses * gate[:, : flat.shape[1]].reshape(losses.shape)


class ScaleShiftInvariantLoss(Loss, function=scale_shift_invariant_loss): ...


class PearsonLoss(Loss, function=pearson_loss, pooled=True): ...


class GradientMatchingLoss(Loss, function=gradient_matching_loss): ...

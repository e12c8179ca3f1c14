"""The losses of the MiDaS family, for depth that is known only up to scale and shift."""

import math

import torch
from torch import Tensor

from setpoint.depth._alignment import ALIGNMENTS, Alignment, least_squares, standardised
from setpoint.depth._pixels import check_maps, select_pixels
from setpoint.losses._core.arguments import (
    Reduction,
    Weight,
    check_choice,
    check_count,
    check_fraction,
)
from setpoint.losses._core.execution import is_plain_compiled
from setpoint.losses._core.fusing import fast_path
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, spread
from setpoint.losses._variation import collect_parts, variation


def scale_shift_invariant_loss(
    pred: Tensor,
    target: Tensor,
    *,
    alignment: Alignment = "least_squares",
    trim: float = 0.0,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The error that is left after aligning each image (MiDaS; Ranftl et al., 2020).

    Args:
        pred: Shape `(B, 1, H, W)` or `(B, H, W)`.
        target: The same shape, taken as given: pass inverse depth to train as MiDaS does. A pixel
            counts where it is finite and positive.
        alignment: `"least_squares"` fits a scale (of either sign) and a shift, and gives
            `residual^2 / 2`. `"median"` takes its median from each map, divides it by its mean
            absolute deviation, and gives `abs(residual) / 2`.
        trim: The share of each image's valid pixels, those with the largest error, whose loss is
            set to 0. They stay in the divisor. MiDaS uses 0.2 with `"median"`.
        mask: Boolean. It narrows the valid pixels.
        weight: Weighs the errors, and not the alignment.
        reduction: As for `setpoint.losses.mse_loss`.
    """
    _check_options(alignment, trim)
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction)
    check_maps("pred", pred)
    images = pixels.images()
    if alignment == "median":
        losses = (standardised(images, pred) - standardised(images, target)).abs() / 2
    elif trim or reduction == "none" or pixels.weight is not None:
        losses = _half_squares(images, pred, target)
    else:
        totals = fast_path(_plain, _fused, images, pred, target)
        # Each image stands for its valid pixels, which the fit has counted already.
        return pixels.over(totals, images.count(), None).reduce(totals)
    return pixels.reduce(_trimmed(images, losses, trim) if trim else losses)


def gradient_matching_loss(
    pred: Tensor,
    target: Tensor,
    *,
    scales: int = 4,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`abs(dx r) + abs(dy r)` for `r = pred - target`, summed over scales, as in MiDaS.

    Scale `k` takes every `2^k`-th pixel, sums over the neighbouring pairs that have two valid
    pixels, and divides by its number of valid pixels. A scale with no such pair adds 0.

    Args:
        pred: Shape `(B, 1, H, W)` or `(B, H, W)`, taken as given. To train as MiDaS does, pass
            `align(pred, target)`.
        target: The same shape. A pixel counts where it is finite and positive.
        scales: The number of scales.
        mask: Boolean. It narrows the valid pixels.
        weight: A pair's weight is the mean of its two pixels'.
        reduction: `"sum"` adds up all the pairs, and `"none"` gives each sample's value.
    """
    check_count("scales", scales)
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction, neighbours=True)
    check_maps("pred", pred)
    residuals = pixels.keep(pred - target)
    return collect_parts(pixels, variation(pixels, residuals, scales=scales, per_pixel=True))


def _half_squares(images: Selection, pred: Tensor, target: Tensor, frozen: bool = False) -> Tensor:
    return least_squares(images, pred, target, frozen=frozen).residuals.square() / 2


# The fit minimises the very sum that these two take, so its first derivative needs no gradient
# through the scale or the shift.
def _plain(images: Selection, pred: Tensor, target: Tensor) -> Tensor:
    return images.sum(_half_squares(images, pred, target, frozen=is_plain_compiled()))


def _fused(images: Selection, pred: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    scale, _, _, residuals = least_squares(images, pred, target)
    totals = images.sum(residuals.square()) / 2
    return totals, residuals.mul_(spread(scale, pred))


def _trimmed(images: Selection, losses: Tensor, trim: float) -> Tensor:
    flat = losses.detach().flatten(1)
    most = min(math.ceil(trim * flat.shape[1]), flat.shape[1])
    # Just under the share, so that rounding does not turn 20% of 5 pixels into 2.
    dropped = images.count() * (trim * (1 - 4 * torch.finfo(flat.dtype).eps))
    stays = torch.arange(most, device=flat.device) >= dropped[:, None]
    gate = torch.ones_like(flat).scatter(1, flat.topk(most).indices, stays.to(flat.dtype))
    # A product, so that a NaN is never trimmed away.
    return losses * gate.reshape(losses.shape)


def _check_options(alignment: str, trim: float) -> None:
    check_choice("alignment", alignment, ALIGNMENTS)
    check_fraction("trim", trim)
    if trim == 1:
        raise ValueError("trim must be below 1, got 1. It is the share to drop, such as 0.2.")


class ScaleShiftInvariantLoss(Loss):
    """`scale_shift_invariant_loss` as a module."""

    function = staticmethod(scale_shift_invariant_loss)

    def __init__(
        self,
        *,
        alignment: Alignment = "least_squares",
        trim: float = 0.0,
        weight: Weight = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        _check_options(alignment, trim)
        self._hold(alignment=alignment, trim=trim)


class GradientMatchingLoss(Loss):
    """`gradient_matching_loss` as a module."""

    function = staticmethod(gradient_matching_loss)

    def __init__(
        self, *, scales: int = 4, weight: Weight = None, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        check_count("scales", scales)
        self._hold(scales=scales)

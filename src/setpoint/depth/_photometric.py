"""The photometric loss of self-supervised depth."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from setpoint.losses._blur import window_taps
from setpoint.losses._core.arguments import (
    Reduction,
    Weight,
    check_fraction,
    check_images,
    check_positive,
    matched,
)
from setpoint.losses._core.masks import gate, keep
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.residuals import residual_total
from setpoint.losses._core.selection import Selection, select
from setpoint.losses._regression import ABSOLUTE
from setpoint.losses._windows import Window, dissimilarity, erode, plane_totals, reflect

Views = Tensor | Sequence[Tensor]

_SIZE = 3
# Added where a view is not valid, so that any other view wins the minimum.
_HANDICAP = 1e30


def photometric_loss(
    warped: Views,
    image: Tensor,
    *,
    ssim_weight: float = 0.85,
    data_range: float = 1.0,
    mask: Views | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`0.85 * (1 - SSIM) / 2 + 0.15 * abs(warped - image)` at each pixel, as in Monodepth2.

    SSIM has a 3 x 3 box window and reflected borders. Both parts are averaged over channels.

    Args:
        warped: A source view warped onto `image`, or a list of them, in which case each pixel
            takes its least loss. For Monodepth2's auto-masking, add the unwarped sources.
        image: `(B, C, H, W)` or `(B, H, W)`, as is each view.
        ssim_weight: SSIM's share of the loss.
        data_range: The span of possible values, for SSIM: 1 for images in [0, 1].
        mask: One mask, or a list with one for each view. A pixel counts where, for some view,
            every channel of its whole window is valid.
        weight: Broadcasts to `image`, and is averaged over channels.
        reduction: As for `setpoint.losses.mse_loss`, over pixels. `"none"` gives a map with one
            channel.
    """
    _check_options(ssim_weight, data_range)
    views: list[Any] = list(warped) if isinstance(warped, (list, tuple)) else [warped]
    masks: list[Any] = list(mask) if isinstance(mask, (list, tuple)) else [mask] * len(views)
    if not views or len(masks) != len(views):
        raise ValueError(
            f"warped must have at least one view, and mask one for each if it is a list, got "
            f"{len(views)} views and {len(masks)} masks."
        )
    window = Window(window_taps(_SIZE, None), data_range)
    pairs = [matched(warped=view, image=image) for view in views]
    like = pairs[0][0]
    check_images("image", like)
    gates = [None if part is None else gate(part, like) for part in masks]
    whole = [None if part is None else _whole_pixels(part) for part in gates]
    valid = None if any([part is None for part in whole]) else reduce(torch.maximum, whole)  # type: ignore[arg-type]  # noqa: C419
    elements = select(
        like, None, weight, reduction, valid=None if valid is None else valid.expand_as(like)
    )
    if elements.weight is not None:
        elements.weight = _channel_mean(elements.weight).expand_as(like)
    pairs = [[keep(x, part) for x in pair] for pair, part in zip(pairs, gates, strict=True)]

    if len(views) == 1 and reduction != "none" and reduction != "sum":
        # With no minimum to take, a mean over pixels is a mean over elements.
        view, image = pairs[0]
        structure = plane_totals(elements, reflect(view, 1), reflect(image, 1), window)
        colour = residual_total(ABSOLUTE, elements, view, image)
        return elements.finish(_blend(elements.sum(structure), colour, ssim_weight))

    candidates = []
    for (view, image), part in zip(pairs, whole, strict=True):
        structure = dissimilarity(reflect(view, 1), reflect(image, 1), window)
        losses = _channel_mean(_blend(structure, (view - image).abs(), ssim_weight))
        candidates.append(losses if part is None else losses + _HANDICAP * (1 - part))
    least = reduce(torch.minimum, candidates)
    pixels = _per_pixel(elements, least, valid)
    return pixels.reduce(pixels.discard(least))


def _blend(structure: Tensor, colour: Tensor, ssim_weight: float) -> Tensor:
    return ssim_weight / 2 * structure + (1 - ssim_weight) * colour


def _channel_mean(maps: Tensor) -> Tensor:
    return maps.mean(1, keepdim=True) if maps.ndim == 4 else maps


def _whole_pixels(valid: Tensor) -> Tensor:
    return erode(reflect(valid.amin(1, keepdim=True) if valid.ndim == 4 else valid, 1), _SIZE)


def _per_pixel(elements: Selection, like: Tensor, valid: Tensor | None) -> Selection:
    weight = None if elements.weight is None else _channel_mean(elements.weight)
    return elements.over(like, valid, weight)


def _check_options(ssim_weight: float, data_range: float) -> None:
    check_fraction("ssim_weight", ssim_weight)
    check_positive("data_range", data_range)


class PhotometricLoss(Loss):
    """`photometric_loss` as a module."""

    function = staticmethod(photometric_loss)

    def __init__(
        self,
        *,
        ssim_weight: float = 0.85,
        data_range: float = 1.0,
        weight: Weight = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        _check_options(ssim_weight, data_range)
        self._hold(ssim_weight=ssim_weight, data_range=data_range)

    def forward(
        self, warped: Views, image: Tensor, *, mask: Views | None = None, weight: Weight = None
    ) -> Tensor:
        """Compute the loss. A `weight` given here replaces the module's own."""
        return self.function(warped, image, mask=mask, **self._options(weight=weight))

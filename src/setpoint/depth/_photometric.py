"""The photometric loss of self-supervised depth."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from setpoint._validate import positive_number, unit_interval
from setpoint.losses._core.arguments import Reduction, Weight, check_images, matched
from setpoint.losses._core.masks import gate, keep
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import select
from setpoint.losses._ssim.dissimilarity import dissimilarity
from setpoint.losses._ssim.window import Window

Views = Tensor | Sequence[Tensor]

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
        image: `(B, C, H, W)`, as is each view. Three axes are accepted for the mean over one view,
            which is the same for `(B, H, W)` and `(C, H, W)`.
        ssim_weight: SSIM's share of the loss.
        data_range: The span of possible values, for SSIM: 1 for images in [0, 1].
        mask: One mask, or a list with one for each view. A pixel counts where all its channels
            are valid in some view. A window's moments are over its valid pixels.
        weight: Broadcasts to `image`, and is averaged over channels.
        reduction: As for `setpoint.losses.mse_loss`, over pixels. `"none"` gives a map with one
            channel.
    """
    ssim_weight, window = _options(ssim_weight, data_range)
    views: list[Any] = list(warped) if isinstance(warped, (list, tuple)) else [warped]
    masks: list[Any] = list(mask) if isinstance(mask, (list, tuple)) else [mask] * len(views)
    if not views or len(masks) != len(views):
        raise ValueError(
            f"warped must have at least one view, and mask one for each if it is a list, got "
            f"{len(views)} views and {len(masks)} masks."
        )
    pairs = [matched(warped=view, image=image) for view in views]
    like = pairs[0][0]
    check_images("image", like)
    if like.ndim == 3 and (len(views) > 1 or reduction == "none" or reduction == "sum"):
        raise ValueError(
            f"image must have shape (B, C, H, W) for several views or reduction={reduction!r}, got "
            f"{tuple(like.shape)}. Use `[None]` on one colour image, and `[:, None]` on grey ones."
        )
    gates = [None if part is None else gate(part, like) for part in masks]
    seen: list[Any] = [None if part is None else _over_channels(torch.amin, part) for part in gates]
    valid = None if any([part is None for part in seen]) else reduce(torch.maximum, seen)  # noqa: C419
    elements = select(
        like, None, weight, reduction, valid=None if valid is None else valid.expand_as(like)
    )

    candidates = []
    for (view, image), part, visible in zip(pairs, gates, seen, strict=True):
        losses = _pixel_losses(keep(view, part), keep(image, part), part, window, ssim_weight)
        if visible is not None and len(views) > 1:
            losses = losses + _HANDICAP * (1 - visible)
        candidates.append(losses)
    least = reduce(torch.minimum, candidates)
    weight = None if elements.weight is None else _over_channels(torch.mean, elements.weight)
    pixels = elements.over(least, valid, weight)
    return pixels.reduce(pixels.discard(least))


def _pixel_losses(
    view: Tensor, image: Tensor, valid: Tensor | None, window: Window, ssim_weight: float
) -> Tensor:
    valid = None if valid is None else window.pad(valid, "reflect")
    structure = dissimilarity(
        window.pad(view, "reflect"), window.pad(image, "reflect"), valid, window
    )
    structure, colour = [_over_channels(torch.sum, x) for x in (structure, (view - image).abs())]
    channels = view.shape[1] if view.ndim == 4 else 1
    return torch.add(
        structure * (ssim_weight / 2 / channels), colour, alpha=(1 - ssim_weight) / channels
    )


def _over_channels(combine: Any, maps: Tensor) -> Tensor:
    return combine(maps, 1, keepdim=True) if maps.ndim == 4 and maps.shape[1] != 1 else maps


def _options(ssim_weight: float, data_range: float) -> tuple[float, Window]:
    window = Window(3, None, positive_number(data_range, "data_range"))
    return unit_interval(ssim_weight, "ssim_weight"), window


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
        _options(ssim_weight, data_range)
        self._hold(ssim_weight=ssim_weight, data_range=data_range)

    def forward(
        self, warped: Views, image: Tensor, *, mask: Views | None = None, weight: Weight = None
    ) -> Tensor:
        """Compute the loss. A `weight` given here replaces the module's own."""
        return self.function(warped, image, mask=mask, **self._options(weight=weight))

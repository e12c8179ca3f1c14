"""The photometric loss of self-supervised depth."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from setpoint._validate import one_of, positive_number, unit_interval
from setpoint.losses._core.arguments import Reduction, Weight, check_images, matched
from setpoint.losses._core.masks import as_numbers, keep
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import expanded_mask, select
from setpoint.losses._ssim.backends import BACKENDS, Backend, dissimilarity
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
    backend: Backend = "auto",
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
        data_range: The span of possible values: 1 for images in [0, 1], 255 for bytes. Both parts
            are measured in it, so the loss does not depend on the images' units.
        backend: As for `setpoint.losses.ssim_loss`.
        mask: One mask, or a list with one for each view. A pixel counts where all its channels
            are valid in some view. A window's moments are over its valid pixels.
        weight: Broadcasts to `image`, and is averaged over channels.
        reduction: Over pixels. `"none"` gives a map with one channel.
    """
    ssim_weight = unit_interval(ssim_weight, "ssim_weight")
    window = Window(3, None, positive_number(data_range, "data_range"), padding="reflect")
    one_of(backend, "backend", BACKENDS)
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
    masks = [None if part is None else expanded_mask(part, like, maps=True) for part in masks]
    seen: list[Any] = [None if part is None else _over_channels(torch.all, part) for part in masks]
    valid = None if any([part is None for part in seen]) else reduce(torch.logical_or, seen)  # noqa: C419
    everywhere = None if valid is None else valid.expand_as(like)
    elements = select(like, None, weight, reduction, valid=everywhere, maps=True)

    candidates = []
    channels = like.shape[1] if like.ndim == 4 else 1
    for (view, image), part, visible in zip(pairs, masks, seen, strict=True):
        structure = _over_channels(torch.sum, dissimilarity(view, image, part, window, backend))
        colour = _over_channels(torch.sum, keep(view - image, part).abs())
        losses = torch.add(
            structure * (ssim_weight / 2 / channels),
            colour,
            alpha=(1 - ssim_weight) / channels / window.data_range,
        )
        if visible is not None and len(views) > 1:
            losses = losses.add(as_numbers(~visible), alpha=_HANDICAP)
        candidates.append(losses)
    least = reduce(torch.minimum, candidates)
    weight = None if elements.weight is None else _over_channels(torch.mean, elements.weight)
    pixels = elements.over(least, valid, weight)
    return pixels.reduce(pixels.times_valid(least))


def _over_channels(combine: Any, maps: Tensor) -> Tensor:
    return combine(maps, 1, keepdim=True) if maps.ndim == 4 and maps.shape[1] != 1 else maps


class PhotometricLoss(Loss, function=photometric_loss): ...

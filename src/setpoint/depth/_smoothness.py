"""Edge-aware smoothness."""

from torch import Tensor

from setpoint.depth._alignment import divisor_or_one
from setpoint.depth._pixels import check_maps
from setpoint.losses._core.arguments import Reduction, Weight, check_images, upcast
from setpoint.losses._core.masks import keep
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import select
from setpoint.losses._variation import collect_parts, variation


def smoothness_loss(
    pred: Tensor,
    image: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`mean(abs(dx q) * exp(-abs(dx image)))` plus the same in y, as in Monodepth2.

    `q` is each predicted map divided by its mean size, so shrinking the prediction gains nothing.
    The image's differences are averaged over its channels. Pairs count as in `total_variation`.

    Args:
        pred: Depth or disparity, `(B, 1, H, W)` or `(B, H, W)`.
        image: `(B, C, H, W)`, or grey `(B, H, W)` if `pred` has that shape, with values from 0
            to 1. It is not rescaled.
    """
    pred, image = upcast(pred=pred, image=image)
    check_maps("pred", pred)
    check_images("image", image)
    if image.ndim == 3 and image.shape[:-2] != pred.shape[:-2]:
        raise ValueError(
            f"image must have shape (B, C, H, W) for pred {tuple(pred.shape)}, got "
            f"{tuple(image.shape)}. Use `[None]` on one colour image, and `[:, None]` on grey ones."
        )
    if image.shape[0] != pred.shape[0] or image.shape[-2:] != pred.shape[-2:]:
        raise ValueError(
            f"pred and image must have the same batch size, height and width, got pred "
            f"{tuple(pred.shape)} and image {tuple(image.shape)}. Put channels on axis 1, and "
            "resize one of them if they still differ."
        )
    pixels = select(pred, mask, weight, reduction, maps=True)
    guide = _with_channels(image)
    if pixels.valid is not None:
        guide = keep(guide, _with_channels(pixels.valid))
    pred = pixels.keep(pred)
    sizes = divisor_or_one(pixels.images().average(pred.abs()))
    return collect_parts(pixels, variation(pixels, pred, guide) / sizes)


def _with_channels(maps: Tensor) -> Tensor:
    return maps if maps.ndim == 4 else maps.unsqueeze(1)


class SmoothnessLoss(Loss, function=smoothness_loss): ...

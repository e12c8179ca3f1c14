"""Absolute differences between neighbouring pixels, and total variation."""

from torch import Tensor

from setpoint.losses._core.arguments import Reduction, Weight, check_images, upcast
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, select

_ALL, _BUT_LAST, _BUT_FIRST = slice(None), slice(None, -1), slice(1, None)
_HORIZONTAL = (..., _BUT_LAST), (..., _BUT_FIRST)
_VERTICAL = (..., _BUT_LAST, _ALL), (..., _BUT_FIRST, _ALL)


def variation(
    pixels: Selection, values: Tensor, guide: Tensor | None = None, *, per_pixel: bool = False
) -> Tensor:
    """Each sample's part of `mean(abs(dx)) + mean(abs(dy))`, over pairs of valid pixels.

    `values` must be finite at the invalid pixels. The edges of `guide`, an image with channels on
    axis 1, excuse a step. `per_pixel` divides by the valid pixels and not by the pairs.
    """
    valid, weight, parts = pixels.valid, pixels.weight, []
    for first, second in (_HORIZONTAL, _VERTICAL):
        steps = (values[second] - values[first]).abs()
        pairs = pixels.over(
            steps,
            None if valid is None else valid[first] & valid[second],
            None if weight is None else (weight[first] + weight[second]) / 2,
        )
        steps = pairs.times_valid(steps) if weight is None else pairs.weighted(steps)
        if guide is not None:
            edges = (guide[second] - guide[first]).abs().sum(1, keepdim=values.ndim == 4)
            steps = steps * edges.div_(-guide.shape[1]).exp_()
        parts.append(pairs.images().sum(steps) / (pixels if per_pixel else pairs).divisor())
    return parts[0] + parts[1]


def collect_parts(pixels: Selection, parts: Tensor) -> Tensor:
    """The result for what `variation` returned."""
    return pixels.collect(parts if pixels.per_sample else parts.sum())


def total_variation(
    image: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Anisotropic total variation, `mean(abs(dx)) + mean(abs(dy))`.

    `image` is `(B, C, H, W)` or `(B, H, W)`, so give one colour image a batch axis. A pair of
    neighbours counts where both are valid, with the mean of their weights. `"sum"` adds up all the
    pairs, and `"none"` gives each sample's value.
    """
    (image,) = upcast(image=image)
    check_images("image", image)
    pixels = select(image, mask, weight, reduction, maps=True)
    return collect_parts(pixels, variation(pixels, pixels.keep(image)))


class TotalVariation(Loss, function=total_variation): ...

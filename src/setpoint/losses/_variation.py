"""Absolute differences between neighbouring pixels, and total variation."""

from typing import Any

from torch import Tensor

from setpoint.losses._core.arguments import Reduction, Weight, check_images, upcast
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, select

_ALL, _BUT_LAST, _BUT_FIRST = slice(None), slice(None, -1), slice(1, None)
_HORIZONTAL = (..., _BUT_LAST), (..., _BUT_FIRST)
_VERTICAL = (..., _BUT_LAST, _ALL), (..., _BUT_FIRST, _ALL)
_EVERY_OTHER = (..., slice(None, None, 2), slice(None, None, 2))


def variation(
    pixels: Selection,
    values: Tensor,
    guide: Tensor | None = None,
    *,
    scales: int = 1,
    per_pixel: bool = False,
) -> Tensor:
    """Each sample's part of `mean(abs(dx)) + mean(abs(dy))`, over pairs of valid pixels.

    Args:
        pixels: The valid pixels. A pair's weight is the mean of its two.
        values: The maps, finite at the invalid pixels.
        guide: An image with channels on axis 1, whose edges excuse a step in `values`.
        scales: How many times to take the variation, on every other pixel each time.
        per_pixel: Divide by the number of valid pixels instead of each direction's pairs.
    """
    across, down = [
        _part(pixels, values, guide, first, second, per_pixel)
        for first, second in (_HORIZONTAL, _VERTICAL)
    ]
    parts = across + down
    if scales > 1:
        parts = parts + variation(*_coarser(pixels, values), scales=scales - 1, per_pixel=per_pixel)
    return parts


def collect_parts(pixels: Selection, parts: Tensor) -> Tensor:
    """The result for what `variation` returned."""
    return pixels.collect(parts if pixels.per_sample else parts.sum())


def _part(
    pixels: Selection,
    values: Tensor,
    guide: Tensor | None,
    first: Any,
    second: Any,
    per_pixel: bool,
) -> Tensor:
    """One direction's part, where `first` and `second` index the two pixels of each pair."""
    valid, weight = pixels.valid, pixels.weight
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
    return pairs.images().sum(steps) / (pixels if per_pixel else pairs).divisor()


def _coarser(pixels: Selection, values: Tensor) -> tuple[Selection, Tensor]:
    values = values[_EVERY_OTHER].contiguous()
    valid = None if pixels.valid is None else pixels.valid[_EVERY_OTHER].contiguous()
    weight = None if pixels.weight is None else pixels.weight[_EVERY_OTHER]
    return pixels.over(values, valid, weight), values


def total_variation(
    image: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Anisotropic total variation, `mean(abs(dx)) + mean(abs(dy))`.

    Args:
        image: Shape `(B, C, H, W)` or `(B, H, W)`. Give one colour image a batch axis.
        mask: A pair of neighbours counts only where both are valid.
        weight: A pair's weight is the mean of its two pixels'.
        reduction: `"sum"` adds up all the pairs, and `"none"` gives each sample's value.
    """
    (image,) = upcast(image=image)
    check_images("image", image)
    pixels = select(image, mask, weight, reduction, maps=True)
    return collect_parts(pixels, variation(pixels, pixels.keep(image)))


class TotalVariation(Loss):
    """`total_variation` as a module."""

    function = staticmethod(total_variation)

    def forward(  # type: ignore[override]
        self, image: Tensor, *, mask: Tensor | None = None, weight: Weight = None
    ) -> Tensor:
        """Compute the loss. A `weight` given here replaces the module's own."""
        return self.function(image, mask=mask, **self._options(weight=weight))

"""Absolute differences between neighbouring pixels, and total variation."""

import math
from typing import Any

import torch
from torch import Tensor

from setpoint.losses._core.arguments import Reduction, Weight, check_images, upcast
from setpoint.losses._core.fusing import fast_path
from setpoint.losses._core.masks import stored, times
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, sample_sums, select, spread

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
    return fast_path(_plain, _fused, pixels, values, guide, scales=scales, per_pixel=per_pixel)


def collect_parts(pixels: Selection, parts: Tensor) -> Tensor:
    """The result for what `variation` returned."""
    return pixels.collect(parts if pixels.per_sample else parts.sum())


def _directions(
    pixels: Selection, guide: Tensor | None, per_pixel: bool
) -> list[tuple[Any, Any, Tensor | None, Tensor]]:
    """For each direction: the indices of a pair's two pixels, its weight, and the divisor."""
    valid, weight = pixels.valid, pixels.weight
    divisor = pixels.divisor() if per_pixel else None
    directions = []
    for first, second in (_HORIZONTAL, _VERTICAL):
        pairs = pixels.over(
            pixels.like[first],
            None if valid is None else valid[first] * valid[second],
            None if weight is None else (weight[first] + weight[second]) / 2,
        )
        gate = pairs.valid if weight is None else pairs.weight
        if guide is not None:
            edges = (guide[second] - guide[first]).abs_().sum(1, keepdim=pixels.like.ndim == 4)
            # exp(-mean), by way of exp2, which is several times faster on a CPU.
            gate = times(gate, edges.mul_(-math.log2(math.e) / guide.shape[1]).exp2_())
        directions.append((first, second, gate, pairs.divisor() if divisor is None else divisor))
    return directions


def _coarser(pixels: Selection, values: Tensor) -> tuple[Selection, Tensor]:
    values = stored(values[_EVERY_OTHER].contiguous())
    valid = None if pixels.valid is None else stored(pixels.valid[_EVERY_OTHER].contiguous())
    weight = None if pixels.weight is None else pixels.weight[_EVERY_OTHER]
    return pixels.over(values, valid, weight), values


def _plain(
    pixels: Selection, values: Tensor, guide: Tensor | None, *, scales: int, per_pixel: bool
) -> Tensor:
    parts = values.new_zeros(values.shape[0])
    for first, second, gate, divisor in _directions(pixels, guide, per_pixel):
        steps = (values[second] - values[first]).abs()
        parts = parts + sample_sums(steps if gate is None else steps * gate) / divisor
    if scales > 1:
        parts = parts + _plain(
            *_coarser(pixels, values), None, scales=scales - 1, per_pixel=per_pixel
        )
    return parts


def _fused(
    pixels: Selection, values: Tensor, guide: Tensor | None, *, scales: int, per_pixel: bool
) -> tuple[Tensor, Tensor]:
    parts, slope = values.new_zeros(values.shape[0]), torch.zeros_like(values)
    for first, second, gate, divisor in _directions(pixels, guide, per_pixel):
        steps = values[second] - values[first]
        signs = steps.sign() if gate is None else steps.sign().mul_(gate)
        parts.addcdiv_(sample_sums(steps.mul_(signs)), divisor)
        signs.div_(spread(divisor, signs))
        slope[second].add_(signs)
        slope[first].sub_(signs)
    if scales > 1:
        coarse_parts, coarse_slope = _fused(
            *_coarser(pixels, values), None, scales=scales - 1, per_pixel=per_pixel
        )
        parts.add_(coarse_parts)
        slope[_EVERY_OTHER].add_(coarse_slope)
    return parts, slope


def total_variation(
    image: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Anisotropic total variation, `mean(abs(dx)) + mean(abs(dy))`.

    Args:
        image: Shape `(B, C, H, W)` or `(B, H, W)`.
        mask: A pair of neighbours counts only where both are valid.
        weight: A pair's weight is the mean of its two pixels'.
        reduction: `"sum"` adds up all the pairs, and `"none"` gives each sample's value.
    """
    (image,) = upcast(image=image)
    check_images("image", image)
    pixels = select(image, mask, weight, reduction)
    return collect_parts(pixels, variation(pixels, pixels.keep(image)))


class TotalVariation(Loss):
    """`total_variation` as a module."""

    function = staticmethod(total_variation)

    def forward(  # type: ignore[override]
        self, image: Tensor, *, mask: Tensor | None = None, weight: Weight = None
    ) -> Tensor:
        """Compute the loss. A `weight` given here replaces the module's own."""
        return self.function(image, mask=mask, **self._options(weight=weight))

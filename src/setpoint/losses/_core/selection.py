"""The path that every loss shares: which elements count, how much, and how they are reduced."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from setpoint._counts import with_count
from setpoint.losses._core.arguments import (
    Weight,
    broadcast,
    cast,
    check_mask,
    check_reduction,
    check_weight,
)
from setpoint.losses._core.constants import on_device
from setpoint.losses._core.execution import is_plain_eager, savable
from setpoint.losses._core.masks import as_numbers, keep, times

# A mask or weight on the CPU is filled in on the device if it has no more elements than this.
_FEW = 64


def spread(totals: Tensor, like: Tensor) -> Tensor:
    """A scalar, or values for the leading axes of `like`, shaped to broadcast against it."""
    missing = like.ndim - totals.ndim
    return totals[(..., *[None] * missing)] if totals.ndim and missing else totals


def nonzero(divisor: Tensor) -> Tensor:
    """`divisor` with 1 in place of 0, for sums that are 0 whenever their divisor is."""
    return divisor + (divisor == 0)


@dataclass(eq=False)
class Selection:
    """The valid elements of a tensor, their weights, and the reduction asked for.

    Totals are scalars, or have one value per sample under `"sample_mean"` and `"none"`.
    """

    like: Tensor  # has the elements' shape, dtype and device, and is never read
    valid: Tensor | None  # True where an element counts, or None if all do
    given_weight: Tensor | None = None  # in any dtype, and perhaps NaN where not valid
    factor: float = 1.0  # a weight given as a number, which is applied after reducing
    reduction: str = "none"
    # Each is computed when it is first needed, unless a kernel has added it up along its way. It
    # must then not be changed in place.
    known_weight: Tensor | None = None
    known_count: Tensor | None = None
    known_weight_sum: Tensor | None = None

    @property
    def per_sample(self) -> bool:
        return self.reduction == "sample_mean" or self.reduction == "none"

    @property
    def weight(self) -> Tensor | None:
        """Each element's weight, 0 where it is not valid, or None."""
        if self.known_weight is None and self.given_weight is not None:
            self.known_weight = self.keep(cast(self.given_weight, self.like.dtype))
        return self.known_weight

    def over(self, like: Tensor, valid: Tensor | None, weight: Tensor | None) -> "Selection":
        """The same reduction over other elements, such as windows or pairs of these."""
        return Selection(like, valid, weight, self.factor, self.reduction)

    def images(self) -> "Selection":
        """The same elements without weights, with totals taken per sample."""
        return Selection(self.like, self.valid)

    def keep(self, values: Tensor, filler: float = 0) -> Tensor:
        """`values` with `filler` at each invalid element, whatever it held."""
        return keep(values, self.valid, filler)

    def times_valid(self, losses: Tensor) -> Tensor:
        """Losses that were computed from kept inputs, times 0 at each invalid element.

        A NaN stays. It came from a valid pixel, and must show even if none of its windows counts.
        """
        return losses if self.valid is None else losses * as_numbers(self.valid)

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weight is None else values * self.weight

    def sum(self, values: Tensor) -> Tensor:
        dtype = self.like.dtype
        if not self.per_sample:
            return values.sum(dtype=dtype)
        if values.ndim < 2:
            return values.to(dtype, copy=True)
        return values.sum(tuple(range(1, values.ndim)), dtype=dtype)

    def total(self, values: Tensor) -> Tensor:
        """The weighted sum of values that are 0 where invalid."""
        return self.sum(self.weighted(values))

    def count(self) -> Tensor:
        """The number of valid elements."""
        if self.valid is None:
            shape, kept = self.like.shape, 1 if self.per_sample else 0
            return self.like.new_full(shape[:kept], shape[kept:].numel())
        if self.known_count is None:
            self.known_count = self.sum(as_numbers(self.valid))
        return self.known_count

    def weight_sum(self) -> Tensor:
        """The summed weights of the valid elements."""
        if self.known_weight_sum is None:
            self.known_weight_sum = self.count() if self.weight is None else self.sum(self.weight)
        return self.known_weight_sum

    def average(self, values: Tensor) -> Tensor:
        """The weighted average of values that are 0 where invalid."""
        return self.total(values) / self._divisor(by_weight=True)

    def centred(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Values less their average, and that average. Before and after, they are 0 if invalid."""
        average = self.average(values)
        return self.keep(values - spread(average, values)), average

    def divisor(self) -> Tensor | int:
        """What the reduction divides a total by."""
        return 1 if self.reduction == "sum" else self._divisor(self.reduction == "weighted_mean")

    def is_plain_mean(self) -> bool:
        """Whether the result is `losses.mean()`."""
        is_plain = self.valid is None and self.given_weight is None and self.reduction == "mean"
        return is_plain and self.like.numel() > 0

    def reduce(self, losses: Tensor) -> Tensor:
        """The result for elementwise losses that are 0 where invalid."""
        if self.reduction == "none":
            return self.collect(self.weighted(losses))
        return self.finish(self.total(losses))

    def finish(self, total: Tensor) -> Tensor:
        """The result for a `total`."""
        if self.reduction == "sum":
            return self.collect(total)
        divisor = self.divisor()
        if self.factor != 1 and isinstance(divisor, Tensor) and not self.per_sample:
            # On the divisor, the factor costs no launch in backward.
            return with_count(total / (divisor / self.factor), self._extent())
        return self.collect(total / divisor)

    def pool(self, value: Tensor, is_scored: Tensor | None = None) -> Tensor:
        """The result for a function of `average`s. Where `is_scored` is 0, it counts as empty.

        It is multiplied by the mean weight, as a mean of elements is.
        """
        if self.given_weight is not None:
            value = value * self.weight_sum() / self.divisor()
        if is_scored is None:
            return self.collect(value)
        return self.collect(
            value, is_scored * (self.count() if self.per_sample else self._extent())
        )

    def collect(self, values: Tensor, mass: Tensor | None = None) -> Tensor:
        """The result for totals that have been divided: by `mass`, if not by the `divisor`."""
        if self.reduction == "none":
            if self.valid is None or self.valid.numel() != values.numel():
                return self._scaled(values)
            # So that a vector goal does not take an invalid element's 0 for a measurement.
            return with_count(self._scaled(values), as_numbers(self.valid).to(values.dtype))
        if self.reduction == "sample_mean":
            samples = (self.count() if mass is None else mass.detach()).sign().sum()
            return with_count(self._scaled(values.sum() / samples.clamp_min(1)), samples)
        return with_count(self._scaled(values), self._extent() if mass is None else mass.detach())

    def _divisor(self, by_weight: bool) -> Tensor | int:
        if by_weight and self.given_weight is not None:
            return nonzero(self.weight_sum())
        if self.valid is None:
            return max(self.like.shape[1 if self.per_sample else 0 :].numel(), 1)
        return self.count().clamp_min(1)

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.factor == 1 else values * self.factor

    def _extent(self) -> Tensor | int:
        """How much the result counts among those of other batches. A sum counts once, or not."""
        if self.reduction == "weighted_mean" and self.given_weight is not None:
            return self.weight_sum().detach()
        if self.valid is None:
            return min(self.like.numel(), 1) if self.reduction == "sum" else self.like.numel()
        return self.count().sign() if self.reduction == "sum" else self.count()


def select(
    like: Tensor,
    mask: Tensor | None,
    weight: Weight,
    reduction: str,
    *,
    valid: Tensor | None = None,
    pooled: bool = False,
    maps: bool = False,
) -> Selection:
    """Check the arguments that all losses share. `mask` and `weight` broadcast to `like`.

    `valid` is the loss's own validity, which `mask` narrows. A `pooled` loss is other than a mean
    of elements, and so has no sum. `maps` says that three axes are `(B, H, W)`.
    """
    if reduction != "mean":
        check_reduction(reduction, pooled)
    if mask is not None:
        valid = times(valid, expanded_mask(mask, like, maps))
    if weight is None:
        return Selection(like, valid, None, 1.0, reduction)
    check_weight(weight)
    if isinstance(weight, Tensor):
        weight = broadcast("weight", savable(_beside(weight, like)), like.shape, maps)
        return Selection(like, valid, weight, 1.0, reduction)
    cancels = reduction == "weighted_mean" and weight != 0
    return Selection(like, valid, None, 1.0 if cancels else float(weight), reduction)


def expanded_mask(mask: Tensor, like: Tensor, maps: bool = False) -> Tensor:
    """A caller's mask, with the shape and the device of `like`."""
    check_mask(mask)
    mask = _beside(mask, like).bool()
    if mask.is_cpu and is_plain_eager(mask):
        # True may be stored as any byte but 0. Pillow's one-bit images have 255.
        mask = as_numbers(mask).clamp_max(1).view(torch.bool)
    return broadcast("mask", savable(mask), like.shape, maps)


def _beside(given: Tensor, like: Tensor) -> Tensor:
    if given.device == like.device:
        return given
    return on_device(given, like) if given.numel() <= _FEW else given.to(like)


def without_axis(name: str, given: Any, shape: Sequence[int], dim: int) -> Any:
    """A mask or weight for a loss that turns axis `dim` of `shape` into one value, without it.

    It may have that axis with size 1, or lack it.
    """
    if not isinstance(given, Tensor):
        return given
    if given.ndim == len(shape):
        if given.shape[dim] != 1:
            raise ValueError(
                f"{name} must have one value for each pixel, got shape {tuple(given.shape)} for "
                f"inputs of shape {tuple(shape)}. Leave axis {dim} out, or give it size 1."
            )
        return given.squeeze(dim)
    # The spatial axes alone, of images or volumes, are shared by the batch.
    return given[None] if dim == 1 and 2 <= given.ndim == len(shape) - 2 else given

"""The path that every loss shares: which elements count, how much, and how they are reduced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from setpoint._counts import with_count
from setpoint.losses._core.arguments import (
    Weight,
    broadcast,
    check_reduction,
    check_weight,
)
from setpoint.losses._core.masks import gate, keep, times


def sample_sums(values: Tensor) -> Tensor:
    """Sum over every axis but the first."""
    return values.sum(tuple(range(1, values.ndim))) if values.ndim > 1 else values.clone()


def spread(totals: Tensor, like: Tensor) -> Tensor:
    """A scalar, or values for the leading axes of `like`, shaped to broadcast against it."""
    missing = like.ndim - totals.ndim
    return totals[(..., *[None] * missing)] if totals.ndim and missing else totals


def nonzero(divisor: Tensor) -> Tensor:
    """`divisor` with 1 in place of 0, for sums that are 0 whenever their divisor is."""
    return divisor + (divisor == 0)


class Selection:
    """The valid elements of a tensor, their weights, and the reduction asked for.

    Totals are scalars, or have one value per sample under `"sample_mean"` and `"none"`.

    Attributes:
        like: A tensor with the elements' shape, dtype and device. Its values are never read.
        valid: 1.0 where an element counts and 0.0 where not, or None if all do.
        weight: Each element's weight, 0 where it is not valid, or None.
        factor: A weight given as a number, which is applied after reducing.
        reduction: The name of the reduction.
    """

    def __init__(
        self,
        like: Tensor,
        valid: Tensor | None,
        weight: Tensor | None = None,
        factor: float = 1.0,
        reduction: str = "none",
    ) -> None:
        self.like = like
        self.valid = valid
        self.weight = weight
        self.factor = factor
        self.reduction = reduction
        self.per_sample = reduction == "sample_mean" or reduction == "none"
        self._count: Tensor | None = None

    def over(self, like: Tensor, valid: Tensor | None, weight: Tensor | None) -> "Selection":
        """The same reduction over other elements, such as windows or pairs of these."""
        weight = None if weight is None else keep(weight, valid)
        return Selection(like, valid, weight, self.factor, self.reduction)

    def images(self) -> "Selection":
        """The same elements without weights, with totals taken per sample."""
        return Selection(self.like, self.valid)

    def along(self, like: Tensor, dim: int) -> "Selection":
        """The same validity for `like`, which has a further axis at `dim`."""
        return Selection(like, None if self.valid is None else self.valid.unsqueeze(dim))

    def keep(self, values: Tensor) -> Tensor:
        """`values` with 0 at each invalid element."""
        return keep(values, self.valid)

    def fill(self, values: Tensor, filler: float) -> Tensor:
        """`values` with `filler` at each invalid element."""
        if self.valid is None:
            return values
        return torch.add(keep(values, self.valid), 1 - self.valid, alpha=filler)

    def discard(self, losses: Tensor) -> Tensor:
        """Zero the invalid elements of losses that were computed from kept or filled inputs.

        Unlike `keep` it passes NaN on. That came from a valid pixel, which must show even if all
        of its windows have holes.
        """
        return losses if self.valid is None else losses * self.valid

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weight is None else values * self.weight

    def total(self, values: Tensor) -> Tensor:
        """The weighted sum of values that are 0 where invalid."""
        return self.sum(self.weighted(values))

    def sum(self, values: Tensor) -> Tensor:
        return sample_sums(values) if self.per_sample else values.sum()

    def count(self) -> Tensor:
        """The number of valid elements. It is computed once, so do not change it in place."""
        if self.valid is not None:
            if self._count is None:
                self._count = self.sum(self.valid)
            return self._count
        shape, kept = self.like.shape, 1 if self.per_sample else 0
        return self.like.new_full(shape[:kept], shape[kept:].numel())

    def mass(self) -> Tensor:
        """The summed weights of the valid elements, or 1 where that is 0."""
        return self.count().clamp_min(1) if self.weight is None else nonzero(self.sum(self.weight))

    def average(self, values: Tensor) -> Tensor:
        """The weighted average of values that are 0 where invalid."""
        return self.total(values) / self.mass()

    def centred(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """`values` less their average, with 0 where invalid; and that average."""
        average = self.average(self.keep(values))
        return self.keep(values - spread(average, values)), average

    def divisor(self) -> Tensor | int:
        """What the reduction divides a total by."""
        if self.reduction == "sum":
            return 1
        if self.reduction == "weighted_mean" and self.weight is not None:
            return self.mass()
        if self.valid is None:
            return max(self.like.shape[1 if self.per_sample else 0 :].numel(), 1)
        return self.count().clamp_min(1)

    def quotient(self, values: Tensor) -> tuple[Tensor, Tensor | int]:
        """The sum of weighted values over what the reduction divides it by; and that divisor."""
        if self.reduction == "sum":
            return values.sum(), 1
        if self.valid is None and self.reduction == "mean" and values.numel() > 0:
            return values.mean(), values.numel()
        divisor = self.divisor()
        return self.sum(values) / divisor, divisor

    def reduce(self, losses: Tensor) -> Tensor:
        """The result for elementwise losses that are 0 where invalid."""
        losses = self.weighted(losses)
        return self.collect(losses if self.reduction == "none" else self.quotient(losses)[0])

    def finish(self, total: Tensor) -> Tensor:
        """The result for a `total`."""
        return self.collect(total if self.reduction == "sum" else total / self.divisor())

    def pool(self, value: Tensor, is_scored: Tensor | None = None) -> Tensor:
        """The result for a function of `average`s. Where `is_scored` is 0, it counts as empty.

        It is multiplied by the mean weight, as a mean of elements is.
        """
        if self.weight is not None:
            value = value * self.sum(self.weight) / self.divisor()
        if is_scored is None:
            return self.collect(value)
        return self.collect(
            value, is_scored * (self.count() if self.per_sample else self._extent())
        )

    def collect(self, values: Tensor, mass: Tensor | None = None) -> Tensor:
        """The result for totals that have been divided: by `mass`, if not by the `divisor`."""
        if self.reduction == "none":
            return self._with_own_counts(self._scaled(values))
        if self.reduction == "sample_mean":
            samples = (self.count() if mass is None else mass.detach()).sign().sum()
            return with_count(self._scaled(values.sum() / samples.clamp_min(1)), samples)
        return with_count(self._scaled(values), self._extent() if mass is None else mass.detach())

    def _with_own_counts(self, values: Tensor) -> Tensor:
        """So that a vector goal does not take an invalid element's 0 for a measurement."""
        is_elementwise = self.valid is not None and self.valid.numel() == values.numel()
        return with_count(values, self.valid) if is_elementwise else values  # type: ignore[arg-type]

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.factor == 1 else values * self.factor

    def _extent(self) -> Tensor | int:
        """How much the result counts among those of other batches. A sum counts once, or not."""
        if self.reduction == "weighted_mean" and self.weight is not None:
            return self.weight.detach().sum()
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
) -> Selection:
    """Check the arguments that all losses share.

    Args:
        like: The upcast input that `mask` and `weight` broadcast to.
        mask: The caller's mask.
        weight: The caller's weight.
        reduction: The caller's reduction.
        valid: The loss's own validity, as ones and zeros, which `mask` narrows.
        pooled: Whether the loss is other than a mean of elements, and so has no sum.
    """
    if reduction != "mean":
        check_reduction(reduction, pooled)
    if mask is not None:
        valid = times(valid, gate(mask, like))
    if weight is None:
        return Selection(like, valid, None, 1.0, reduction)
    check_weight(weight)
    if isinstance(weight, Tensor):
        weight = keep(broadcast("weight", weight.to(like), like.shape), valid)
        return Selection(like, valid, weight, 1.0, reduction)
    cancels = reduction == "weighted_mean" and weight != 0
    return Selection(like, valid, None, 1.0 if cancels else float(weight), reduction)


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
    # A volume that has lost its channels must not be taken for an image that has them.
    return given[None] if dim == 1 and len(shape) > 4 and given.ndim == len(shape) - 2 else given

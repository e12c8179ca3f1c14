"""The path that every loss shares: which elements count, how much, and how they are reduced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from setpoint.losses._arguments import (
    Weight,
    broadcast,
    cast,
    check_mask,
    check_reduction,
    check_weight,
    matched,
)


def keep(values: Tensor, gate: Tensor) -> Tensor:
    """`where(gate > 0, values, 0)`, which stops NaN and inf in both directions.

    This is ReLU's backward kernel. Unlike `where` it is vectorised on a CPU, and unlike a custom
    function it has every derivative and `torch.func` rule.
    """
    return torch.ops.aten.threshold_backward.default(values, gate, 0)


def sample_sums(values: Tensor) -> Tensor:
    """Sum over every axis but the first."""
    return values.sum(tuple(range(1, values.ndim))) if values.ndim > 1 else values


def nonzero(divisor: Tensor) -> Tensor:
    """`divisor` with 1 in place of 0, for sums that are 0 whenever their divisor is."""
    return divisor + (divisor == 0)


class Selection:
    """The valid elements of a tensor, their weights, and the reduction asked for.

    Attributes:
        like: A tensor with the elements' shape, dtype and device.
        valid: 1.0 where an element counts and 0.0 where not, or None if all do.
        weight: Each element's weight, 0 where it is not valid, or None.
        factor: A weight given as a number, which is applied after reducing.
        reduction: The name of the reduction.
    """

    def __init__(
        self,
        like: Tensor,
        valid: Tensor | None = None,
        weight: Tensor | None = None,
        factor: float = 1.0,
        reduction: str = "mean",
    ) -> None:
        self.like = like
        self.valid = valid
        self.weight = None if weight is None else self.keep(weight)
        self.factor = factor
        self.reduction = reduction
        self.per_sample = reduction == "sample_mean" or reduction == "none"

    def keep(self, values: Tensor) -> Tensor:
        """`values` with 0 at each invalid element."""
        return values if self.valid is None else keep(values, self.valid)

    def fill(self, values: Tensor, filler: float) -> Tensor:
        """`values` with `filler` at each invalid element."""
        if self.valid is None:
            return values
        return torch.add(self.keep(values), 1 - self.valid, alpha=filler)

    def at(self, index: Any, valid: Tensor | None = None) -> "Selection":
        """The elements at `index`, with `valid` in place of their own validity if given."""
        if valid is None and self.valid is not None:
            valid = self.valid[index]
        weight = None if self.weight is None else self.weight[index]
        return Selection(self.like[index], valid, weight, self.factor, self.reduction)

    def images(self) -> "Selection":
        """The same elements without weights, with totals taken per sample."""
        return Selection(self.like, self.valid, reduction="none")

    def total(self, values: Tensor) -> Tensor:
        """The weighted sum, per sample or of the batch, of values that are 0 where invalid."""
        return self._sum(values if self.weight is None else values * self.weight)

    def count(self) -> Tensor:
        """The number of valid elements, per sample or in the batch."""
        if self.valid is not None:
            return self._sum(self.valid)
        shape = self.like.shape
        kept = 1 if self.per_sample else 0
        return self.like.new_full(shape[:kept], shape[kept:].numel())

    def mass(self) -> Tensor:
        """The summed weights of the valid elements, per sample or in the batch."""
        return self.count() if self.weight is None else self._sum(self.weight)

    def average(self, values: Tensor) -> Tensor:
        """`total` divided by `mass`."""
        return self.total(values) / nonzero(self.mass())

    def spread(self, totals: Tensor) -> Tensor:
        """A result of `total`, `count` or `average`, shaped to broadcast against the elements."""
        return totals[(..., *[None] * (self.like.ndim - 1))] if self.per_sample else totals

    def reduce(self, losses: Tensor) -> Tensor:
        """Reduce elementwise losses that are 0 where invalid."""
        if self.reduction == "none":
            return self.scale(losses if self.weight is None else losses * self.weight)
        return self.finish(self.total(losses))

    def finish(self, total: Tensor) -> Tensor:
        """Turn a `total` into the reduction's result. `"none"` gives each sample's mean."""
        if self.reduction == "sum":
            return self.scale(total)
        if self.reduction == "weighted_mean":
            return self.scale(total / nonzero(self.mass()))
        if self.valid is None and not self.per_sample:
            return total * (self.factor / max(self.like.numel(), 1))
        count = self.count()
        return self._over_samples(total / count.clamp_min(1), count)

    def pool(self, value: Tensor) -> Tensor:
        """Reduce a loss that was computed from `average`s.

        It is multiplied by the mean weight, as a mean of elements is.
        """
        if self.weight is not None:
            return self.finish(value * self.mass())
        return self._over_samples(value, self.count() if self.per_sample else value)

    def scale(self, result: Tensor) -> Tensor:
        """Apply a weight that was given as a number."""
        return result if self.factor == 1 else result * self.factor

    def _over_samples(self, values: Tensor, count: Tensor) -> Tensor:
        if self.reduction == "sample_mean":
            values = values.sum() / count.sign().sum().clamp_min(1)
        return self.scale(values)

    def _sum(self, values: Tensor) -> Tensor:
        return sample_sums(values) if self.per_sample else values.sum()


def select(
    like: Tensor,
    mask: Tensor | None,
    weight: Weight,
    reduction: str,
    *,
    valid: Tensor | None = None,
    pooled: bool = False,
) -> Selection:
    """Check the arguments that all losses share against `like`, an upcast input.

    Args:
        like: The input that `mask` and `weight` broadcast to.
        mask: The caller's mask.
        weight: The caller's weight.
        reduction: The caller's reduction.
        valid: The loss's own validity, as ones and zeros, which `mask` narrows.
        pooled: Whether the loss is other than a mean of elements, and so has no sum.
    """
    check_reduction(reduction, pooled)
    check_weight(weight)
    if mask is not None:
        check_mask(mask)
        chosen = broadcast("mask", mask.to(like.dtype), like.shape)
        valid = chosen if valid is None else valid * chosen
    if isinstance(weight, Tensor):
        weight = broadcast("weight", cast(weight, like.dtype), like.shape)
        return Selection(like, valid, weight, 1.0, reduction)
    factor = 1.0 if weight is None else float(weight)
    if reduction == "weighted_mean" and factor != 0:
        factor = 1.0
    return Selection(like, valid, None, factor, reduction)


def residual_loss(
    formula: Callable[[Tensor], Tensor],
    pred: Tensor,
    target: Tensor,
    mask: Tensor | None,
    weight: Weight,
    reduction: str,
) -> Tensor:
    """Reduce `formula(pred - target)`, for a formula that is 0 at 0."""
    pred, target = matched(pred=pred, target=target)
    selection = select(pred, mask, weight, reduction)
    return selection.reduce(formula(selection.keep(pred - target)))

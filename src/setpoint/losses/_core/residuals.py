"""Losses that are a function of `pred - target` and are 0 where that is."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from setpoint.losses._core.arguments import Weight, matched
from setpoint.losses._core.execution import is_plain_eager
from setpoint.losses._core.fusing import fast_path
from setpoint.losses._core.masks import keep_
from setpoint.losses._core.selection import Selection, select

# Below this many elements, a fused kernel saves less than it costs to enter.
FUSE_FROM = 16_384


class Formula(NamedTuple):
    """A loss of each residual.

    Attributes:
        plain: Residuals to losses. Both the loss and its derivative are 0 at 0.
        fused: Residuals, which it may overwrite, to losses and their derivatives.
    """

    plain: Callable[..., Tensor]
    fused: Callable[..., tuple[Tensor, Tensor]]


def residual_loss(
    formula: Formula,
    pred: Tensor,
    target: Tensor,
    mask: Tensor | None,
    weight: Weight,
    reduction: str,
    **options: Any,
) -> Tensor:
    """Check the arguments, then `reduce_residuals`."""
    pred, target = matched(pred=pred, target=target)
    selection = select(pred, mask, weight, reduction)
    return reduce_residuals(formula, selection, pred, target, **options)


def reduce_residuals(
    formula: Formula,
    selection: Selection,
    pred: Tensor,
    target: Tensor,
    *extras: Tensor,
    **options: Any,
) -> Tensor:
    """Reduce `formula(pred - target, *extras, **options)` over the selection."""
    if selection.reduction == "none" or is_small(pred):
        return selection.reduce(formula.plain(selection.keep(pred - target), *extras, **options))
    return selection.finish(residual_total(formula, selection, pred, target, *extras, **options))


def residual_total(
    formula: Formula,
    selection: Selection,
    pred: Tensor,
    target: Tensor,
    *extras: Tensor,
    **options: Any,
) -> Tensor:
    """The selection's `total` of the formula."""
    return fast_path(_plain, _fused, selection, pred, target, *extras, formula=formula, **options)


def is_small(pred: Tensor) -> bool:
    # When compiling, a test of the size would be one more reason to compile again.
    return is_plain_eager() and pred.numel() < FUSE_FROM


def _plain(
    selection: Selection,
    pred: Tensor,
    target: Tensor,
    *extras: Tensor,
    formula: Formula,
    **options: Any,
) -> Tensor:
    return selection.total(formula.plain(selection.keep(pred - target), *extras, **options))


def _fused(
    selection: Selection,
    pred: Tensor,
    target: Tensor,
    *extras: Tensor,
    formula: Formula,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    losses, slope = formula.fused(keep_(pred - target, selection.valid), *extras, **options)
    if selection.weight is not None:
        losses.mul_(selection.weight)
        slope.mul_(selection.weight)
    return selection.sum(losses), slope

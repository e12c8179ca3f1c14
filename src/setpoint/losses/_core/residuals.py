"""Losses that are a function of `pred - target` and are 0 where that is."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from setpoint.losses._core.arguments import Weight, matched
from setpoint.losses._core.execution import is_plain_eager
from setpoint.losses._core.fusing import Fused, fast_path
from setpoint.losses._core.masks import keep_
from setpoint.losses._core.selection import Selection, select

# Below this many elements, a fused kernel saves less than it costs to enter.
FUSE_FROM = 16_384


class Formula(NamedTuple):
    """A loss of each residual.

    Attributes:
        plain: Residuals to losses. Both the loss and its derivative are 0 at 0.
        fused: Residuals, which it may overwrite, to losses, their derivatives, and perhaps a
            number that multiplies those. A loss has this twin only where
            `benchmarks/losses/twins.py` shows it 1.5 times as fast as `plain`.
        is_short: Whether `plain` has so few operations that it is the faster on small inputs.
    """

    plain: Callable[..., Tensor]
    fused: Fused | None = None
    is_short: bool = True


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
    if selection.reduction == "none":
        return selection.reduce(formula.plain(selection.keep(pred - target), *extras, **options))
    return selection.collect(
        _totals(formula, selection, pred, target, *extras, divided=True, **options)
    )


def residual_total(
    formula: Formula, selection: Selection, pred: Tensor, target: Tensor, **options: Any
) -> Tensor:
    """The selection's `total` of the formula."""
    return _totals(formula, selection, pred, target, divided=False, **options)


def _totals(
    formula: Formula, selection: Selection, pred: Tensor, *others: Tensor, **options: Any
) -> Tensor:
    if formula.fused is None or _is_small(pred, formula):
        return _plain(selection, pred, *others, formula=formula, **options)
    return fast_path(_plain, _fused, selection, pred, *others, formula=formula, **options)


def _is_small(pred: Tensor, formula: Formula) -> bool:
    # When compiling, a test of the size would be one more reason to compile again.
    return formula.is_short and is_plain_eager() and pred.numel() < FUSE_FROM


def _plain(
    selection: Selection,
    pred: Tensor,
    target: Tensor,
    *extras: Tensor,
    formula: Formula,
    divided: bool,
    **options: Any,
) -> Tensor:
    losses = selection.weighted(formula.plain(selection.keep(pred - target), *extras, **options))
    return selection.quotient(losses)[0] if divided else selection.sum(losses)


def _fused(
    selection: Selection,
    pred: Tensor,
    target: Tensor,
    *extras: Tensor,
    formula: Formula,
    divided: bool,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor | float]:
    assert formula.fused is not None
    residuals = keep_(pred - target, selection.valid)
    losses, slope, *factor = formula.fused(residuals, *extras, **options)
    if selection.weight is not None:
        losses.mul_(selection.weight)
        slope.mul_(selection.weight)
    result, divisor = selection.quotient(losses) if divided else (selection.sum(losses), 1)
    return result, slope, divisor / factor[0] if factor else divisor

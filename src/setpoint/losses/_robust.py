"""Smooth losses that are quadratic near 0 and discount outliers.

Each formula is arranged neither to cancel nor to overflow, so that the value and the gradient
keep their precision from the smallest errors to the largest.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from setpoint._validate import positive_number
from setpoint.losses._core.arguments import Reduction, Weight, matched
from setpoint.losses._core.fusing import Fused, fast_path
from setpoint.losses._core.masks import keep, keep_
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, select
from setpoint.losses.safe import straight_through

# Beyond this, log(cosh(x)) is a straight line even in float64.
_STRAIGHT_FROM = 20.0
# This many scales away, `1 + z^2` is `z^2` even in float64, and float32 can still hold it.
_FAR = 1e18


def _robust_loss(
    formula: Callable[..., Tensor], fused: Fused | None, *arguments: Any, **options: float
) -> Tensor:
    """Reduce `formula(pred - target, **options)`. `fused` also gives its slope, in place."""
    pred, target, mask, weight, reduction = arguments
    options = {name: positive_number(value, name) for name, value in options.items()}
    pred, target = matched(pred=pred, target=target)
    selection = select(pred, mask, weight, reduction)

    def plain(selection: Selection, pred: Tensor, target: Tensor) -> Tensor:
        return formula(selection.keep(pred - target), **options)

    if fused is None:
        return selection.reduce(plain(selection, pred, target))

    def with_slope(selection: Selection, pred: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        return fused(keep_(pred - target, selection.valid), **options)

    return selection.reduce(fast_path(plain, with_slope, selection, pred, target))


def _charbonnier(residuals: Tensor, scale: float) -> Tensor:
    return residuals * (residuals / (residuals.hypot(residuals.new_full((), scale)) + scale))


def _log_cosh(residuals: Tensor) -> Tensor:
    # `cosh^2 = 1 + sinh^2`, which keeps the digits of a small error.
    sizes = residuals.abs()
    is_near = sizes < _STRAIGHT_FROM
    near = keep(residuals, is_near).sinh().square().log1p() / 2
    return near + keep(sizes - math.log(2), ~is_near)


def _log_cosh_fused(residuals: Tensor) -> tuple[Tensor, Tensor]:
    near = residuals.clamp(-_STRAIGHT_FROM, _STRAIGHT_FROM)
    beyond = residuals.sub_(near).abs_()
    logs = near.sinh_().square().log1p_()
    losses = beyond.add_(logs, alpha=0.5)
    # The slope is sinh over cosh, and `logs` is twice the logarithm of cosh.
    return losses, near.mul_(logs.mul_(-0.5 * math.log2(math.e)).exp2_())


def _cauchy(residuals: Tensor, scale: float) -> Tensor:
    # `1 + z^2` is the square of `1 + charbonnier(z)`, which cannot overflow.
    return 2 * _charbonnier(residuals / (math.sqrt(2) * scale), 1.0).log1p()


def _cauchy_fused(residuals: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    sizes = residuals.abs().div_(math.sqrt(2) * scale)
    # log1p(z^2) near by, and twice log1p(z) where the square would overflow.
    is_far = (sizes - _FAR).clamp_(0, 1)
    logs = sizes.mul_(sizes.lerp(sizes.new_ones(()), is_far)).log1p_()
    # The slope is `2 / (r + 2 scale^2 / r)`.
    divisors = residuals.addcdiv_(residuals.new_full((), 2 * scale**2), residuals)
    return logs.addcmul_(logs, is_far), torch.div(2, divisors, out=divisors)


def _welsch(residuals: Tensor, scale: float) -> Tensor:
    exponents = residuals * residuals * (-0.5 / scale**2)
    # The two differ by a constant. The gradient of `expm1` would cancel for large errors.
    return -straight_through(exponents.detach().expm1(), exponents.exp())


def _geman_mcclure(residuals: Tensor, scale: float) -> Tensor:
    squares = (residuals / scale).clamp(-_FAR, _FAR).square()
    shifted = -8 / (squares + 4)  # the loss less 2, whose gradient does not cancel
    return straight_through(-0.25 * squares * shifted, shifted)


def _geman_mcclure_fused(residuals: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    near = residuals.div_(scale).clamp_(-_FAR, _FAR)
    squares = near.square()
    divisors = (squares + 4).mul_(0.5)
    return squares.div_(divisors), near.mul_(4 / scale).div_(divisors).div_(divisors)


def charbonnier_loss(
    pred: Tensor,
    target: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`sqrt((pred - target)^2 + scale^2) - scale`. kornia has `scale=1`, and restoration 1e-3."""
    return _robust_loss(_charbonnier, None, pred, target, mask, weight, reduction, scale=scale)


def log_cosh_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`log(cosh(pred - target))`, without overflow."""
    return _robust_loss(_log_cosh, _log_cosh_fused, pred, target, mask, weight, reduction)


def cauchy_loss(
    pred: Tensor,
    target: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`log(1 + z^2 / 2)` with `z = (pred - target) / scale`, as in kornia."""
    return _robust_loss(_cauchy, _cauchy_fused, pred, target, mask, weight, reduction, scale=scale)


def welsch_loss(
    pred: Tensor,
    target: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`1 - exp(-z^2 / 2)` with `z = (pred - target) / scale`, as in kornia."""
    return _robust_loss(_welsch, None, pred, target, mask, weight, reduction, scale=scale)


def geman_mcclure_loss(
    pred: Tensor,
    target: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`2 z^2 / (z^2 + 4)` with `z = (pred - target) / scale`, as in kornia."""
    return _robust_loss(
        _geman_mcclure, _geman_mcclure_fused, pred, target, mask, weight, reduction, scale=scale
    )


class CharbonnierLoss(Loss, function=charbonnier_loss): ...


class LogCoshLoss(Loss, function=log_cosh_loss): ...


class CauchyLoss(Loss, function=cauchy_loss): ...


class WelschLoss(Loss, function=welsch_loss): ...


class GemanMcClureLoss(Loss, function=geman_mcclure_loss): ...

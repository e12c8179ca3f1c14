"""Smooth losses that are quadratic near 0 and discount outliers.

Each formula is arranged neither to cancel nor to overflow, so that the value and the gradient
keep their precision from the smallest errors to the largest.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from setpoint._validate import positive_number
from setpoint.losses._core.arguments import Reduction, Weight
from setpoint.losses._core.execution import exp_
from setpoint.losses._core.masks import keep_above
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.residuals import Formula, residual_loss

# Beyond this, log(cosh(x)) is a straight line even in float64.
_STRAIGHT_FROM = 20.0
# This many scales away, `1 + z^2` is `z^2` even in float64, and float32 can still hold it.
_FAR = 1e18


def _with_gradient_of(value: Tensor, shifted: Tensor) -> Tensor:
    """`value`, differentiated as `shifted`, which differs by a constant and does not cancel."""
    return value.detach() + (shifted - shifted.detach())


def _charbonnier(residuals: Tensor, scale: float) -> Tensor:
    near = functional.hardtanh(residuals / scale, -_FAR, _FAR)
    return residuals * (near / ((near.square() + 1).sqrt() + 1))


def _charbonnier_fused(residuals: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    near = (residuals / scale).clamp_(-_FAR, _FAR)
    roots = near.square().add_(1).sqrt_()
    slope = near.div_(roots)
    # z / (root + 1), from z / root.
    return residuals.mul_(slope).div_(roots.reciprocal_().add_(1)), slope


def _log_cosh(residuals: Tensor) -> Tensor:
    # Not `clamp`, whose slope at its very edge differs between versions of torch.
    near = residuals.masked_fill(residuals.abs() > _STRAIGHT_FROM, _STRAIGHT_FROM)
    beyond = functional.softshrink(residuals, _STRAIGHT_FROM).abs()
    return torch.add(beyond, near.sinh().square().log1p(), alpha=0.5)


def _log_cosh_fused(residuals: Tensor) -> tuple[Tensor, Tensor]:
    near = residuals.clamp(-_STRAIGHT_FROM, _STRAIGHT_FROM)
    beyond = residuals.sub_(near).abs_()
    logs = near.sinh_().square().log1p_()
    losses = beyond.add_(logs, alpha=0.5)
    # tanh is sinh over cosh, and `logs` is twice the logarithm of cosh.
    return losses, near.mul_(logs.mul_(-0.5 * math.log2(math.e)).exp2_())


def _cauchy(residuals: Tensor, scale: float) -> Tensor:
    z = residuals / (math.sqrt(2) * scale)
    beyond = (z.abs().clamp_min(_FAR) / _FAR).log()
    return torch.add(functional.hardtanh(z, -_FAR, _FAR).square().log1p(), beyond, alpha=2)


def _cauchy_fused(residuals: Tensor, scale: float) -> tuple[Tensor, Tensor, float]:
    sizes = residuals.abs().div_(-math.sqrt(2) * scale)
    # log1p(z^2) near by, and twice log1p(z) where the square would overflow.
    logs = functional.threshold(sizes, -_FAR, -1).mul_(sizes).log1p_()
    losses = keep_above(logs, sizes, -_FAR).lerp_(logs, 2.0)
    return (
        losses,
        residuals.addcdiv_(residuals.new_full((), 2 * scale**2), residuals).reciprocal_(),
        2,
    )


def _welsch(residuals: Tensor, scale: float) -> Tensor:
    exponents = functional.hardtanh(residuals / scale, -_FAR, _FAR).square() * -0.5
    return -_with_gradient_of(exponents.expm1(), exponents.exp())


def _welsch_fused(residuals: Tensor, scale: float) -> tuple[Tensor, Tensor, float]:
    exponents = residuals.square().mul_(-0.5 / scale**2)
    losses = exponents.expm1().neg_()
    return losses, residuals.mul_(exp_(exponents)), 1 / scale**2


def _geman_mcclure(residuals: Tensor, scale: float) -> Tensor:
    squares = functional.hardtanh(residuals / scale, -_FAR, _FAR).square()
    shifted = -8 / (squares + 4)
    return _with_gradient_of(-0.25 * squares * shifted, shifted)


def _geman_mcclure_fused(residuals: Tensor, scale: float) -> tuple[Tensor, Tensor, float]:
    near = residuals.div_(scale).clamp_(-_FAR, _FAR)
    squares = near.square()
    divisors = (squares + 4).mul_(0.5)
    return squares.div_(divisors), near.div_(divisors).div_(divisors), 4 / scale


_CHARBONNIER = Formula(_charbonnier, _charbonnier_fused, is_short=False)
_LOG_COSH = Formula(_log_cosh, _log_cosh_fused, is_short=False)
_CAUCHY = Formula(_cauchy, _cauchy_fused, is_short=False)
_WELSCH = Formula(_welsch, _welsch_fused, is_short=False)
_GEMAN_MCCLURE = Formula(_geman_mcclure, _geman_mcclure_fused, is_short=False)


def charbonnier_loss(
    pred: Tensor,
    target: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """A smooth absolute error, `sqrt((pred - target)^2 + scale^2) - scale`.

    The default matches kornia; image restoration usually sets `scale=1e-3`. The other arguments
    are those of `mse_loss`.
    """
    scale = positive_number(scale, "scale")
    return residual_loss(_CHARBONNIER, pred, target, mask, weight, reduction, scale=scale)


def log_cosh_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`log(cosh(pred - target))`, without overflow. The arguments are those of `mse_loss`."""
    return residual_loss(_LOG_COSH, pred, target, mask, weight, reduction)


def cauchy_loss(
    pred: Tensor,
    target: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`log(1 + z^2 / 2)` with `z = (pred - target) / scale`.

    The default matches kornia. The other arguments are those of `mse_loss`.
    """
    scale = positive_number(scale, "scale")
    return residual_loss(_CAUCHY, pred, target, mask, weight, reduction, scale=scale)


def welsch_loss(
    pred: Tensor,
    target: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`1 - exp(-z^2 / 2)` with `z = (pred - target) / scale`.

    The default matches kornia. The other arguments are those of `mse_loss`.
    """
    scale = positive_number(scale, "scale")
    return residual_loss(_WELSCH, pred, target, mask, weight, reduction, scale=scale)


def geman_mcclure_loss(
    pred: Tensor,
    target: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`2 z^2 / (z^2 + 4)` with `z = (pred - target) / scale`.

    The default matches kornia. The other arguments are those of `mse_loss`.
    """
    scale = positive_number(scale, "scale")
    return residual_loss(_GEMAN_MCCLURE, pred, target, mask, weight, reduction, scale=scale)


class _ScaledLoss(Loss):
    def __init__(
        self, *, scale: float = 1.0, weight: Weight = None, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        self._hold(scale=positive_number(scale, "scale"))


class CharbonnierLoss(_ScaledLoss):
    """`charbonnier_loss` as a module."""

    function = staticmethod(charbonnier_loss)


class LogCoshLoss(Loss):
    """`log_cosh_loss` as a module."""

    function = staticmethod(log_cosh_loss)


class CauchyLoss(_ScaledLoss):
    """`cauchy_loss` as a module."""

    function = staticmethod(cauchy_loss)


class WelschLoss(_ScaledLoss):
    """`welsch_loss` as a module."""

    function = staticmethod(welsch_loss)


class GemanMcClureLoss(_ScaledLoss):
    """`geman_mcclure_loss` as a module."""

    function = staticmethod(geman_mcclure_loss)

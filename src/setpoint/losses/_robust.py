"""Smooth losses that are quadratic near 0 and discount outliers.

Each formula is arranged not to cancel, so that small errors keep their precision and no loss is
negative.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from setpoint.losses._core.arguments import Reduction, Weight, check_positive
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.residuals import Formula, residual_loss

# Beyond this, log(cosh(x)) is a straight line even in float64.
_STRAIGHT_FROM = 20.0


def _charbonnier(residuals: Tensor, scale: float) -> Tensor:
    squares = residuals.square()
    return squares / ((squares + scale**2).sqrt() + scale)


def _charbonnier_fused(residuals: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    squares = residuals.square()
    roots = (squares + scale**2).sqrt_()
    slope = residuals.div_(roots)
    return squares.div_(roots.add_(scale)), slope


def _log_cosh(residuals: Tensor) -> Tensor:
    # Unlike `abs`, this keeps the curvature at 0.
    sizes = residuals * torch.ones_like(residuals).copysign(residuals.detach())
    e = functional.hardtanh(sizes, -_STRAIGHT_FROM, _STRAIGHT_FROM).expm1()
    # Adding the excess over the clamp would give a slope of 1 + tanh - 1, which cancels near 0.
    return torch.where(sizes < _STRAIGHT_FROM, (e * e / (2 * e + 2)).log1p(), sizes - math.log(2))


def _log_cosh_fused(residuals: Tensor) -> tuple[Tensor, Tensor]:
    sizes = residuals.abs()
    inner = sizes.clamp_max(_STRAIGHT_FROM)
    sizes.sub_(inner)
    # With e = expm1(x) and h = e / (e + 1): cosh(x) - 1 = e h / 2 and sinh(x) = (e + h) / 2.
    e = inner.expm1_()
    h = e + 1
    torch.div(e, h, out=h)
    slope = residuals.sign_().mul_(e + h)
    excess = e.mul_(h)
    slope.div_(torch.add(excess, 2, out=h))
    return sizes.add_(excess.mul_(0.5).log1p_()), slope


def _cauchy(residuals: Tensor, scale: float) -> Tensor:
    return (residuals.square() * (0.5 / scale**2)).log1p()


def _cauchy_fused(residuals: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    squares = residuals.square()
    slope = residuals.mul_(2).div_(squares + 2 * scale**2)
    return squares.mul_(0.5 / scale**2).log1p_(), slope


def _welsch(residuals: Tensor, scale: float) -> Tensor:
    return -(residuals.square() * (-0.5 / scale**2)).expm1()


def _welsch_fused(residuals: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    losses = residuals.square().mul_(-0.5 / scale**2).expm1_().neg_()
    return losses, residuals.mul_((1 - losses).div_(scale**2))


def _geman_mcclure(residuals: Tensor, scale: float) -> Tensor:
    squares = residuals.square()
    return 2 * squares / (squares + 4 * scale**2)


def _geman_mcclure_fused(residuals: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    squares = residuals.square()
    divisors = (squares + 4 * scale**2).mul_(0.5)
    return squares.div_(divisors), residuals.div_(divisors).div_(divisors).mul_(4 * scale**2)


_CHARBONNIER = Formula(_charbonnier, _charbonnier_fused)
_LOG_COSH = Formula(_log_cosh, _log_cosh_fused)
_CAUCHY = Formula(_cauchy, _cauchy_fused)
_WELSCH = Formula(_welsch, _welsch_fused)
_GEMAN_MCCLURE = Formula(_geman_mcclure, _geman_mcclure_fused)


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
    check_positive("scale", scale)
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
    check_positive("scale", scale)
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
    check_positive("scale", scale)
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
    check_positive("scale", scale)
    return residual_loss(_GEMAN_MCCLURE, pred, target, mask, weight, reduction, scale=scale)


class _ScaledLoss(Loss):
    def __init__(
        self, *, scale: float = 1.0, weight: Weight = None, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        check_positive("scale", scale)
        self._hold(scale=scale)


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

"""Squared and absolute error."""

import torch
from torch import Tensor

from setpoint.losses._arguments import Reduction, Weight
from setpoint.losses._module import Loss
from setpoint.losses._selection import residual_loss


def mse_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Squared error, `(pred - target)^2`."""
    return residual_loss(torch.square, pred, target, mask, weight, reduction)


def l1_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Absolute error, `abs(pred - target)`."""
    return residual_loss(torch.abs, pred, target, mask, weight, reduction)


class MSELoss(Loss):
    """`mse_loss` as a module."""

    function = staticmethod(mse_loss)


class L1Loss(Loss):
    """`l1_loss` as a module."""

    function = staticmethod(l1_loss)

"""Masked regression and image losses, parameter penalties and safe operations."""

from setpoint.losses import safe
from setpoint.losses._penalties import l1_penalty, l2_penalty
from setpoint.losses._pointwise import PointwiseLoss, pointwise
from setpoint.losses._pooling import pooling_factors
from setpoint.losses._regression import L1Loss, MSELoss, l1_loss, mse_loss

__all__ = [
    "L1Loss",
    "MSELoss",
    "PointwiseLoss",
    "l1_loss",
    "l1_penalty",
    "l2_penalty",
    "mse_loss",
    "pointwise",
    "pooling_factors",
    "safe",
]

"""Masked regression and image losses, parameter penalties and safe operations."""

from setpoint.losses import safe
from setpoint.losses._penalties import L1Penalty, L2Penalty, l1_penalty, l2_penalty
from setpoint.losses._pointwise import PointwiseLoss, pointwise
from setpoint.losses._pooling import pooling_factors
from setpoint.losses._regression import (
    HuberLoss,
    L1Loss,
    MSELoss,
    QuantileLoss,
    RMSELoss,
    huber_loss,
    l1_loss,
    mse_loss,
    quantile_loss,
    rmse_loss,
)
from setpoint.losses._robust import (
    CauchyLoss,
    CharbonnierLoss,
    GemanMcClureLoss,
    LogCoshLoss,
    WelschLoss,
    cauchy_loss,
    charbonnier_loss,
    geman_mcclure_loss,
    log_cosh_loss,
    welsch_loss,
)
from setpoint.losses._ssim import MSSSIMLoss, SSIMLoss, ms_ssim_loss, ssim_loss
from setpoint.losses._variation import TotalVariation, total_variation

__all__ = [
    "CauchyLoss",
    "CharbonnierLoss",
    "GemanMcClureLoss",
    "HuberLoss",
    "L1Loss",
    "L1Penalty",
    "L2Penalty",
    "LogCoshLoss",
    "MSELoss",
    "MSSSIMLoss",
    "PointwiseLoss",
    "QuantileLoss",
    "RMSELoss",
    "SSIMLoss",
    "TotalVariation",
    "WelschLoss",
    "cauchy_loss",
    "charbonnier_loss",
    "geman_mcclure_loss",
    "huber_loss",
    "l1_loss",
    "l1_penalty",
    "l2_penalty",
    "log_cosh_loss",
    "ms_ssim_loss",
    "mse_loss",
    "pointwise",
    "pooling_factors",
    "quantile_loss",
    "rmse_loss",
    "safe",
    "ssim_loss",
    "total_variation",
    "welsch_loss",
]

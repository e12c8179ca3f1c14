"""Masked losses for values, classes, vectors and images; penalties; and safe operations."""

from setpoint.losses import safe
from setpoint.losses._classification import CrossEntropyLoss, FocalLoss, cross_entropy, focal_loss
from setpoint.losses._dice import DiceLoss, dice_loss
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
from setpoint.losses._ssim.losses import MSSSIMLoss, SSIMLoss, ms_ssim_loss, ssim_loss
from setpoint.losses._variation import TotalVariation, total_variation
from setpoint.losses._vectors import (
    AngularLoss,
    ConfidenceLoss,
    DistanceLoss,
    angular_loss,
    confidence_loss,
    distance_loss,
)

__all__ = [
    "AngularLoss",
    "CauchyLoss",
    "CharbonnierLoss",
    "ConfidenceLoss",
    "CrossEntropyLoss",
    "DiceLoss",
    "DistanceLoss",
    "FocalLoss",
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
    "angular_loss",
    "cauchy_loss",
    "charbonnier_loss",
    "confidence_loss",
    "cross_entropy",
    "dice_loss",
    "distance_loss",
    "focal_loss",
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

"""Depth losses, alignment and metrics. A pixel counts where the target is finite and positive."""

from setpoint.depth._metrics import metrics
from setpoint.depth._pixels import valid
from setpoint.depth._pointwise import (
    InverseDepthLoss,
    L1Loss,
    L2Loss,
    RelativeLoss,
    inverse_depth_loss,
    l1_loss,
    l2_loss,
    relative_loss,
)
from setpoint.depth._silog import SILogLoss, silog_loss
from setpoint.depth._smoothness import SmoothnessLoss, smoothness_loss

__all__ = [
    "InverseDepthLoss",
    "L1Loss",
    "L2Loss",
    "RelativeLoss",
    "SILogLoss",
    "SmoothnessLoss",
    "inverse_depth_loss",
    "l1_loss",
    "l2_loss",
    "metrics",
    "relative_loss",
    "silog_loss",
    "smoothness_loss",
    "valid",
]

"""Depth losses, alignment and metrics. A pixel counts where the target is finite and positive."""

from setpoint.depth._alignment import align
from setpoint.depth._invariant import (
    GradientMatchingLoss,
    PearsonLoss,
    ScaleShiftInvariantLoss,
    gradient_matching_loss,
    pearson_loss,
    scale_shift_invariant_loss,
)
from setpoint.depth._metrics import metrics
from setpoint.depth._normals import NormalLoss, normal_loss
from setpoint.depth._photometric import PhotometricLoss, photometric_loss
from setpoint.depth._pixels import valid
from setpoint.depth._pointwise import (
    BerHuLoss,
    ConfidenceLoss,
    InverseDepthLoss,
    L1Loss,
    L2Loss,
    RelativeLoss,
    berhu_loss,
    confidence_loss,
    inverse_depth_loss,
    l1_loss,
    l2_loss,
    relative_loss,
)
from setpoint.depth._silog import SILogLoss, silog_loss
from setpoint.depth._smoothness import SmoothnessLoss, smoothness_loss

__all__ = [
    "BerHuLoss",
    "ConfidenceLoss",
    "GradientMatchingLoss",
    "InverseDepthLoss",
    "L1Loss",
    "L2Loss",
    "NormalLoss",
    "PearsonLoss",
    "PhotometricLoss",
    "RelativeLoss",
    "SILogLoss",
    "ScaleShiftInvariantLoss",
    "SmoothnessLoss",
    "align",
    "berhu_loss",
    "confidence_loss",
    "gradient_matching_loss",
    "inverse_depth_loss",
    "l1_loss",
    "l2_loss",
    "metrics",
    "normal_loss",
    "pearson_loss",
    "photometric_loss",
    "relative_loss",
    "scale_shift_invariant_loss",
    "silog_loss",
    "smoothness_loss",
    "valid",
]

"""Depth losses, alignment and metrics. A pixel counts where the target is finite and positive."""

from setpoint.depth._alignment import align as align
from setpoint.depth._invariant import GradientMatchingLoss as GradientMatchingLoss
from setpoint.depth._invariant import PearsonLoss as PearsonLoss
from setpoint.depth._invariant import ScaleShiftInvariantLoss as ScaleShiftInvariantLoss
from setpoint.depth._invariant import gradient_matching_loss as gradient_matching_loss
from setpoint.depth._invariant import pearson_loss as pearson_loss
from setpoint.depth._invariant import scale_shift_invariant_loss as scale_shift_invariant_loss
from setpoint.depth._metrics import metrics as metrics
from setpoint.depth._normals import NormalLoss as NormalLoss
from setpoint.depth._normals import normal_loss as normal_loss
from setpoint.depth._photometric import PhotometricLoss as PhotometricLoss
from setpoint.depth._photometric import photometric_loss as photometric_loss
from setpoint.depth._pixels import valid as valid
from setpoint.depth._pointwise import BerHuLoss as BerHuLoss
from setpoint.depth._pointwise import ConfidenceLoss as ConfidenceLoss
from setpoint.depth._pointwise import InverseDepthLoss as InverseDepthLoss
from setpoint.depth._pointwise import L1Loss as L1Loss
from setpoint.depth._pointwise import L2Loss as L2Loss
from setpoint.depth._pointwise import RelativeLoss as RelativeLoss
from setpoint.depth._pointwise import berhu_loss as berhu_loss
from setpoint.depth._pointwise import confidence_loss as confidence_loss
from setpoint.depth._pointwise import inverse_depth_loss as inverse_depth_loss
from setpoint.depth._pointwise import l1_loss as l1_loss
from setpoint.depth._pointwise import l2_loss as l2_loss
from setpoint.depth._pointwise import relative_loss as relative_loss
from setpoint.depth._silog import SILogLoss as SILogLoss
from setpoint.depth._silog import silog_loss as silog_loss
from setpoint.depth._smoothness import SmoothnessLoss as SmoothnessLoss
from setpoint.depth._smoothness import smoothness_loss as smoothness_loss

__all__ = [name for name in dir() if not name.startswith("_")]

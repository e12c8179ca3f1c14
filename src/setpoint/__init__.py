"""Steer loss weights to targets, compute masked losses, and check your own."""

from setpoint import depth, losses
from setpoint._messages import SetpointWarning
from setpoint.objective import (
    AtLeast,
    AtMost,
    ConstantTarget,
    Hold,
    LinearTrajectoryTarget,
    Objective,
    RelativeTarget,
    Report,
    Target,
    Term,
    TermReport,
    Weight,
)
from setpoint.weighters import FixedLossWeighter, LossWeighter, PDLossWeighter, PLossWeighter

__all__ = [
    "AtLeast",
    "AtMost",
    "ConstantTarget",
    "FixedLossWeighter",
    "Hold",
    "LinearTrajectoryTarget",
    "LossWeighter",
    "Objective",
    "PDLossWeighter",
    "PLossWeighter",
    "RelativeTarget",
    "Report",
    "SetpointWarning",
    "Target",
    "Term",
    "TermReport",
    "Weight",
    "depth",
    "losses",
]

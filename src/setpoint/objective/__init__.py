"""Steer the weights of several losses by feedback."""

from setpoint.objective._balancing import DWA, FAMO, GradNorm, ReLoBRaLo, SoftAdapt, Uncertainty
from setpoint.objective._goals import AtLeast, AtMost, Goal, Hold
from setpoint.objective._objective import Objective
from setpoint.objective._report import Report, TermReport
from setpoint.objective._share import Share
from setpoint.objective._targets import (
    ConstantTarget,
    LinearTrajectoryTarget,
    RelativeTarget,
    Target,
)
from setpoint.objective._term import Term
from setpoint.objective._weight import Weight

__all__ = [
    "DWA",
    "FAMO",
    "AtLeast",
    "AtMost",
    "ConstantTarget",
    "Goal",
    "GradNorm",
    "Hold",
    "LinearTrajectoryTarget",
    "Objective",
    "ReLoBRaLo",
    "RelativeTarget",
    "Report",
    "Share",
    "SoftAdapt",
    "Target",
    "Term",
    "TermReport",
    "Uncertainty",
    "Weight",
]

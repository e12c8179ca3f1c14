"""Steer the weights of several losses by feedback."""

from setpoint.objective._controller import Controller
from setpoint.objective._objective import Objective
from setpoint.objective._term import Term, Terms
from setpoint.objective.report._gradient_view import GradientView, TermGradient
from setpoint.objective.report._report import Report, TermReport
from setpoint.objective.rules._dwa import DWA
from setpoint.objective.rules._famo import FAMO
from setpoint.objective.rules._goals import AtLeast, AtMost, Goal, Hold
from setpoint.objective.rules._gradnorm import GradNorm
from setpoint.objective.rules._relobralo import ReLoBRaLo
from setpoint.objective.rules._rule import Reading, Rule
from setpoint.objective.rules._share import Share
from setpoint.objective.rules._softadapt import SoftAdapt
from setpoint.objective.rules._tune import Tune
from setpoint.objective.rules._uncertainty import Uncertainty
from setpoint.objective.rules._weight import Weight
from setpoint.objective.targets._target import (
    ConstantTarget,
    LinearTrajectoryTarget,
    RelativeTarget,
    Target,
)

__all__ = [
    "DWA",
    "FAMO",
    "AtLeast",
    "AtMost",
    "ConstantTarget",
    "Controller",
    "Goal",
    "GradNorm",
    "GradientView",
    "Hold",
    "LinearTrajectoryTarget",
    "Objective",
    "ReLoBRaLo",
    "Reading",
    "RelativeTarget",
    "Report",
    "Rule",
    "Share",
    "SoftAdapt",
    "Target",
    "Term",
    "TermGradient",
    "TermReport",
    "Terms",
    "Tune",
    "Uncertainty",
    "Weight",
]

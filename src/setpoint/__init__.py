"""Steer loss weights to targets, compute masked losses, and check your own."""

import importlib
from typing import TYPE_CHECKING

from setpoint import depth, losses
from setpoint._messages import SetpointWarning
from setpoint.objective import (
    DWA,
    FAMO,
    AtLeast,
    AtMost,
    ConstantTarget,
    Controller,
    GradientView,
    GradNorm,
    Hold,
    LinearTrajectoryTarget,
    Objective,
    Reading,
    RelativeTarget,
    ReLoBRaLo,
    Report,
    Rule,
    Share,
    SoftAdapt,
    Target,
    Term,
    TermGradient,
    TermReport,
    Tune,
    Uncertainty,
    Weight,
)
from setpoint.weighters import FixedLossWeighter, LossWeighter, PDLossWeighter, PLossWeighter

__version__ = "0.4.0"

if TYPE_CHECKING:
    from setpoint import checks as checks
    from setpoint.checks import CheckReport, Finding, Skipped, check, compare
else:
    # The checker is loaded on first use, so that training does not depend on it.
    _CHECKER_NAMES = ("CheckReport", "Finding", "Skipped", "check", "checks", "compare")

    def __getattr__(name: str) -> object:
        if name not in _CHECKER_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        checks = importlib.import_module("setpoint.checks")
        return checks if name == "checks" else getattr(checks, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_CHECKER_NAMES})


__all__ = [
    "DWA",
    "FAMO",
    "AtLeast",
    "AtMost",
    "CheckReport",
    "ConstantTarget",
    "Controller",
    "Finding",
    "FixedLossWeighter",
    "GradNorm",
    "GradientView",
    "Hold",
    "LinearTrajectoryTarget",
    "LossWeighter",
    "Objective",
    "PDLossWeighter",
    "PLossWeighter",
    "ReLoBRaLo",
    "Reading",
    "RelativeTarget",
    "Report",
    "Rule",
    "SetpointWarning",
    "Share",
    "Skipped",
    "SoftAdapt",
    "Target",
    "Term",
    "TermGradient",
    "TermReport",
    "Tune",
    "Uncertainty",
    "Weight",
    "check",
    "compare",
    "depth",
    "losses",
]

"""Published rules that balance a group of terms against one another."""

from setpoint.objective._balancing._dwa import DWA
from setpoint.objective._balancing._famo import FAMO
from setpoint.objective._balancing._gradnorm import GradNorm
from setpoint.objective._balancing._relobralo import ReLoBRaLo
from setpoint.objective._balancing._softadapt import SoftAdapt
from setpoint.objective._balancing._uncertainty import Uncertainty

__all__ = ["DWA", "FAMO", "GradNorm", "ReLoBRaLo", "SoftAdapt", "Uncertainty"]

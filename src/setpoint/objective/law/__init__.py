"""The control law, over one array of goals. docs/control-law.md gives it as equations."""

from setpoint.objective.law._constants import CONTROLLER, Constants
from setpoint.objective.law._law import VERSION, Law
from setpoint.objective.law._signals import Observation
from setpoint.objective.law._yardstick import is_measuring_step

__all__ = ["CONTROLLER", "VERSION", "Constants", "Law", "Observation", "is_measuring_step"]

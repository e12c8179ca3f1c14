"""The control law: a filter, a pace, an integrator and a limit, over one array of goals."""

from setpoint.objective.law._constants import Constants
from setpoint.objective.law._law import Law
from setpoint.objective.law._signals import Condition, Observation

__all__ = ["Condition", "Constants", "Law", "Observation"]

"""The control law, over one array of goals. docs/control-law.md follows it stage by stage."""

from setpoint.objective.law._constants import STANDALONE, Constants
from setpoint.objective.law._law import Law
from setpoint.objective.law._signals import Condition, Observation

__all__ = ["STANDALONE", "Condition", "Constants", "Law", "Observation"]

"""The control law. docs/control-law.md follows this code step by step."""

from setpoint.objective._old_law._step import update, wait
from setpoint.objective._old_law._variables import Variables, initial_state

__all__ = ["Variables", "initial_state", "update", "wait"]

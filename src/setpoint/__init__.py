"""Steer loss weights to targets, compute masked losses, and check your own."""

from setpoint._messages import SetpointWarning

__all__ = ["SetpointWarning"]

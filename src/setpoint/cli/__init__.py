"""The `setpoint` command."""

from setpoint.cli._main import main

__all__ = ["main"]

"""Find the usual bugs in a custom loss in one call."""

from setpoint.checks._check import check
from setpoint.checks._report import CheckReport, Finding, Skipped

__all__ = ["CheckReport", "Finding", "Skipped", "check"]

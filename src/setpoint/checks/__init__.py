"""Find the usual bugs in a custom loss in one call."""

from setpoint.checks._check import check
from setpoint.checks._report import CheckReport, Finding, Skipped
from setpoint.checks.inputs._stated import as_data, as_mask, as_target

__all__ = ["CheckReport", "Finding", "Skipped", "as_data", "as_mask", "as_target", "check"]

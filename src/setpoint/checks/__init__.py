"""Find the mechanical faults of a custom loss, or compare it with another."""

from setpoint.checks._check import check
from setpoint.checks._compare import compare
from setpoint.checks._report import CheckReport, Finding, Skipped
from setpoint.checks.inputs._roles import as_data, as_mask, as_target

__all__ = ["CheckReport", "Finding", "Skipped", "check", "compare"]
__all__ += ["as_data", "as_mask", "as_target"]

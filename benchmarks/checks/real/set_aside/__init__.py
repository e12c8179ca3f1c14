"""The real bugs that measure the checker. Do not read them, or run them, while changing it."""

from benchmarks.checks.real._bug import bugs_in

BUGS = bugs_in()

"""The real bugs that measure the checker. Do not read them, or run them, while changing it."""

BUGS = []

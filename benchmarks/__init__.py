"""Benchmarks that compare setpoint with its peers. Run them from the repository root."""

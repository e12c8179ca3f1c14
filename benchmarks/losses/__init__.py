"""Time and memory of every loss beside its fastest peer. Run `python -m benchmarks.losses`."""

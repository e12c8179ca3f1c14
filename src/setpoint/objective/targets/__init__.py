"""Targets and schedules, their value at each step, and the approach that `over=` asks for."""

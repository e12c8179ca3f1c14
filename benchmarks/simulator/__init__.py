"""Thousands of tiny training problems at once, on which the control law's constants are fitted."""

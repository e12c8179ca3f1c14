"""The examples that run setpoint beside a hand-written controller, over several seeds."""

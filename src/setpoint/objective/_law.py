"""The control law: a pure function from a goal's state and one measurement to its next state."""

import math

from setpoint.objective._rule import State


def initial_state(weight: float) -> State:
    return (weight, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


def update(
    state: State, value: float, target: float, loss: float, main: float, side: int, limit: float
) -> State:
    weight, age, level, noise, previous, integral, size, scale = state
    gap = value - target
    if gap != gap:
        return state
    scale = abs(target) or max(scale, abs(value))
    if scale == 0:
        return state
    if age == 0:
        level = previous = gap
        size = abs(weight) or 0.1 * (main or 1.0) / max(abs(loss), scale)
        integral = weight
    age += 1
    noise += ((gap - previous) ** 2 / 2 - noise) / min(age, 50)
    calm = 1 / (1 + 5 * math.sqrt(noise) / scale)
    before = level
    level += (gap - level) * 0.5 * calm
    error = 1.5 * math.tanh(math.asinh(level / scale) / 1.5)
    closing = (before - level) * level * 100 > level * level and calm > 0.8
    u = math.asinh(integral / size) + (0 if closing else 0.04 * calm**0.5 * error)
    if u * side < 0:
        u = 0.0
    integral = max(-limit, min(limit, size * math.sinh(u)))
    u += 2 * calm**0.5 * error
    weight = 0.0 if u * side < 0 else max(-limit, min(limit, size * math.sinh(u)))
    if weight and abs(integral) < 1e6 * (main or 1.0) / scale:
        size += 0.01 * (0.2 * abs(integral) - size)
    return (weight, age, level, noise, gap, integral, size, scale)

"""One-parameter problems without noise, whose answers are known, judged at their worst late step.

The main loss is (x - 2)² and the term is x² or x, as in the tests of convergence. They have little
damping, so they keep a search from gains that ring.
"""

from __future__ import annotations

from itertools import product
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from setpoint.objective.law import Constants, Observation

from .loop import Loop

STEPS = 1500
SGD, MOMENTUM, ADAM, QUICK_SGD = range(4)
RATES = np.array([0.05, 0.01, 0.02, 0.25])


class Bowl(NamedTuple):
    side: float
    target: float
    optimizer: int = SGD
    start: float = 0.0
    is_linear: bool = False
    is_blind: bool = False  # the law gets no gradients
    ramp: float = 0.0  # how far above its end the target starts
    period: int = 1  # steps between measurements
    tolerance: float = 0.01


_EACH = (SGD, MOMENTUM, ADAM)
BOWLS = [
    *(Bowl(*goal, o) for goal, o in product([(1, 1.0), (-1, 9.0), (0, 0.25), (0, 9.0)], _EACH)),
    *(Bowl(s, t, start=1.0, is_linear=True) for s, t in product((0, 1), (0.0, -1.0, 1e-9))),
    *(Bowl(1, 1.0, o, start) for o, start in product(_EACH, (2.0, 2 - 1e-4))),
    *(Bowl(1, 1.0, o, start, is_blind=True) for o, start in product(_EACH, (0.0, 2.0))),
    *(Bowl(-1, t, QUICK_SGD, s, is_linear=True) for t, s in product((2.5, 4.0, 8.0), (0.0, 2.0))),
    *(Bowl(1, t, QUICK_SGD, 2.0, is_linear=True) for t in (-3.0, -0.5, 0.1, 0.5)),
    Bowl(0, 1.0, ramp=2.0, tolerance=0.05),
    Bowl(1, 1.0, start=2.0, period=20, tolerance=0.07),
]


@np.errstate(all="ignore")
def shortfalls(constants: Constants, copies: int) -> np.ndarray:
    """Each bowl's miss in tolerances, `copies` times in a row."""
    columns = (np.repeat(column, copies) for column in zip(*BOWLS, strict=True))
    b = SimpleNamespace(**dict(zip(Bowl._fields, columns, strict=True)))
    loop, x, velocity, square, worst = Loop(b.side, constants), b.start, 0.0, 0.0, 0.0
    for step in range(STEPS):
        term, slope = np.where(b.is_linear, x, x * x), np.where(b.is_linear, 1, 2 * x)
        target = b.target + b.ramp * max(1 - step / 1000, 0)
        judged = step >= np.where(b.ramp, 500, STEPS - 60)
        size = np.where(abs(target) < 1e-6, 1, abs(target))
        worst = np.maximum(worst, judged * abs(term - target) / size)

        seen = Observation(np.where(step % b.period, np.nan, term), target, term, (x - 2) ** 2)
        if loop.wants_gradients:
            norms = np.where(b.is_blind, np.nan, [abs(slope), abs(2 * x - 4), x])
            seen = Observation(*seen[:4], *norms)
        gradient = 2 * x - 4 + loop.weights(seen) * slope
        loop.step(seen)

        velocity = 0.9 * velocity + gradient
        square = 0.999 * square + 0.001 * gradient * gradient
        mean, rms = (
            0.1 * velocity / (1 - 0.9 ** (step + 1)),
            np.sqrt(square / (1 - 0.999 ** (step + 1))),
        )
        x = x - RATES[b.optimizer] * np.choose(
            b.optimizer, [gradient, velocity, mean / (rms + 1e-8), gradient]
        )
    return np.nan_to_num(worst / b.tolerance, nan=1e3, posinf=1e3)

"""Follows a noisy, drifting number, and says where it will be a few steps on.

No one gain suits both a clean, fast change and a noisy, slow one. So several level-and-trend
filters (Brown's double exponential smoothing) run side by side, and those that have lately
predicted best decide.
"""

import numpy as np

from setpoint.objective.rules._rule import State

MEMORIES = np.array([0.3, 0.65, 0.85, 0.94, 0.98])  # each filter's discount per observation
LEVEL_LAGS, TREND_GAINS = MEMORIES**2, (1 - MEMORIES) ** 2
ERROR_RATE = 0.05
SHARPNESS = 12  # a filter's vote falls with this power of its error


def begin(observed: float) -> State:
    """Each filter's level, trend per step and mean absolute error: (1, filters)."""
    zeros = np.zeros((1, len(MEMORIES)))
    return {"levels": zeros + observed, "trends": zeros, "errors": zeros}


def observe(filters: State, observed: float, elapsed: float) -> State:
    """The filters after an observation made `elapsed` steps after the one before."""
    surprises = observed - (filters["levels"] + filters["trends"] * elapsed)
    return {
        "levels": observed - LEVEL_LAGS * surprises,
        "trends": filters["trends"] + TREND_GAINS * surprises / elapsed,
        "errors": filters["errors"] + ERROR_RATE * (abs(surprises) - filters["errors"]),
    }


def predict(filters: State, ahead: float) -> float:
    """The number expected `ahead` steps after the last observation."""
    errors = filters["errors"]
    votes = np.where(errors, (errors.min() / errors) ** SHARPNESS, 1.0)
    return float(np.vdot(votes, filters["levels"] + filters["trends"] * ahead) / votes.sum())

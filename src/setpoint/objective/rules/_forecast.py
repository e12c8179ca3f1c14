"""Follows a noisy, drifting number, and says where it will be a few steps on.

No one gain suits both a clean, fast change and a noisy, slow one. So several level-and-trend
filters (Brown's double exponential smoothing) run side by side, and those that have lately
predicted best decide.
"""

from setpoint.objective.rules._rule import State

MEMORIES = (0.3, 0.65, 0.85, 0.94, 0.98)  # each filter's discount per observation
ERROR_RATE = 0.05


def begin(observed: float) -> State:
    """Each filter's level, trend per step and mean absolute error, end to end."""
    return (observed, 0.0, 0.0) * len(MEMORIES)


def observe(filters: State, observed: float, elapsed: float) -> State:
    """The filters after an observation made `elapsed` steps after the one before."""
    updated: list[float] = []
    for memory, level, trend, error in zip(
        MEMORIES, filters[0::3], filters[1::3], filters[2::3], strict=True
    ):
        surprise = observed - (level + trend * elapsed)
        updated += (
            observed - memory**2 * surprise,
            trend + (1 - memory) ** 2 * surprise / elapsed,
            error + ERROR_RATE * (abs(surprise) - error),
        )
    return tuple(updated)


def predict(filters: State, ahead: float) -> float:
    """The number expected `ahead` steps after the last observation."""
    least = min(filters[2::3])
    total = votes = 0.0
    for level, trend, error in zip(filters[0::3], filters[1::3], filters[2::3], strict=True):
        vote = (least / error) ** 12 if error else 1.0
        total += vote * (level + trend * ahead)
        votes += vote
    return total / votes

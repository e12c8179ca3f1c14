"""The gentle approach to a target that a goal's `over=` asks for."""

import numpy as np

from setpoint.objective._layout import Layout, Span
from setpoint.objective.rules._rule import Array

SINCE = 1  # the row of `state` that holds the steps


class Ramp:
    """A path from each first measured value to the target. Arrays are by column.

    It is geometric far from the target and straight near it. A straight line from far above would
    end in a steep fall relative to the value, which takes a spike of weight.

    Attributes:
        state: Where each path begins, and at which step. NaN until it has begun.
    """

    def __init__(self, layout: Layout) -> None:
        self._lengths, self._sides = layout.option("over", 0), layout.option("side", 0)
        self._starts = layout.by_column(layout.starts)
        self.state = np.full((2, layout.columns), np.nan)

    def restore(self, state: Array) -> None:
        self.state = np.where(self._lengths > 0, state, np.nan)

    def notice(self, step: int, values: Array) -> None:
        """Begin the paths whose first value this is."""
        if self._lengths.any():
            is_waiting = np.isnan(self.state[SINCE]) & (step >= self._starts)
            self._begin(is_waiting & np.isfinite(values), step, values)

    def begin_again(self, columns: Span | np.ndarray, step: int, targets: Array) -> None:
        """Lead from the `targets` in force to new ones."""
        chosen = np.zeros(len(targets), bool)
        chosen[columns] = True
        self._begin(chosen & ~np.isnan(self.state[SINCE]), step, targets)

    def targets(self, step: int, final: Array) -> Array:
        """The targets in force at `step`, on their way to `final`."""
        if not (step < self.state[SINCE] + self._lengths).any():
            return final
        origin, since = self.state
        left = 1 - (step - since) / self._lengths  # NaN where there is no path
        is_on_way = (left > 0) & (self._sides * (origin - final) >= 0)
        size = np.where(final == 0, abs(origin), abs(final)) + 1e-150  # both may be 0
        gap = size * np.sinh(np.clip(left, 0, 1) * np.arcsinh((origin - final) / size))
        return np.where(is_on_way, final + gap, final)

    def _begin(self, chosen: np.ndarray, step: int, origins: Array) -> None:
        self.restore(np.where(chosen, [origins, 0 * origins + step], self.state))

"""A run's values, weights and targets in constant memory, for drawing it."""

from typing import Any

import numpy as np

from setpoint.objective.rules._rule import Array

VALUE, WEIGHT, TARGET = range(3)


class History:
    """Means over blocks of steps. The blocks double in length when they run out.

    Attributes:
        columns: The objective's columns that it follows.
        tally: Each block's sums, and then its counts: (2, blocks, 3, columns).
    """

    def __init__(self, columns: np.ndarray, blocks: int, dtype: type) -> None:
        self.columns = columns
        self.tally: Array = np.zeros((2, blocks, 3, len(columns)), dtype)

    def add(self, step: int, rows: Array) -> None:
        """Add the values, weights and targets of `step`, the one after the last: (3, columns)."""
        length = self._block_length(step + 1)
        if length > self._block_length(step):
            merged = self.tally[:, 0::2] + self.tally[:, 1::2]
            self.tally = np.concatenate([merged, np.zeros_like(merged)], axis=1)
        own = rows[:, self.columns]
        is_known = np.isfinite(own)
        self.tally[:, step // length] += np.where(is_known, own, 0.0), is_known

    def blocks(self, steps: int, chosen: Any = slice(None)) -> tuple[Array, Array]:
        """After `steps`, each block's middle step, and its means: (blocks, 3, `chosen`)."""
        length = self._block_length(steps)
        firsts = np.arange(0, steps, length)
        sums, counts = self.tally[:, : len(firsts)][..., chosen].astype(float)
        with np.errstate(invalid="ignore"):
            return (firsts + np.minimum(firsts + length, steps) - 1) / 2, sums / counts

    def _block_length(self, steps: int) -> int:
        return 1 << (max(steps - 1, 0) // self.tally.shape[1]).bit_length()

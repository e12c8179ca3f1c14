"""A run's values, weights and targets, in constant memory."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]

BLOCKS = 256  # the whole run, as means over blocks that double in length when they run out
RECENT = 128  # the last steps, one by one
VALUE, WEIGHT, TARGET = 0, 1, 2
# A full history takes 15 kB for each element, so a larger vector goal gets a short one of 2 kB.
LARGEST_IN_FULL, FEW_BLOCKS, FEW_RECENT = 256, 32, 32


class Series(NamedTuple):
    """One quantity's course at two resolutions. Time is the first axis, and terms the second."""

    steps: Array  # the last steps, one by one
    blocks: Array  # the whole run, as means over its finished blocks
    measured: Array  # on how many steps of the run

    def minus(self, other: "Series") -> "Series":
        measured = np.minimum(self.measured, other.measured)
        return Series(self.steps - other.steps, self.blocks - other.blocks, measured)

    def select(self, slots: NDArray) -> "Series":
        return Series(*(part[..., slots] for part in self))


class History:
    """A row of shape (3, terms) for each step. NaN marks what was not measured.

    Each change takes effect by one assignment, so a Ctrl-C anywhere leaves it usable.
    """

    def __init__(self, terms: int, blocks: int = BLOCKS, recent: int = RECENT) -> None:
        self.steps, self._blocks, self._recent = 0, blocks, recent
        self._ring = np.full((recent, 3, terms), np.nan)
        self._folded = 0, np.zeros((2, blocks, 3, terms))  # a step, and the tally up to it

    def append(self, values: ArrayLike, weights: ArrayLike, targets: ArrayLike) -> None:
        ring, index = self._ring, self.steps % self._recent
        if not index:
            self._folded = self.steps, self.tally
        ring[index, VALUE], ring[index, WEIGHT], ring[index, TARGET] = values, weights, targets
        self.steps += 1

    def restore(self, steps: int, tally: ArrayLike, latest: ArrayLike) -> None:
        """Go on from an earlier history's `steps`, `tally` and `latest`."""
        self._ring = np.roll(np.asarray(latest, float), steps, axis=0)
        self.steps, self._folded = steps, (steps, np.asarray(tally, float).copy())

    @property
    def block_length(self) -> int:
        return block_length(self.steps, self._blocks)

    @property
    def latest(self) -> Array:
        """The last rows, oldest first, and NaN before the run began: (recent, 3, terms)."""
        return np.roll(self._ring, -self.steps, axis=0)

    @property
    def tally(self) -> Array:
        """Each block's sums, then its counts, as a new array: (2, blocks, 3, terms)."""
        done, tally = self._folded
        stride = self.block_length
        with np.errstate(all="ignore"):
            if stride > block_length(done, self._blocks):
                merged = tally[:, 0::2] + tally[:, 1::2]
                tally = np.concatenate([merged, np.zeros_like(merged)], axis=1)
            else:
                tally = tally.copy()
            if done < self.steps:
                self._add_rows(tally, done, stride)
        return tally

    def blocks(self) -> tuple[Array, Array]:
        """Each block's middle step, and its means: (blocks,) and (blocks, 3, terms)."""
        stride = self.block_length
        firsts = np.arange(0, self.steps, stride)
        sums, counts = self.tally[:, : len(firsts)]
        with np.errstate(invalid="ignore"):
            return (firsts + np.minimum(firsts + stride, self.steps) - 1) / 2, sums / counts

    def series(self, newest: Array) -> list[Series]:
        """The values, weights and targets, with the row `newest` as one more step."""
        sums, counts = self.tally
        finished = self.steps // self.block_length
        with np.errstate(invalid="ignore"):
            blocks = sums[:finished] / counts[:finished]
        steps, measured = np.concatenate([self.latest, [newest]]), counts.sum(0) + ~np.isnan(newest)
        return [Series(steps[:, row], blocks[:, row], measured[row]) for row in range(3)]

    def _add_rows(self, tally: Array, done: int, stride: int) -> None:
        """Add the rows from step `done` on, which lie in one turn of the ring."""
        turn, first = divmod(done, self._recent)
        known = np.isfinite(self._ring)
        known[:first] = known[self.steps - turn * self._recent :] = False
        rows = np.where(known, self._ring, 0.0)
        # Carrying the open block's sum in rounds alike, wherever the run was saved and resumed.
        rows[first] += tally[0, done // stride]
        in_blocks = -1, min(stride, self._recent), *known.shape[1:]
        sums = rows.reshape(in_blocks).sum(1)[first // stride :]
        counts = known.reshape(in_blocks).sum(1, np.uint8)[first // stride :]
        tally[0, done // stride :][: len(sums)] = sums
        tally[1, done // stride :][: len(counts)] += counts


def new_history(elements: int) -> History:
    """A vector goal's history."""
    is_large = elements > LARGEST_IN_FULL
    return History(elements, FEW_BLOCKS, FEW_RECENT) if is_large else History(elements)


def block_length(steps: int, blocks: int = BLOCKS) -> int:
    """The steps in each block of a history that holds `steps`."""
    return 1 << (max(steps - 1, 0) // blocks).bit_length()

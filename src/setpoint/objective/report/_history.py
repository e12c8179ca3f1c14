"""A run's values, weights and targets, in constant memory."""

import math
from array import array

import torch
from torch import Tensor

BLOCKS = 256  # the whole run, as means over blocks that double in length when they run out
RECENT = 128  # the last steps, one by one
VALUE, WEIGHT, TARGET = 0, 1, 2


class History:
    """Rows of shape (3, terms), one for each step. NaN marks what was not measured."""

    def __init__(self, terms: int) -> None:
        self._shape = (3, terms)
        self._pending = array("d")  # tensor operations are slow, so rows join them in batches
        self._folded = 0
        self.steps = 0
        self.tally = torch.zeros(2, BLOCKS, *self._shape, dtype=torch.float64, device="cpu")
        self.latest = self.tally.new_full((RECENT, *self._shape), math.nan)

    def append(self, row: list[float]) -> None:
        self._pending.fromlist(row)
        self.steps += 1
        if self.steps % RECENT == 0:
            self.fold()

    def fold(self) -> None:
        """Bring `tally` and `latest` up to date."""
        if not self._pending:
            return
        rows = torch.frombuffer(self._pending, dtype=torch.float64).view(-1, *self._shape).clone()
        self._pending = array("d")
        stride = _stride(self.steps)
        if stride > _stride(self._folded):
            merged = self.tally[:, 0::2] + self.tally[:, 1::2]
            self.tally.zero_()[:, : BLOCKS // 2] = merged
        blocks = torch.arange(self._folded, self.steps, device="cpu") // stride
        self.tally[0].index_add_(0, blocks, rows.nan_to_num(0.0))
        self.tally[1].index_add_(0, blocks, (rows == rows).double())
        self.latest.copy_(torch.cat([self.latest[len(rows) :], rows]))
        self._folded = self.steps

    def restore(self, steps: int, tally: Tensor, latest: Tensor) -> None:
        self._pending = array("d")
        self.steps = self._folded = steps
        self.tally.copy_(tally)
        self.latest.copy_(latest)

    def blocks(self) -> tuple[Tensor, Tensor]:
        """Each block's middle step, and its means: (blocks,) and (blocks, 3, terms)."""
        self.fold()
        stride = _stride(self.steps)
        firsts = torch.arange(0, self.steps, stride, device="cpu")
        middles = (firsts + (firsts + stride).clamp(max=self.steps) - 1) / 2
        return middles, (self.tally[0] / self.tally[1])[: len(firsts)]

    def recent(self) -> Tensor:
        """Up to `RECENT` last rows, oldest first: (steps, 3, terms)."""
        self.fold()
        return self.latest[max(RECENT - self.steps, 0) :]


def _stride(steps: int) -> int:
    return 1 << (max(steps - 1, 0) // BLOCKS).bit_length()

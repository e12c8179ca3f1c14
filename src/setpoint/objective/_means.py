"""One step's measurements as the host gets them: a mean for each channel of each column."""

from typing import TypeVar

import numpy as np
import torch

from setpoint.objective._layout import Layout
from setpoint.objective.rules._rule import Array

# The channels. FINITE is the fraction of the calls that had a term in which it was finite, which
# tells a diverged term from an absent one. Those from GRADIENTS on hold gradient measurements.
LOSS, VALUE, FINITE, GRADIENTS = range(4)
TERM_SQUARE, MAIN_SQUARE, PARAMETER_SUM, NORMS = range(4)  # counted from GRADIENTS
CHANNELS = GRADIENTS + NORMS
SKETCH_WIDTH = 509  # a prime, so that a sketch's rows do not line up with a layer's
SKETCHES = 2 * (1 + SKETCH_WIDTH)  # a squared norm and a sketch, for the term and the main loss
Cells = TypeVar("Cells", torch.Tensor, np.ndarray)


def cell_count(layout: Layout) -> int:
    """The cells are the channels of every column, and then the scalars' sketches, if any."""
    return CHANNELS * layout.columns + SKETCHES * layout.scalars * bool(layout.gradient_entries)


def channels_in(cells: Cells, columns: int) -> Cells:
    """A view, from (..., cells) to (..., CHANNELS, columns)."""
    return cells[..., : CHANNELS * columns].reshape(*cells.shape[:-1], CHANNELS, columns)


def sketches_in(cells: Cells, columns: int) -> Cells:
    """A view, from (..., cells) to (..., SKETCHES, scalars or 0)."""
    rest = cells[..., CHANNELS * columns :]
    return rest.reshape(*cells.shape[:-1], SKETCHES, rest.shape[-1] // SKETCHES)


class Means:
    """Cells that may still be on their way from a device. NaN means not measured.

    Reading them waits for `arrival`, so an objective reads them a step later.
    """

    def __init__(
        self, cells: np.ndarray, columns: int, arrival: "torch.Event | None" = None
    ) -> None:
        self._cells, self._columns, self._arrival = cells, columns, arrival

    def cells(self) -> Array:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._cells.astype(float, copy=False)

    def channels(self) -> Array:
        return channels_in(self.cells(), self._columns)

    def gradients(self, validated: list[int], weights: Array) -> Array:
        """By column, a `Reading`'s fields from `term_norm` on. Only `validated` have cosines."""
        norms, cosines = self.channels()[GRADIENTS:].copy(), np.full((3, self._columns), np.nan)
        sketches = sketches_in(self.cells(), self._columns)
        if (scalars := sketches.shape[1]) and not np.isnan(sketches[0]).all():
            means = sketches.reshape(2, -1, scalars).copy()
            with np.errstate(all="ignore"):
                cosines[:, validated] = _cosines(means[:, 1:, validated], weights[validated])
                means[:, 1, validated] = 0
                # The calls' gradients partly cancel. Their sketches give the squared norm of their
                # mean over the mean of their squared norms, which is exactly 1 for a single call.
                remaining = np.square(means[:, 1:]).sum(1) / means[:, 0]
            norms[:PARAMETER_SUM, :scalars] *= np.nan_to_num(remaining, nan=1.0)
        norms[:PARAMETER_SUM] **= 0.5
        return np.concatenate([norms, cosines])


def _cosines(sketches: Array, weights: Array) -> list[Array]:
    """From sketches whose first number is the exact part along the validation gradient."""
    terms, others = sketches
    sums = others + np.nansum(terms * weights, 1, keepdims=True)
    terms, sums = (x / np.linalg.norm(x[1:], axis=0) for x in (terms, sums))
    return [terms[0], sums[0], (terms[1:] * sums[1:]).sum(0)]

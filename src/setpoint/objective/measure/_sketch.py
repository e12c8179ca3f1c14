"""Pools gradient norms over micro-batches and ranks, using only the meter's means.

At a model's output each call holds different samples, so squared norms add up to the joined
batch's. At parameters the gradients themselves add up, and their noise partly cancels. To find by
how much, each call also records a short linear sketch of its gradient (a count sketch; Charikar,
Chen and Farach-Colton, 2002). The mean of the sketches is the sketch of the mean gradient.
"""

import numpy as np
import torch
from torch import Tensor

from setpoint.objective.rules._rule import Array

WIDTH = 509  # a prime, so that the rows do not line up with a layer's
SQUARE, SKETCH_SQUARE, SKETCH = 0, 1, 2  # one gradient's channels
CHANNELS = SKETCH + WIDTH


def sketch(parts: list[Tensor], seed: int) -> Tensor:
    """Cut `parts` into rows of `WIDTH` numbers, and add the rows up with random signs."""
    padding = parts[0].new_zeros(-sum(part.numel() for part in parts) % WIDTH, dtype=torch.float32)
    rows = torch.cat([*(part.reshape(-1) for part in parts), padding]).view(-1, WIDTH)
    generator = torch.Generator(rows.device).manual_seed(seed)
    return rows.new_empty(len(rows)).bernoulli_(generator=generator).mul_(2).sub_(1) @ rows


def to_channels(summary: Tensor) -> Tensor:
    """The first channels for a `summary`, which is a norm and, at parameters, a sketch after it."""
    squares = summary.square()
    if len(summary) == 1:
        return squares
    return torch.cat([squares[:1], squares[1:].sum(0, keepdim=True), summary[1:]])


def gradient_norms(means: Array) -> tuple[Array, Array, Array] | None:
    """The joined batch's term_norm, main_norm and parameter_sum, or None if nothing was measured."""
    if not len(means):
        return None
    means = means.reshape(-1, CHANNELS, means.shape[1])
    with np.errstate(all="ignore"):
        # For a single call this is 1 whatever the sketch's error, so that norm is exact.
        uncancelled = np.square(means[:, SKETCH:]).sum(1) / means[:, SKETCH_SQUARE]
        term_norm, main_norm = np.sqrt(np.nan_to_num(uncancelled, nan=1.0) * means[:, SQUARE])
    return term_norm, main_norm, np.full_like(term_norm, np.nan)

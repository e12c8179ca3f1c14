"""Pools gradient norms over micro-batches and ranks, using only the accumulator's means.

At a model's output each call holds different samples, so squared norms add up to the joined
batch's. At parameters the gradients themselves add up, and their noise partly cancels. To find by
how much, each call also records a short linear sketch of its gradient (a count sketch; Charikar,
Chen and Farach-Colton, 2002). The mean of the sketches is the sketch of the mean gradient.
"""

import torch
from torch import Tensor

from setpoint.objective._means import SKETCH_WIDTH as WIDTH


def sketch(parts: list[Tensor], seed: int) -> Tensor:
    """Cut `parts` into rows of `WIDTH` numbers, and add the rows up with random signs."""
    padding = parts[0].new_zeros(-sum(part.numel() for part in parts) % WIDTH, dtype=torch.float32)
    rows = torch.cat([*(part.reshape(-1) for part in parts), padding]).view(-1, WIDTH)
    generator = torch.Generator(rows.device).manual_seed(seed)
    return rows.new_empty(len(rows)).bernoulli_(generator=generator).mul_(2).sub_(1) @ rows


def to_channels(sketches: Tensor) -> Tensor:
    """Put each sketch's squared norm in front of it."""
    return torch.cat([sketches.square().sum(1, keepdim=True), sketches], 1)

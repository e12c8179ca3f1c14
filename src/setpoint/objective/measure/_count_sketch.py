"""Pools gradient norms over micro-batches and ranks, using only the accumulator's means.

At a model's output each call holds different samples, so squared norms add up to the joined
batch's. At parameters the gradients themselves add up, and their noise partly cancels. To find by
how much, each call also records a short linear sketch of its gradient (a count sketch; Charikar,
Chen and Farach-Colton, 2002). The mean of the sketches is the sketch of the mean gradient.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from setpoint.objective._means import SKETCH_WIDTH as WIDTH
from setpoint.objective.measure._gradients import dense
from setpoint.objective.measure._nodes import Edge


def as_rows(
    gradients: Mapping[Edge, Tensor], parameters: Mapping[Edge, Tensor], device: torch.device
) -> Tensor:
    """A gradient cut into rows of `WIDTH` numbers, with 0 for a parameter that it lacks."""
    found = (gradients[e] if e in gradients else torch.zeros_like(x) for e, x in parameters.items())
    parts = [dense(x).to(device).reshape(-1) for x in found]
    padding = parts[0].new_zeros(-sum(map(len, parts)) % WIDTH, dtype=torch.float32)
    return torch.cat([*parts, padding]).view(-1, WIDTH)


def sketch(rows: Tensor, seed: int) -> Tensor:
    """The sum of `rows`, with random signs."""
    generator = torch.Generator(rows.device).manual_seed(seed)
    return rows.new_empty(len(rows)).bernoulli_(generator=generator).mul_(2).sub_(1) @ rows


def to_channels(sketches: Tensor) -> Tensor:
    """Put each sketch's squared norm in front of it."""
    return torch.cat([sketches.square().sum(1, keepdim=True), sketches], 1)

"""Pools gradient norms over micro-batches and ranks, using only the accumulator's means.

At a model's output each call holds different samples, so squared norms add up to the joined
batch's. At parameters the gradients themselves add up, and their noise partly cancels. To find by
how much, each call also records a short linear sketch of its gradient (a count sketch; Charikar,
Chen and Farach-Colton, 2002). The mean of the sketches is the sketch of the mean gradient.
"""

import torch
from torch import Tensor

from setpoint import _torch
from setpoint.objective._means import SKETCH_WIDTH as WIDTH
from setpoint.objective.measure._backward import norm
from setpoint.objective.measure._gradients import Loss, dense
from setpoint.objective.measure._nodes import Edge


def as_rows(loss: Loss, parameters: dict[Edge, Tensor]) -> Tensor | None:
    """The gradient cut into rows of `WIDTH` numbers, or None if it reaches none of `parameters`."""
    if not (gradients := loss.gradients(parameters)):
        return None
    found = (gradients[e] if e in gradients else torch.zeros_like(x) for e, x in parameters.items())
    parts = [dense(x).to(loss.parts[0][0].device).reshape(-1) for x in found]
    padding = parts[0].new_zeros(-sum(map(len, parts)) % WIDTH, dtype=torch.float32)
    return torch.cat([*parts, padding]).view(-1, WIDTH)


def summary(
    loss: Loss, parameters: dict[Edge, Tensor], seed: int, direction: Tensor | None = None
) -> Tensor | None:
    """The gradient's norm, and then its sketch: the sum of its rows, with random signs.

    Its exact part along a `direction` goes in front of the sketch, whose last number gives way.
    """
    if (rows := as_rows(loss, parameters)) is None:
        return None
    generator = torch.Generator(rows.device).manual_seed(seed)
    signs = rows.new_empty(len(rows)).bernoulli_(generator=generator).mul_(2).sub_(1)
    with _torch.without_autocast():
        along = [] if direction is None else [rows.flatten().dot(direction)]
        return torch.cat([torch.stack([norm(rows), *along]), (signs @ rows)[: WIDTH - len(along)]])

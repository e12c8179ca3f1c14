"""The distance and the angle between vectors, each as a plain formula and a fused kernel."""

import math
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from setpoint.losses import safe
from setpoint.losses._core.masks import keep_
from setpoint.losses._core.selection import Selection


def _lengths(vectors: Tensor, dim: int) -> Tensor:
    """Unlike a sum of squares, `hypot` neither overflows nor vanishes."""
    return reduce(torch.hypot, vectors.split(1, dim)) if vectors.shape[dim] > 1 else vectors.abs()


def _as_divisor(lengths: Tensor) -> Tensor:
    return functional.threshold(lengths, safe.NEGLIGIBLE, math.inf)


def distances(components: Selection, pred: Tensor, target: Tensor, *, dim: int) -> Tensor:
    return safe.norm(components.keep(pred - target), dim, keepdim=True)


def distances_fused(
    components: Selection, pred: Tensor, target: Tensor, *, dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    residuals = keep_(pred - target, components.valid)
    lengths = _lengths(residuals, dim)
    return lengths, residuals, _as_divisor(lengths)


def angles(components: Selection, pred: Tensor, target: Tensor, *, dim: int) -> Tensor:
    return safe.angle(components.keep(pred), components.keep(target), dim).unsqueeze(dim)


def angles_fused(
    components: Selection, pred: Tensor, target: Tensor, *, dim: int
) -> tuple[Tensor, Tensor, int]:
    sizes = _as_divisor(_lengths(pred, dim))
    u, v = pred / sizes, target / _as_divisor(_lengths(target, dim))
    sums, differences = u + v, u.sub_(v)
    apart, together = _lengths(differences, dim), _lengths(sums, dim)
    slope = differences.mul_(together / _as_divisor(apart))
    slope.addcmul_(sums, apart / _as_divisor(together), value=-1)
    values = keep_(apart.atan2_(together).mul_(2), components.valid)
    return values, keep_(slope.div_(sizes), components.valid), 2

"""The distance and the angle between vectors, as formulas and with hand-written gradients."""

from functools import reduce

import torch
from torch import Tensor

from setpoint.losses import safe
from setpoint.losses._core.fusing import Fused, Plain, fast_path
from setpoint.losses._core.masks import keep_
from setpoint.losses._core.selection import Selection

# The fused forms take one step for each component, so longer vectors gain nothing.
_FUSE_UP_TO = 4


def distances(pred: Tensor, target: Tensor, dim: int, valid: Tensor | None) -> Tensor:
    """The distance of each pair of vectors, and 0 where it is not `valid`."""
    return _each(_distances, _distances_fused, pred, target, dim, valid)


def angles(pred: Tensor, target: Tensor, dim: int, valid: Tensor | None) -> Tensor:
    """The angle of each pair of vectors, and 0 where it is not `valid`."""
    return _each(_angles, _angles_fused, pred, target, dim, valid)


def _each(
    plain: Plain, fused: Fused, pred: Tensor, target: Tensor, dim: int, valid: Tensor | None
) -> Tensor:
    components = Selection(pred, None if valid is None else valid.unsqueeze(dim))
    if pred.shape[dim] > _FUSE_UP_TO:
        return plain(components, pred, target, dim=dim).squeeze(dim)
    return fast_path(plain, fused, components, pred, target, dim=dim).squeeze(dim)


def _lengths(vectors: Tensor, dim: int) -> Tensor:
    """Unlike a sum of squares, `hypot` neither overflows nor vanishes."""
    parts = vectors.split(1, dim)
    if vectors.is_cpu and vectors.stride(dim) == 1:  # It is vectorised only on contiguous inputs.
        parts = [part.contiguous() for part in parts]
    return reduce(torch.hypot, parts) if len(parts) > 1 else vectors.abs()


def _distances(components: Selection, pred: Tensor, target: Tensor, *, dim: int) -> Tensor:
    return safe.norm(components.keep(pred - target), dim, keepdim=True)


def _distances_fused(
    components: Selection, pred: Tensor, target: Tensor, *, dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    residuals = pred - target
    lengths = keep_(_lengths(residuals, dim), components.valid)
    # The divisor is infinite at an invalid vector, and carries the NaN of a valid one.
    return lengths, residuals.nan_to_num_(), safe.as_divisor(lengths)


def _angles(components: Selection, pred: Tensor, target: Tensor, *, dim: int) -> Tensor:
    return safe.angle(components.keep(pred), components.keep(target), dim).unsqueeze(dim)


def _angles_fused(
    components: Selection, pred: Tensor, target: Tensor, *, dim: int
) -> tuple[Tensor, Tensor]:
    # The slope of `2 atan2(|u - v|, |u + v|)` in `u` is already at a right angle to `u`.
    sizes = safe.as_divisor(_lengths(pred, dim))
    u, v = pred / sizes, target / safe.as_divisor(_lengths(target, dim))
    sums, differences = u + v, u.sub_(v)
    apart, together = _lengths(differences, dim), _lengths(sums, dim)
    slope = differences.mul_(together / apart.clamp_min(safe.NEGLIGIBLE))
    slope.addcmul_(sums, apart / together.clamp_min(safe.NEGLIGIBLE), value=-1)
    values = keep_(apart.atan2_(together).mul_(2), components.valid)
    return values, keep_(slope.div_(sizes.mul_(2)), components.valid)

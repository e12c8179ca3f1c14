"""Losses between vectors: flow, point maps and normals."""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from setpoint._validate import positive_number, whole_number
from setpoint.losses import safe
from setpoint.losses._core.arguments import Reduction, Weight, check_mask, matched, upcast
from setpoint.losses._core.fusing import fast_path
from setpoint.losses._core.masks import keep, keep_
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, select, without_axis

# An axis 1 this long, before a last axis of 2 or 3, holds rows or points and not components.
_MANY = 16
# The fused distance takes one step for each component, so longer vectors gain nothing.
_FUSE_UP_TO = 4


def distance_loss(
    pred: Tensor,
    target: Tensor,
    dim: int = 1,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The Euclidean distance between vectors, which for optical flow is the end-point error.

    Its gradient is 0 where the two are equal.

    Args:
        pred: Vectors, such as flow `(B, 2, H, W)` or a point map `(B, H, W, 3)`.
        target: The truth, of the same shape. If it has holes of NaN, pass `mask=target.isfinite()`.
        dim: The axis of the components.
        mask: Boolean, True where a vector counts. It may lack `dim` or have size 1 there. If it
            has a value for each component, all must be True.
        weight: A number, or a tensor that lacks `dim` or has size 1 there.
        reduction: Over vectors. `"none"` gives the shape without `dim`.
    """
    pred, target, dim, vectors = _pairs(pred, target, dim, mask, weight, reduction)
    return vectors.reduce(_distances(pred, target, dim, vectors.valid))


def angular_loss(
    pred: Tensor,
    target: Tensor,
    dim: int = 1,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The angle in radians between vectors of any length, such as surface normals.

    It is precise near 0 and pi, and has a finite gradient there. A zero target has no direction
    and does not count, and a zero prediction is at a right angle to its target. The arguments are
    those of `distance_loss`.
    """
    pred, target, dim, vectors = _pairs(pred, target, dim, mask, weight, reduction, _is_nonzero)
    valid = None if vectors.valid is None else vectors.valid.unsqueeze(dim)
    return vectors.reduce(safe.angle(keep(pred, valid), keep(target, valid), dim))


def confidence_loss(
    pred: Tensor,
    target: Tensor,
    confidence: Tensor,
    dim: int = 1,
    *,
    alpha: float = 0.2,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`confidence * distance - alpha * log(confidence)`, as in DUSt3R and VGGT.

    A point counts where its target is finite. `confidence` has one positive value for each point,
    usually `1 + exp(x)` for a network output `x`. Its best value is `alpha / distance`, so **this
    loss can be negative**. The other arguments are those of `distance_loss`.
    """
    alpha, dim = positive_number(alpha, "alpha"), whole_number(dim, "dim")
    pred, target, confidence = upcast(pred=pred, target=target, confidence=confidence)
    pred, target, axis, points = _pairs(pred, target, dim, mask, weight, reduction, _is_finite)
    shape = confidence.shape
    if confidence.ndim == pred.ndim:
        confidence = confidence.squeeze(dim)
    if confidence.shape != points.like.shape:
        raise ValueError(
            f"confidence must have one value for each point, shape {tuple(points.like.shape)}, got "
            f"{tuple(shape)}. Check that dim={dim} is the axis of the coordinates."
        )
    errors = _distances(pred, target, axis, points.valid)
    return reduce_with_confidence(points, errors, confidence, alpha)


def reduce_with_confidence(
    selection: Selection, errors: Tensor, confidence: Tensor, alpha: float
) -> Tensor:
    """Reduce `confidence * errors - alpha * log(confidence)`. `errors` are 0 where invalid."""
    confidence = selection.keep(confidence, 1)
    # A negative confidence must not turn the error into a reward.
    return selection.reduce((confidence.relu() * errors).sub(safe.log(confidence), alpha=alpha))


def _distances(pred: Tensor, target: Tensor, dim: int, valid: Tensor | None) -> Tensor:
    """The distance of each pair of vectors, and 0 where it is not `valid`."""

    def plain(components: Selection, pred: Tensor, target: Tensor) -> Tensor:
        return safe.norm(components.keep(pred - target), dim, keepdim=True)

    def fused(components: Selection, pred: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        residuals = pred - target
        # `hypot` neither overflows nor vanishes, but is vectorised only along a contiguous axis.
        is_strided = pred.is_cpu and residuals.stride(dim) == 1
        parts = [x.contiguous() if is_strided else x for x in residuals.split(1, dim)]
        lengths = keep_(reduce(torch.hypot, parts), components.valid)
        # The divisor is infinite at an invalid vector, and carries the NaN of a valid one.
        return lengths, residuals.nan_to_num_(), safe.as_divisor(lengths)

    inputs = Selection(pred, None if valid is None else valid.unsqueeze(dim)), pred, target
    is_short = 2 <= pred.shape[dim] <= _FUSE_UP_TO
    return (fast_path(plain, fused, *inputs) if is_short else plain(*inputs)).squeeze(dim)


def _is_nonzero(vectors: Tensor, dim: int) -> Tensor:
    return vectors.abs().amax(dim).bool()


def _is_finite(vectors: Tensor, dim: int) -> Tensor:
    return vectors.abs().amax(dim) < math.inf


def _pairs(
    pred: Tensor,
    target: Tensor,
    dim: int,
    mask: Tensor | None,
    weight: Weight,
    reduction: str,
    is_valid: Callable[[Tensor, int], Tensor] | None = None,
) -> tuple[Tensor, Tensor, int, Selection]:
    """Check the arguments. `is_valid` says which targets count, given their components' axis."""
    dim = whole_number(dim, "dim")
    pred, target = matched(pred=pred, target=target)
    dim = _axis(dim, pred.shape)
    like = pred.detach().select(dim, 0)
    if mask is not None:
        check_mask(mask)
        if mask.ndim == pred.ndim and mask.shape[dim] == pred.shape[dim] > 1:
            mask = mask.all(dim)
    valid = None if is_valid is None else is_valid(target.detach(), dim)
    mask = without_axis("mask", mask, pred.shape, dim)
    weight = without_axis("weight", weight, pred.shape, dim)
    return pred, target, dim, select(like, mask, weight, reduction, valid=valid)


def _axis(dim: int, shape: torch.Size) -> int:
    if not -len(shape) <= dim < len(shape) or shape[dim] == 0:
        raise ValueError(
            f"dim must be the axis of the vectors' components, got {dim} for shape {tuple(shape)}."
        )
    # In `(B, views, H, W, 3)`, it is the width that is long.
    is_long = (len(shape) > 2 and shape[1] >= _MANY) or (len(shape) > 4 and shape[-2] >= _MANY)
    if dim == 1 and is_long and 2 <= shape[-1] <= 3:
        raise ValueError(
            f"dim=1 would take vectors of {shape[1]} components from shape {tuple(shape)}, where "
            f"they seem to come last. Pass dim=-1, or dim={1 - len(shape)} if you do mean axis 1."
        )
    return dim % len(shape)


class DistanceLoss(Loss, function=distance_loss): ...


class AngularLoss(Loss, function=angular_loss): ...


class ConfidenceLoss(Loss, function=confidence_loss): ...

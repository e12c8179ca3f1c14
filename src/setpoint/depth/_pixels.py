"""Which pixels of a depth map count."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor

from setpoint._validate import one_of
from setpoint.losses._core.arguments import (
    Weight,
    broadcast,
    check_channels_first,
    check_mask,
    matched,
    upcast,
)
from setpoint.losses._core.execution import is_transformed
from setpoint.losses._core.masks import stored
from setpoint.losses._core.selection import Selection, select

Validity = Literal["positive", "finite"]
VALIDITIES = get_args(Validity)


def valid(target: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The boolean mask of the pixels that the depth losses count.

    Args:
        target: Depth in any real dtype. A pixel is valid where it is finite and positive.
        mask: Narrows the result. It broadcasts to the shape of `target`.
    """
    (target,) = upcast(target=target)
    measured = (target > 0) & (target < math.inf)
    if mask is None:
        return measured
    check_mask(mask)
    return measured & broadcast("mask", mask, target.shape)


def select_pixels(
    pred: Tensor,
    target: Tensor,
    mask: Tensor | None,
    weight: Weight,
    reduction: str,
    *,
    validity: str = "positive",
    pooled: bool = False,
    neighbours: bool = False,
) -> tuple[Tensor, Tensor, Selection]:
    """The upcast inputs, and the pixels that have a measured depth and are not masked out.

    `neighbours` says that the loss reads each pixel's validity several times.
    """
    pred, target = matched(pred=pred, target=target)
    measured = _measured(target.detach(), one_of(validity, "valid", VALIDITIES) == "positive")
    measured = stored(measured) if neighbours else measured
    return pred, target, select(pred, mask, weight, reduction, valid=measured, pooled=pooled)


def _measured(target: Tensor, positive: bool) -> Tensor:
    """The valid targets as a gate. Booleans are slow in eager mode, `nan_to_num` when compiled."""
    if torch.compiler.is_compiling():
        # Ones that depend on the target make the compiler save that instead of booleans.
        return (target - target + 1).where(valid(target) if positive else target.isfinite(), 0)
    sizes = target.nan_to_num(0, 0, 0) if positive else (target - target + 1).nan_to_num_(0)
    # `vmap` has no rule for a comparison in place.
    return sizes.relu_().sign_() if is_transformed() else sizes.gt_(0)


def check_maps(name: str, maps: Tensor) -> None:
    if maps.ndim == 3 or maps.ndim == 4:
        check_channels_first(name, maps)
    if maps.ndim != 3 and (maps.ndim != 4 or maps.shape[1] != 1):
        remedy = (
            "For a single (H, W) map, add a batch axis with `[None]`."
            if maps.ndim < 3
            else "Give each map its own place in the batch, with one channel on axis 1."
        )
        raise ValueError(
            f"{name} must have shape (B, 1, H, W) or (B, H, W), got {tuple(maps.shape)}. {remedy}"
        )

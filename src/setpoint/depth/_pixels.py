"""Which pixels of a depth map count."""

import math
from typing import Literal, get_args

from torch import Tensor

from setpoint._validate import one_of
from setpoint.losses._core.arguments import Weight, check_channels_first, matched, upcast
from setpoint.losses._core.masks import keep
from setpoint.losses._core.selection import Selection, expanded_mask, select

Validity = Literal["auto", "positive", "finite"]
_VALIDITIES = get_args(Validity)


def valid(target: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The boolean mask of where `target` is finite and positive, and `mask` is True."""
    (target,) = upcast(target=target)
    return _measured(target.detach(), mask, "positive")


def select_pixels(
    pred: Tensor,
    target: Tensor,
    mask: Tensor | None,
    weight: Weight,
    reduction: str,
    validity: str = "positive",
    pooled: bool = False,
) -> tuple[Tensor, Tensor, Selection]:
    """The upcast inputs, and the pixels that have a measured depth and are not masked out."""
    one_of(validity, "valid", _VALIDITIES)
    pred, target = matched(pred=pred, target=target)
    measured = _measured(target.detach(), mask, validity)
    pixels = select(pred, None, weight, reduction, valid=measured, pooled=pooled, maps=True)
    return pred, target, pixels


def _measured(target: Tensor, mask: Tensor | None, validity: str) -> Tensor:
    mask = None if mask is None else expanded_mask(mask, target, maps=True)
    if validity == "finite":
        measured = target.abs() < math.inf
    elif validity == "auto" and target.ndim > 2 and target.numel() > 0:
        return _is_signed_depth(keep(target.nan_to_num(0, 0, 0), mask))
    else:
        measured = target.nan_to_num(0, 0, 0) > 0
    return measured if mask is None else measured & mask


def _is_signed_depth(maps: Tensor) -> Tensor:
    """Where finite maps are not 0, and not a marker of holes such as -1.

    A marker is the only negative value in its map. Standardised or log depth has many.
    """
    negatives = maps.clamp_max(0)
    lowest = negatives.amin((-2, -1), keepdim=True)
    # The product is negative only strictly between the lowest value and 0.
    has_many = (negatives - lowest).mul_(negatives).amin((-2, -1), keepdim=True) < 0
    return maps.maximum(lowest * has_many).bool()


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

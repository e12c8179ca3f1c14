"""Which pixels of a depth map count."""

import torch
from torch import Tensor

from setpoint.losses._arguments import Weight, matched, upcast
from setpoint.losses._selection import Selection, select


def valid(target: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The boolean mask of pixels where `target` is finite and positive, and `mask` is True."""
    (target,) = upcast(target=target)
    return (
        select(target, mask, None, "none", valid=_measured(target)).keep(torch.ones_like(target))
        > 0
    )


def _measured(target: Tensor) -> Tensor:
    return target.detach().nan_to_num(0, 0, 0).clamp_min_(0).sign_()


def select_pixels(
    pred: Tensor,
    target: Tensor,
    mask: Tensor | None,
    weight: Weight,
    reduction: str,
    *,
    pooled: bool = False,
) -> tuple[Tensor, Tensor, Selection]:
    """The upcast inputs, and the pixels that have a measured depth and are not masked out."""
    pred, target = matched(pred=pred, target=target)
    return (
        pred,
        target,
        select(pred, mask, weight, reduction, valid=_measured(target), pooled=pooled),
    )


def check_maps(name: str, maps: Tensor) -> None:
    if maps.ndim != 3 and (maps.ndim != 4 or maps.shape[1] != 1):
        raise ValueError(
            f"{name} must have shape (B, 1, H, W) or (B, H, W), got {tuple(maps.shape)}. "
            "For a single (H, W) map, add a batch axis with `[None]`."
        )

"""Squared, absolute, Huber and quantile error."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from setpoint._validate import positive_number, unit_interval
from setpoint.losses._core.arguments import Reduction, Weight, matched
from setpoint.losses._core.execution import savable
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, select


def by_torch(loss: Any, pixels: Selection, pred: Tensor, target: Tensor) -> Tensor:
    """One of torch's losses of `pred - target`, which is 0 where that is, over a selection."""
    if pixels.is_plain_mean():
        return pixels.collect(loss(pred, savable(target)))
    residuals = pixels.keep(pred - target)
    zeros = residuals.new_zeros(()).expand_as(residuals)
    return pixels.reduce(loss(residuals, zeros, reduction="none"))


def mse_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Squared error, `(pred - target)^2`. The other losses share its arguments and its result.

    Args:
        pred: The prediction, of any shape.
        target: The truth, of the same shape.
        mask: Boolean, True where an element counts. It has as many axes, with size 1 wherever it
            repeats. On images, `(B, H, W)` and `(H, W)` select pixels, and likewise on volumes.
        weight: A number, or a tensor that broadcasts as `mask` does.
        reduction: `"mean"` divides the weighted sum by the number of valid elements, and
            `"weighted_mean"` by their summed weights. `"sample_mean"` averages the means of the
            non-empty samples. Also `"sum"` and `"none"`.

    Returns:
        The loss in float32, or in float64 if an input is. It is 0 if nothing is valid.
    """
    pred, target = matched(pred=pred, target=target)
    return by_torch(functional.mse_loss, select(pred, mask, weight, reduction), pred, target)


def l1_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Absolute error, `abs(pred - target)`."""
    pred, target = matched(pred=pred, target=target)
    selection = select(pred, mask, weight, reduction)
    return selection.reduce(selection.keep(pred - target).abs())


def huber_loss(
    pred: Tensor,
    target: Tensor,
    *,
    delta: float = 1.0,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """For `r = pred - target`: `r^2 / 2` up to `delta`, then `delta * (abs(r) - delta / 2)`."""
    huber = partial(functional.huber_loss, delta=positive_number(delta, "delta"))
    pred, target = matched(pred=pred, target=target)
    return by_torch(huber, select(pred, mask, weight, reduction), pred, target)


def quantile_loss(
    pred: Tensor,
    target: Tensor,
    *,
    quantile: float = 0.5,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The pinball loss, which is least when `pred` is that quantile of `target`.

    An error costs `quantile` times its size when `pred` is too low, and `1 - quantile` times
    when it is too high.
    """
    quantile = unit_interval(quantile, "quantile")
    pred, target = matched(pred=pred, target=target)
    selection = select(pred, mask, weight, reduction)
    residuals = selection.keep(pred - target)
    return selection.reduce(residuals * residuals.detach().sign().clamp(-quantile, 1 - quantile))


def rmse_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The root of the mean squared error, with gradient 0 at a perfect prediction.

    It pools the batch under `"mean"`, is taken per sample under `"sample_mean"` and `"none"`,
    and has no `"sum"`.
    """
    pred, target = matched(pred=pred, target=target)
    selection = select(pred, mask, weight, reduction, pooled=True)
    if selection.is_plain_mean():
        square = functional.mse_loss(pred, savable(target))
    else:
        square = selection.average(selection.keep(pred - target).square())
    # The least normal number keeps the root's slope finite, in fewer operations than `safe.sqrt`.
    least = torch.finfo(square.dtype).tiny
    return selection.pool((square + least).sqrt() - math.sqrt(least))


class MSELoss(Loss, function=mse_loss): ...


class L1Loss(Loss, function=l1_loss): ...


class HuberLoss(Loss, function=huber_loss): ...


class QuantileLoss(Loss, function=quantile_loss): ...


class RMSELoss(Loss, function=rmse_loss, pooled=True): ...

"""Squared, absolute, Huber and quantile error."""

import torch
from torch import Tensor
from torch.nn import functional

from setpoint._validate import positive_number, unit_interval
from setpoint.losses import safe
from setpoint.losses._core.arguments import (
    Reduction,
    Weight,
    matched,
)
from setpoint.losses._core.execution import is_transformed
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.residuals import Formula, reduce_residuals, residual_loss, residual_total
from setpoint.losses._core.selection import Selection, select


def _squared_fused(residuals: Tensor) -> tuple[Tensor, Tensor, float]:
    return residuals.square(), residuals, 2


def _absolute_fused(residuals: Tensor) -> tuple[Tensor, Tensor]:
    slope = residuals.sign()
    return residuals.abs_(), slope


def _huber(residuals: Tensor, delta: float) -> Tensor:
    inner = functional.hardtanh(residuals, -delta, delta)
    return inner * (residuals - inner / 2)


def _huber_fused(residuals: Tensor, delta: float) -> tuple[Tensor, Tensor]:
    slope = residuals.clamp(-delta, delta)
    return residuals.sub_(slope, alpha=0.5).mul_(slope), slope


def _pinball(residuals: Tensor, quantile: float) -> Tensor:
    return residuals * residuals.detach().sign().clamp(-quantile, 1 - quantile)


SQUARED = Formula(torch.square, _squared_fused)
ABSOLUTE = Formula(torch.abs, _absolute_fused)
_HUBER = Formula(_huber, _huber_fused)
_PINBALL = Formula(_pinball)
# The operator itself: on small inputs, the checks in `functional` take a tenth of the time.
_torch_mse = torch.ops.aten.mse_loss.default


def _suits_torch(selection: Selection, target: Tensor) -> bool:
    """Whether torch's own kernel applies. It has no mask, is NaN when empty, and saves target."""
    return (
        selection.valid is None
        and selection.weight is None
        and selection.reduction == "mean"
        and not is_transformed()
        and target.numel() > 0
        and (torch.compiler.is_compiling() or not target.is_inference())
    )


def mse_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Squared error, `(pred - target)^2`.

    Args:
        pred: The prediction, of any shape.
        target: The truth, of the same shape.
        mask: Boolean, True where an element counts. It broadcasts to that shape. On images and
            volumes, one with an axis fewer, such as `(B, H, W)`, selects each sample's pixels.
        weight: A number, or a tensor that broadcasts as `mask` does.
        reduction: `"mean"` divides the weighted sum by the number of valid elements, and
            `"weighted_mean"` by their summed weights. `"sample_mean"` averages the means of the
            non-empty samples. Also `"sum"` and `"none"`.

    Returns:
        The loss in float32, or in float64 if an input is. It is 0 if nothing is valid.
    """
    pred, target = matched(pred=pred, target=target)
    selection = select(pred, mask, weight, reduction)
    if _suits_torch(selection, target):
        return selection.collect(_torch_mse(pred, target))
    return reduce_residuals(SQUARED, selection, pred, target)


def l1_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Absolute error, `abs(pred - target)`. The arguments are those of `mse_loss`."""
    return residual_loss(ABSOLUTE, pred, target, mask, weight, reduction)


def huber_loss(
    pred: Tensor,
    target: Tensor,
    *,
    delta: float = 1.0,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Huber's loss, as in torch: `r^2 / 2` up to `delta`, then `delta * (abs(r) - delta / 2)`.

    `r` is `pred - target`. The other arguments are those of `mse_loss`.
    """
    delta = positive_number(delta, "delta")
    pred, target = matched(pred=pred, target=target)
    selection = select(pred, mask, weight, reduction)
    if _suits_torch(selection, target):
        return selection.collect(functional.huber_loss(pred, target, delta=delta))
    return reduce_residuals(_HUBER, selection, pred, target, delta=delta)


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
    when it is too high. The other arguments are those of `mse_loss`.
    """
    quantile = unit_interval(quantile, "quantile")
    return residual_loss(_PINBALL, pred, target, mask, weight, reduction, quantile=quantile)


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
    and has no `"sum"`. The other arguments are those of `mse_loss`.
    """
    pred, target = matched(pred=pred, target=target)
    selection = select(pred, mask, weight, reduction, pooled=True)
    if _suits_torch(selection, target):
        # At 0, ReLU stops the root's infinite gradient, in fewer operations than `safe.sqrt`.
        # `sqrt` would save its result, which the caller could then not change in place.
        return selection.pool(_torch_mse(pred, target).relu().pow(0.5))
    squares = residual_total(SQUARED, selection, pred, target)
    return selection.pool(safe.sqrt(squares / selection.mass()))


class MSELoss(Loss):
    """`mse_loss` as a module."""

    function = staticmethod(mse_loss)


class L1Loss(Loss):
    """`l1_loss` as a module."""

    function = staticmethod(l1_loss)


class HuberLoss(Loss):
    """`huber_loss` as a module."""

    function = staticmethod(huber_loss)

    def __init__(
        self, *, delta: float = 1.0, weight: Weight = None, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        self._hold(delta=positive_number(delta, "delta"))


class QuantileLoss(Loss):
    """`quantile_loss` as a module."""

    function = staticmethod(quantile_loss)

    def __init__(
        self, *, quantile: float = 0.5, weight: Weight = None, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        self._hold(quantile=unit_interval(quantile, "quantile"))


class RMSELoss(Loss):
    """`rmse_loss` as a module."""

    function = staticmethod(rmse_loss)
    pooled = True

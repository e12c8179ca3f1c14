"""The scale-invariant logarithmic loss."""

from torch import Tensor

from setpoint.depth._pixels import select_pixels
from setpoint.losses import safe
from setpoint.losses._arguments import Reduction, Weight, check_fraction
from setpoint.losses._module import Loss


def silog_loss(
    pred: Tensor,
    target: Tensor,
    *,
    lam: float = 0.85,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`sqrt(mean(d^2) - lam * mean(d)^2)` with `d = log(pred) - log(target)`."""
    check_fraction("lam", lam)
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction, pooled=True)
    errors = safe.log(pixels.fill(pred, 1) / pixels.fill(target, 1))
    mean = pixels.average(errors)
    variance = pixels.average(pixels.keep(errors - pixels.spread(mean)).square())
    return pixels.pool(safe.sqrt(variance + (1 - lam) * mean.square()))


class SILogLoss(Loss):
    """`silog_loss` as a module."""

    function = staticmethod(silog_loss)
    pooled = True

    def __init__(
        self, *, lam: float = 0.85, weight: Weight = None, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        self._hold(lam=lam)

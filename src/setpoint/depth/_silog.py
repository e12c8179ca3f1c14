"""The scale-invariant logarithmic loss."""

from typing import Literal

from torch import Tensor

from setpoint._validate import one_of, unit_interval
from setpoint.depth._pixels import select_pixels
from setpoint.losses import safe
from setpoint.losses._core.arguments import Reduction, Weight
from setpoint.losses._core.fusing import fast_path
from setpoint.losses._core.masks import keep, keep_
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection

Convention = Literal["bts", "adabins", "depth_anything"]

_LAMS = {None: 0.85, "bts": 0.85, "adabins": 0.85, "depth_anything": 0.5}
# The ratio of prediction to target below which the logarithm continues as a line.
_LEAST_RATIO = 1e-8


def silog_loss(
    pred: Tensor,
    target: Tensor,
    *,
    lam: float | None = None,
    convention: Convention | None = None,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`sqrt(mean(d^2) - lam * mean(d)^2)` with `d = log(pred) - log(target)` (Eigen et al., 2014).

    Args:
        pred: Predicted depth. Below 1e-8 of the target, the logarithm continues as a line, so a
            zero or negative pixel has a finite loss and is pushed up.
        lam: From 0 (the RMSE of the logarithms) to 1 (blind to the overall scale). By
            default it is 0.85, or the convention's.
        convention: Reproduces a published loss, `lam` included. `"bts"` is 10 times the default.
            `"adabins"` is that with the variance divided by `n - 1`. `"depth_anything"` has
            `lam=0.5`.
        weight: Weighs the two means, and multiplies the loss by its own mean.
        reduction: As for `setpoint.losses.rmse_loss`.
    """
    usual = _LAMS[one_of(convention, "convention", _LAMS)]
    lam = usual if lam is None else unit_interval(lam, "lam")
    if convention is not None and lam != usual:
        raise ValueError(
            f"convention={convention!r} has lam={usual}, got lam={lam}. Pass only one of them."
        )
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction, pooled=True)
    # The centred form cannot cancel to a negative number, as `mean(d^2) - mean(d)^2` can.
    centred, mean = pixels.centred(fast_path(log_errors, _log_errors_fused, pixels, pred, target))
    variance = pixels.average(centred * centred)
    if convention == "adabins":
        variance = variance * pixels.count().clamp_min(1) / (pixels.count() - 1).clamp_min(1)
    value = safe.sqrt(variance + (1 - lam) * mean.square())
    return pixels.pool(10 * value if convention in ("bts", "adabins") else value)


def log_errors(pixels: Selection, pred: Tensor, target: Tensor) -> Tensor:
    """`log(pred / target)`, and 0 at the invalid pixels."""
    return safe.log(pixels.keep(pred, 1) / pixels.keep(target, 1), eps=_LEAST_RATIO)


def _log_errors_fused(pixels: Selection, pred: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    ratios = pixels.keep(pred / target, 1)
    errors = ratios.clamp_min(_LEAST_RATIO).log_()
    below = (ratios - _LEAST_RATIO).clamp_max_(0)
    divisors = keep(ratios, ~below.bool(), 1).mul_(target)
    return errors.add_(below), keep_(divisors.reciprocal_(), pixels.valid)


class SILogLoss(Loss, function=silog_loss, pooled=True): ...

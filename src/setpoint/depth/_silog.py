"""The scale-invariant logarithmic loss."""

import math
from typing import Literal, NamedTuple

from torch import Tensor

from setpoint._validate import one_of, unit_interval
from setpoint.depth._pixels import select_pixels
from setpoint.losses import safe
from setpoint.losses._core.arguments import Reduction, Weight
from setpoint.losses._core.fusing import fast_path
from setpoint.losses._core.masks import keep_
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, spread

Convention = Literal["bts", "adabins", "depth_anything"]


class _Form(NamedTuple):
    lam: float
    factor: float = 1.0
    unbiased: bool = False


_DEFAULT_LAM = 0.85
_CONVENTIONS = {
    "bts": _Form(0.85, factor=10.0),
    "adabins": _Form(0.85, factor=10.0, unbiased=True),
    "depth_anything": _Form(0.5),
}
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
        target: True depth, of the same shape. A pixel counts where it is finite and positive.
        lam: From 0 (the RMSE of the logarithms) to 1 (blind to the overall scale). By
            default it is 0.85, or the convention's.
        convention: Reproduces a published loss, `lam` included. `"bts"` is 10 times the default.
            `"adabins"` is that with the variance divided by `n - 1`. `"depth_anything"` has
            `lam=0.5`.
        mask: Boolean. It narrows the valid pixels.
        weight: Weighs the two means, and multiplies the loss by its own mean.
        reduction: `"mean"` pools the batch. `"sample_mean"` and `"none"` take the loss per
            sample. There is no `"sum"`.
    """
    form = _form(lam, convention)
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction, pooled=True)
    value = fast_path(_plain, _fused, pixels, pred, target, form=form)
    return pixels.pool(value if form.factor == 1 else form.factor * value)


def log_errors(pixels: Selection, pred: Tensor, target: Tensor) -> Tensor:
    """`log(pred / target)`, and 0 at the invalid pixels."""
    return safe.log(pixels.keep(pred, 1) / pixels.keep(target, 1), eps=_LEAST_RATIO)


def _form(lam: float | None, convention: str | None) -> _Form:
    lam = None if lam is None else unit_interval(lam, "lam")
    if convention is None:
        return _Form(_DEFAULT_LAM if lam is None else lam)
    one_of(convention, "convention", _CONVENTIONS)
    form = _CONVENTIONS[convention]
    if lam is not None and lam != form.lam:
        raise ValueError(
            f"convention={convention!r} has lam={form.lam}, got lam={lam}. Pass only one of them."
        )
    return form


def _bessel(pixels: Selection) -> Tensor:
    count = pixels.count()
    return count.clamp_min(1) / (count - 1).clamp_min(1)


def _plain(pixels: Selection, pred: Tensor, target: Tensor, *, form: _Form) -> Tensor:
    # The centred form cannot cancel to a negative number, as `mean(d^2) - mean(d)^2` can.
    centred, mean = pixels.centred(log_errors(pixels, pred, target))
    variance = pixels.average(centred.square())
    if form.unbiased:
        variance = variance * _bessel(pixels)
    return safe.sqrt(variance + (1 - form.lam) * mean.square())


def _fused(
    pixels: Selection, pred: Tensor, target: Tensor, *, form: _Form
) -> tuple[Tensor, Tensor, Tensor]:
    ratios = pred / pixels.keep(target, 1)
    divisors = ratios.masked_fill(ratios <= _LEAST_RATIO, 1).mul_(target)
    # The floor is where the line that continues the logarithm meets a ratio of 0.
    logs = ratios.clamp_min(_LEAST_RATIO * math.exp(-_LEAST_RATIO)).log_()
    errors = keep_(logs.add_(ratios.clamp_max_(0)), pixels.valid)

    # With `q = d - lam * mean(d)`, the square is `mean(q^2) + lam * (1 - lam) * mean(d)^2`, which
    # cannot cancel. Bessel's factor amounts to another `lam` and a factor on the whole.
    bessel = _bessel(pixels) if form.unbiased else 1
    mean = pixels.average(errors)
    shift = (1 - (1 - form.lam) / bessel) * mean
    keep_(errors.sub_(spread(shift, errors)), pixels.valid)
    square = pixels.average(errors.square()).addcmul_(shift, mean.sub_(shift))
    value = (square * bessel if form.unbiased else square).sqrt()
    slope = keep_(pixels.weighted(errors).div_(divisors), pixels.valid)
    divisor = safe.as_divisor(pixels.weight_sum() * value)
    return value, slope, divisor / bessel if form.unbiased else divisor


class SILogLoss(Loss):
    """`silog_loss` as a module."""

    function = staticmethod(silog_loss)
    pooled = True

    def __init__(
        self,
        *,
        lam: float | None = None,
        convention: Convention | None = None,
        weight: Weight = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        _form(lam, convention)
        self._hold(lam=lam, convention=convention)

"""The scale-invariant logarithmic loss."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from setpoint.depth._pixels import select_pixels
from setpoint.losses import safe
from setpoint.losses._core.arguments import Reduction, Weight, check_choice, check_fraction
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
    lam: float = _DEFAULT_LAM,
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
        lam: From 0 (the RMSE of the logarithms) to 1 (blind to the overall scale).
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
    """`log(pred / target)`, which is finite but meaningless at the invalid pixels."""
    return safe.log(pixels.keep(pred) / pixels.fill(target, 1), eps=_LEAST_RATIO)


def _form(lam: float, convention: str | None) -> _Form:
    check_fraction("lam", lam)
    if convention is None:
        return _Form(lam)
    check_choice("convention", convention, _CONVENTIONS)
    form = _CONVENTIONS[convention]
    if lam != form.lam and lam != _DEFAULT_LAM:
        raise ValueError(
            f"convention={convention!r} has lam={form.lam}, got lam={lam}. Pass only one of them."
        )
    return form


def _bessel(pixels: Selection) -> Tensor:
    count = pixels.count()
    return count / (count - 1).clamp_min(1)


def _plain(pixels: Selection, pred: Tensor, target: Tensor, *, form: _Form) -> Tensor:
    # The centred form cannot cancel to a negative number, as `mean(d^2) - mean(d)^2` can.
    centred, mean = pixels.centred(log_errors(pixels, pred, target))
    variance = pixels.average(centred.square())
    if form.unbiased:
        variance = variance * _bessel(pixels)
    return safe.sqrt(variance + (1 - form.lam) * mean.square())


def _fused(
    pixels: Selection, pred: Tensor, target: Tensor, *, form: _Form
) -> tuple[Tensor, Tensor]:
    ratios = keep_(pred / target, pixels.valid)
    divisors = functional.threshold(ratios, _LEAST_RATIO, 1).mul_(target)
    floored = ratios.clamp_min(_LEAST_RATIO)
    errors = keep_(ratios.sub_(floored).add_(floored.log_()), pixels.valid)

    mass = pixels.mass()
    mean = pixels.total(errors).div_(mass)
    centred = keep_(errors.sub_(spread(mean, errors)), pixels.valid)
    variance = pixels.total(torch.square(centred, out=floored)).div_(mass)
    if form.unbiased:
        bessel = _bessel(pixels)
        variance.mul_(bessel)
        centred.mul_(spread(bessel, centred))
    value = variance.addcmul_(mean, mean, value=1 - form.lam).relu_().sqrt_()

    slope = pixels.weighted(centred.add_(spread(mean, centred), alpha=1 - form.lam)).div_(divisors)
    # At a value of 0 the gradient is 0.
    slope.div_(spread(functional.threshold(mass.mul_(value), 0, math.inf), slope))
    return value, keep_(slope, pixels.valid)


class SILogLoss(Loss):
    """`silog_loss` as a module."""

    function = staticmethod(silog_loss)
    pooled = True

    def __init__(
        self,
        *,
        lam: float = _DEFAULT_LAM,
        convention: Convention | None = None,
        weight: Weight = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        _form(lam, convention)
        self._hold(lam=lam, convention=convention)

"""Depth losses that are a mean over pixels."""

from torch import Tensor

from setpoint.depth._pixels import select_pixels
from setpoint.losses._arguments import Reduction, Weight
from setpoint.losses._module import Loss


def l1_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Absolute error, `abs(pred - target)`."""
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction)
    return pixels.reduce(pixels.keep(pred - target).abs())


class L1Loss(Loss):
    """`l1_loss` as a module."""

    function = staticmethod(l1_loss)


def l2_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Squared error, `(pred - target)^2`."""
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction)
    return pixels.reduce(pixels.keep(pred - target).square())


class L2Loss(Loss):
    """`l2_loss` as a module."""

    function = staticmethod(l2_loss)


def relative_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Relative error, `abs(pred - target) / target`."""
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction)
    return pixels.reduce(pixels.keep(pred - target).abs() / pixels.fill(target, 1))


class RelativeLoss(Loss):
    """`relative_loss` as a module."""

    function = staticmethod(relative_loss)


def inverse_depth_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`abs(pred - 1 / target)`, for a network that predicts inverse depth."""
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction)
    return pixels.reduce(pixels.keep(pred - pixels.fill(target, 1).reciprocal()).abs())


class InverseDepthLoss(Loss):
    """`inverse_depth_loss` as a module."""

    function = staticmethod(inverse_depth_loss)

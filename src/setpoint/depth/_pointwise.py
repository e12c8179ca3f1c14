"""Depth losses that are a mean over pixels."""

from torch import Tensor
from torch.nn import functional

from setpoint._validate import positive_number
from setpoint.depth._pixels import select_pixels
from setpoint.losses._core.arguments import Reduction, Weight, matched
from setpoint.losses._core.modules import Loss
from setpoint.losses._regression import by_torch
from setpoint.losses._vectors import reduce_with_confidence

# berHu's threshold is a divisor, and is 0 for a perfect prediction.
_LEAST_THRESHOLD = 1e-30
_DEFAULT_FRACTION = 0.2


def l1_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Absolute error, `abs(pred - target)`. The other depth losses share its arguments.

    `pred` and `target` have one shape, usually `(B, 1, H, W)` or `(B, H, W)`. A pixel counts where
    its target is finite and positive, and `mask` narrows that. See `setpoint.losses.mse_loss`.
    """
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction)
    return pixels.reduce(pixels.keep(pred - target).abs())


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
    return by_torch(functional.mse_loss, pixels, pred, target)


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
    return pixels.reduce(pixels.keep(pred - target).abs() / pixels.keep(target, 1))


def inverse_depth_loss(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`abs(pred - 1 / target)`: `pred` is inverse depth and `target` is depth."""
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction)
    # Holes are dropped from the residuals, so only a gradient for the target needs them filled.
    target = pixels.keep(target, 1) if target.requires_grad else target
    return pixels.reduce(pixels.keep(pred - target.reciprocal()).abs())


def berhu_loss(
    pred: Tensor,
    target: Tensor,
    *,
    fraction: float | None = None,
    threshold: float | None = None,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The reverse Huber loss (Laina et al., 2016): `e` up to `c`, then `(e^2 + c^2) / (2 c)`.

    `e` is `abs(pred - target)`. Under every reduction, `c` is `fraction` (by default 0.2) of the
    largest valid error in the batch, and has no gradient. A `threshold` fixes `c` instead, which
    makes the loss independent of how the batch is split.
    """
    if fraction is not None and threshold is not None:
        raise ValueError(
            f"fraction and threshold both set berHu's `c`, got fraction={fraction} and "
            f"threshold={threshold}. Pass only one of them."
        )
    fraction = _DEFAULT_FRACTION if fraction is None else positive_number(fraction, "fraction")
    knee: Tensor | float = 1.0 if threshold is None else positive_number(threshold, "threshold")
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction)
    errors = pixels.keep(pred - target).abs()
    if threshold is None and errors.numel():
        # In the graph, the threshold would reward the worst pixel for getting worse.
        knee = (fraction * errors.detach().amax()).clamp_min(_LEAST_THRESHOLD)
    return pixels.reduce(errors + (errors - knee).relu().square() * (0.5 / knee))


def confidence_loss(
    pred: Tensor,
    target: Tensor,
    confidence: Tensor,
    *,
    alpha: float = 0.2,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`confidence * abs(pred - target) - alpha * log(confidence)`, for each pixel of a depth map.

    `confidence` has the shape of `pred` and is positive, usually `1 + exp(x)` for a network output
    `x`. Its best value is `alpha / abs(pred - target)`, so **this loss can be negative**, and is
    not 0 at a perfect prediction. For point maps, use `setpoint.losses.confidence_loss`.
    """
    alpha = positive_number(alpha, "alpha")
    pred, target, confidence = matched(pred=pred, target=target, confidence=confidence)
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction)
    return reduce_with_confidence(pixels, pixels.keep(pred - target).abs(), confidence, alpha)


class L1Loss(Loss, function=l1_loss): ...


class L2Loss(Loss, function=l2_loss): ...


class RelativeLoss(Loss, function=relative_loss): ...


class InverseDepthLoss(Loss, function=inverse_depth_loss): ...


class BerHuLoss(Loss, function=berhu_loss): ...


class ConfidenceLoss(Loss, function=confidence_loss): ...

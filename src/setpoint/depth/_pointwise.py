"""Depth losses that are a mean over pixels."""

from torch import Tensor
from torch.nn import functional

from setpoint._validate import positive_number
from setpoint.depth._pixels import select_pixels
from setpoint.losses._core.arguments import Reduction, Weight, matched
from setpoint.losses._core.confidence import LossWithConfidence, reduce_with_confidence
from setpoint.losses._core.modules import Loss
from setpoint.losses._regression import by_torch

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
    """Absolute error, `abs(pred - target)`, in the target's units.

    Args:
        pred: Predicted depth, usually `(B, 1, H, W)` or `(B, H, W)`.
        target: True depth, of the same shape. A pixel counts where it is finite and positive.
        mask: Boolean. It narrows the valid pixels, and broadcasts to that shape.
        weight: A number, or a tensor that broadcasts to that shape.
        reduction: As for `setpoint.losses.mse_loss`.

    Returns:
        The loss in float32, or in float64 if an input is. It is 0 if no pixel is valid.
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
    """Squared error, `(pred - target)^2`. The arguments are those of `l1_loss`."""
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
    """Relative error, `abs(pred - target) / target`. The arguments are those of `l1_loss`."""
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
    """`abs(pred - 1 / target)`: `pred` is inverse depth and `target` is depth.

    The other arguments are those of `l1_loss`.
    """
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
    makes the loss independent of how the batch is split. The other arguments are those of
    `l1_loss`.
    """
    fraction, threshold = _berhu_options(fraction, threshold)
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction)
    errors = pixels.keep(pred - target).abs()
    knee: Tensor | float = 1.0 if threshold is None else threshold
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
    not 0 at a perfect prediction. The other arguments are those of `l1_loss`. For point maps, as
    in DUSt3R, use `setpoint.losses.confidence_loss`.
    """
    alpha = positive_number(alpha, "alpha")
    pred, target, confidence = matched(pred=pred, target=target, confidence=confidence)
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction)
    return reduce_with_confidence(pixels, pixels.keep(pred - target).abs(), confidence, alpha)


def _berhu_options(fraction: float | None, threshold: float | None) -> tuple[float, float | None]:
    if fraction is not None and threshold is not None:
        raise ValueError(
            f"fraction and threshold both set berHu's `c`, got fraction={fraction} and "
            f"threshold={threshold}. Pass only one of them."
        )
    return (
        _DEFAULT_FRACTION if fraction is None else positive_number(fraction, "fraction"),
        None if threshold is None else positive_number(threshold, "threshold"),
    )


class L1Loss(Loss):
    """`l1_loss` as a module."""

    function = staticmethod(l1_loss)


class L2Loss(Loss):
    """`l2_loss` as a module."""

    function = staticmethod(l2_loss)


class RelativeLoss(Loss):
    """`relative_loss` as a module."""

    function = staticmethod(relative_loss)


class InverseDepthLoss(Loss):
    """`inverse_depth_loss` as a module."""

    function = staticmethod(inverse_depth_loss)


class BerHuLoss(Loss):
    """`berhu_loss` as a module."""

    function = staticmethod(berhu_loss)

    def __init__(
        self,
        *,
        fraction: float | None = None,
        threshold: float | None = None,
        weight: Weight = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        _berhu_options(fraction, threshold)
        self._hold(fraction=fraction, threshold=threshold)


class ConfidenceLoss(LossWithConfidence):
    """`confidence_loss` as a module."""

    function = staticmethod(confidence_loss)

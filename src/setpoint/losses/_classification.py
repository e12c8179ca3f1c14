"""Cross-entropy and the focal loss."""

import torch
from torch import Tensor
from torch.nn import functional

from setpoint._validate import non_negative_number, unit_interval
from setpoint.losses._compiled_softmax import LabelLogProbability
from setpoint.losses._core.arguments import Reduction, Weight
from setpoint.losses._core.execution import exp, exp_, is_plain_compiled
from setpoint.losses._core.fusing import fast_path
from setpoint.losses._core.masks import keep_
from setpoint.losses._core.selection import Selection, nonzero, spread
from setpoint.losses._labels import (
    ClassWeight,
    Labelled,
    LabelLoss,
    LabelRange,
    class_weights,
    labelled,
    looked_up,
)
from setpoint.losses._mean_cross_entropy import can_fuse_mean, mean_cross_entropy

# A power below 1 has an infinite slope at 0.
_LEAST_DOUBT = 1e-12
# Beyond this, softplus is a straight line even in float64.
_STRAIGHT_FROM = 40.0


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    class_weight: ClassWeight = None,
    label_smoothing: float = 0.0,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`-log p`, where `p` is the softmax probability of the label. It matches torch's.

    Args:
        logits: `(B, C, ...)`, with classes on axis 1. With one channel the loss is binary, and
            the logit is that of label 1.
        labels: Class indices of any integer dtype, `(B, ...)` or `(B, 1, ...)`; or probabilities
            in the shape of `logits`.
        ignore_index: The label of the pixels that do not count, whatever their logits hold.
        class_weight: One weight for each class, or two for a binary loss. As in torch, a mean
            divides by the summed weights of the labels, unless those are probabilities over
            several channels.
        label_smoothing: The share of each label that is spread evenly over the classes.
        mask: Boolean, True where a pixel counts. It broadcasts to `(B, ...)` or `(B, 1, ...)`.
        weight: A number, or a tensor that broadcasts as `mask` does.
        reduction: As for `mse_loss`, over pixels. `"none"` gives shape `(B, ...)`.

    Returns:
        The loss in float32, or in float64 if an input is. It is 0 if nothing is labelled.
    """
    smoothing = unit_interval(label_smoothing, "label_smoothing")
    is_usual = mask is None and weight is None and class_weight is None and reduction == "mean"
    if is_usual and not smoothing and can_fuse_mean(logits, labels, ignore_index):
        return mean_cross_entropy(_usual, logits, labels, ignore_index)
    batch = labelled(logits, labels, ignore_index, mask, weight, reduction, any_sum=True)
    return _classification(batch, class_weight, smoothing, 0.0, None)


def _usual(logits: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    batch = labelled(logits, labels, ignore_index, None, None, "mean")
    return batch.pixels.reduce(_softmax_focal(batch.pixels, logits, batch.labels))


def focal_loss(
    logits: Tensor,
    labels: Tensor,
    gamma: float = 2.0,
    *,
    alpha: float | None = None,
    ignore_index: int = -100,
    class_weight: ClassWeight = None,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`-(1 - p)^gamma log p` (Lin et al., 2017): cross-entropy that discounts easy pixels.

    `alpha` is for binary logits: it multiplies the loss of label 1, and `1 - alpha` that of label
    0. RetinaNet has 0.25. The other arguments are those of `cross_entropy`, which is `gamma=0`.
    """
    gamma, alpha = _focal_options(gamma, alpha)
    batch = labelled(logits, labels, ignore_index, mask, weight, reduction)
    if alpha is not None and logits.shape[1] != 1:
        raise ValueError(
            f"alpha is for logits with one channel, got {logits.shape[1]}. Use `class_weight`."
        )
    return _classification(batch, class_weight, 0.0, gamma, alpha)


def _focal_options(gamma: float, alpha: float | None) -> tuple[float, float | None]:
    gamma = non_negative_number(gamma, "gamma")
    return gamma, None if alpha is None else unit_interval(alpha, "alpha")


def _classification(
    batch: Labelled, class_weight: ClassWeight, smoothing: float, gamma: float, alpha: float | None
) -> Tensor:
    classes = batch.logits.shape[1]
    weights = class_weights(class_weight, max(classes, 2), batch.logits)
    if classes == 1:
        losses, shares = _binary(batch, weights, smoothing, gamma, alpha)
    elif batch.labels.is_floating_point():
        losses, shares = _of_probabilities(batch, batch.labels, weights, smoothing, gamma), None
    else:
        with LabelRange(classes):
            losses, shares = _of_indices(batch, weights, smoothing, gamma)
    pixels = batch.pixels
    if pixels.reduction == "none":
        return pixels.collect(pixels.weighted(losses).squeeze(1))
    if shares is None or pixels.reduction == "sum":
        return pixels.reduce(losses)
    shares = pixels.keep(shares)
    mass = pixels.total(shares) if pixels.reduction == "weighted_mean" else pixels.sum(shares)
    return pixels.collect(pixels.total(losses) / nonzero(mass), mass)


def _binary(
    batch: Labelled, weights: Tensor | None, smoothing: float, gamma: float, alpha: float | None
) -> tuple[Tensor, Tensor | None]:
    """Each pixel's loss, and its label's class weight."""
    logits, labels, pixels = batch
    shares = None if weights is None else weights[0] + labels * (weights[1] - weights[0])
    if weights is None and gamma:
        losses = fast_path(
            _sigmoid_focal, _sigmoid_focal_fused, pixels, logits, labels, gamma=gamma
        )
    elif weights is None:
        smoothed = labels * (1 - smoothing) + smoothing / 2 if smoothing else labels
        losses = _sigmoid_focal(pixels, logits, smoothed, gamma=0)
    else:
        # As two classes, of which the first has a logit of 0.
        both = batch._replace(logits=torch.cat([torch.zeros_like(logits), logits], 1))
        losses = _of_probabilities(both, torch.cat([1 - labels, labels], 1), weights, smoothing, 0)
        if gamma:
            losses = losses * _sigmoid_discount(pixels.keep(logits), labels, gamma)
    return losses if alpha is None else losses * (labels * (2 * alpha - 1) + (1 - alpha)), shares


def _sigmoid_focal(pixels: Selection, logits: Tensor, labels: Tensor, *, gamma: float) -> Tensor:
    logits = pixels.keep(logits)
    losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return pixels.discard(losses * _sigmoid_discount(logits, labels, gamma) if gamma else losses)


def _sigmoid_discount(logits: Tensor, labels: Tensor, gamma: float) -> Tensor:
    return _discount(torch.addcmul(labels, logits.sigmoid(), 1 - 2 * labels), gamma)


def _sigmoid_focal_fused(
    pixels: Selection, logits: Tensor, labels: Tensor, *, gamma: float
) -> tuple[Tensor, Tensor]:
    losses = functional.softplus(logits, threshold=_STRAIGHT_FROM)
    losses.addcmul_(logits, labels, value=-1)
    p = logits.sigmoid()
    signed = torch.addcmul(p, p, labels, value=-2)
    doubt, power = _doubt_and_power(signed + labels, gamma)
    # The slope is power * (doubt * (p - label) + gamma * loss * the slope of doubt).
    signed.addcmul_(signed, p, value=-1)
    slope = p.sub_(labels).mul_(doubt).addcmul_(signed, losses, value=gamma).mul_(power)
    losses.mul_(doubt).mul_(power)
    return keep_(losses, pixels.valid), keep_(slope, pixels.valid)


def _doubt_and_power(doubt: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Two factors of `_discount`: `1 - p`, which is changed in place, and its power `gamma - 1`."""
    return doubt, doubt if gamma == 2 else doubt.clamp_min_(_LEAST_DOUBT).pow(gamma - 1)


def _of_probabilities(
    batch: Labelled, labels: Tensor, weights: Tensor | None, smoothing: float, gamma: float
) -> Tensor:
    """Each pixel's loss, as a sum over all of the classes."""
    logs = batch.pixels.keep(batch.logits).log_softmax(1)
    if smoothing:
        labels = labels * (1 - smoothing) + smoothing / logs.shape[1]
    if weights is not None:
        labels = labels * spread(weights[None], labels)
    if gamma:
        logs = logs * _discount(-logs.expm1(), gamma)
    return batch.pixels.discard(-(labels * logs).sum(1, keepdim=True))


def _of_indices(
    batch: Labelled, weights: Tensor | None, smoothing: float, gamma: float
) -> tuple[Tensor, Tensor | None]:
    """Each pixel's loss, and its label's class weight."""
    logits, labels = batch.logits, batch.labels
    shares = None if weights is None else looked_up(weights, labels)
    if smoothing and weights is not None:
        one_hot = torch.zeros_like(logits).scatter(1, labels, 1.0)
        return _of_probabilities(batch, one_hot, weights, smoothing, gamma), shares
    losses = fast_path(
        _softmax_focal,
        _softmax_focal_fused,
        batch.pixels,
        logits,
        labels,
        smoothing=smoothing,
        gamma=gamma,
    )
    return losses if shares is None else losses * shares, shares


def _discount(doubt: Tensor, gamma: float) -> Tensor:
    """`(1 - p)^gamma`, from `1 - p`."""
    if gamma == 2:
        return doubt * doubt
    return functional.threshold(doubt, _LEAST_DOUBT, _LEAST_DOUBT).pow(gamma)


def _from_logs(logs: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The label's log probability, mixed with the mean of them all."""
    picked = logs.gather(1, labels)
    return picked.lerp(logs.mean(1, keepdim=True), smoothing) if smoothing else picked


def _softmax_focal(
    pixels: Selection, logits: Tensor, labels: Tensor, *, smoothing: float = 0.0, gamma: float = 0.0
) -> Tensor:
    if is_plain_compiled() and not smoothing:
        logs = LabelLogProbability.apply(logits, labels, pixels.valid)
    else:
        logs = _from_logs(pixels.keep(logits).log_softmax(1), labels, smoothing)
    return pixels.discard(-logs * _discount(-logs.expm1(), gamma) if gamma else -logs)


def _softmax_focal_fused(
    pixels: Selection, logits: Tensor, labels: Tensor, *, smoothing: float, gamma: float
) -> tuple[Tensor, Tensor, Tensor | int]:
    logs = logits.log_softmax(1)
    picked = keep_(_from_logs(logs, labels, smoothing), pixels.valid)
    slope = exp_(logs).scatter_add_(1, labels, logs.new_full((), smoothing - 1).expand_as(labels))
    if smoothing:
        slope.sub_(smoothing / slope.shape[1])
    keep_(slope, pixels.valid)
    if not gamma:
        return picked.neg_(), slope, 1
    p = exp(picked)
    doubt, power = _doubt_and_power(1 - p, gamma)
    steepness = torch.addcmul(doubt, p, picked, value=-gamma).mul_(power)
    return picked.neg_().mul_(doubt).mul_(power), slope, steepness.reciprocal_()


class CrossEntropyLoss(LabelLoss):
    """`cross_entropy` as a module."""

    function = staticmethod(cross_entropy)

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        class_weight: ClassWeight = None,
        label_smoothing: float = 0.0,
        weight: Weight = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        self._hold_labels(ignore_index, class_weight)
        self._hold(label_smoothing=unit_interval(label_smoothing, "label_smoothing"))


class FocalLoss(LabelLoss):
    """`focal_loss` as a module."""

    function = staticmethod(focal_loss)

    def __init__(
        self,
        gamma: float = 2.0,
        *,
        alpha: float | None = None,
        ignore_index: int = -100,
        class_weight: ClassWeight = None,
        weight: Weight = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        gamma, alpha = _focal_options(gamma, alpha)
        self._hold(gamma=gamma, alpha=alpha)
        self._hold_labels(ignore_index, class_weight)

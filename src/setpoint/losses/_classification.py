"""Cross-entropy and the focal loss."""

from torch import Tensor

from setpoint._validate import non_negative_number, unit_interval
from setpoint.losses._core.arguments import Reduction, Weight
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import nonzero
from setpoint.losses._entropies import of_binary, of_indices, of_soft
from setpoint.losses._labels import ClassWeight, Labelled, explaining_range, labelled


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    multilabel: bool = False,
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
            in the shape of `logits`, which sum to 1 over several classes.
        multilabel: Each channel is a binary problem. `labels` has the shape of `logits`, and
            `ignore_index`, `mask`, `weight` and `reduction` act on each logit, as in `mse_loss`.
        ignore_index: The label of the pixels that do not count, whatever their logits hold.
        class_weight: One weight for each channel, or two for a binary loss without `multilabel`.
            As in torch, a mean divides by the summed weights of the labels, unless those are
            probabilities over several classes.
        label_smoothing: The share of each label that is spread evenly over the classes.
        mask: Boolean, True where a pixel counts. It broadcasts to `(B, ...)` or `(B, 1, ...)`.
        weight: A number, or a tensor that broadcasts as `mask` does. For one per sample of
            logits `(B, C)`, pass `(B, 1)`: a single axis is refused, since torch means classes.
        reduction: Over pixels. `"none"` gives shape `(B, ...)`.
    """
    smoothing = unit_interval(label_smoothing, "label_smoothing")
    batch = labelled(
        logits, labels, multilabel, ignore_index, class_weight, mask, weight, reduction
    )
    return _classification(batch, multilabel, smoothing, 0.0, None)


def focal_loss(
    logits: Tensor,
    labels: Tensor,
    gamma: float = 2.0,
    *,
    alpha: float | None = None,
    multilabel: bool = False,
    ignore_index: int = -100,
    class_weight: ClassWeight = None,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`-(1 - p)^gamma log p` (Lin et al., 2017): cross-entropy that discounts easy pixels.

    `alpha` is for binary and multi-label logits: it multiplies the loss of label 1, and `1 - alpha`
    that of label 0. RetinaNet has 0.25. The other arguments are those of `cross_entropy`, which is
    `gamma=0`.
    """
    gamma = non_negative_number(gamma, "gamma")
    alpha = None if alpha is None else unit_interval(alpha, "alpha")
    batch = labelled(
        logits, labels, multilabel, ignore_index, class_weight, mask, weight, reduction
    )
    if alpha is not None and not batch.is_binary:
        raise ValueError(
            f"alpha is for logits with one channel or multilabel=True, got {logits.shape[1]} "
            "classes. Use `class_weight`."
        )
    return _classification(batch, multilabel, 0.0, gamma, alpha)


def _classification(
    batch: Labelled, multilabel: bool, smoothing: float, gamma: float, alpha: float | None
) -> Tensor:
    _, labels, pixels, is_binary, *_ = batch
    entropy = of_binary if is_binary else of_soft if labels.is_floating_point() else of_indices
    losses, shares = explaining_range(batch, entropy, batch, smoothing, gamma)
    if alpha is not None:
        losses = losses * (labels * (2 * alpha - 1) + (1 - alpha))

    if pixels.reduction == "none":
        losses = pixels.weighted(losses)
        return pixels.collect(losses if multilabel else losses.squeeze(1))
    if shares is None or pixels.reduction == "sum":
        return pixels.reduce(losses)
    shares = pixels.keep(shares)
    mass = pixels.total(shares) if pixels.reduction == "weighted_mean" else pixels.sum(shares)
    return pixels.collect(pixels.total(losses) / nonzero(mass), mass)


class CrossEntropyLoss(Loss, function=cross_entropy): ...


class FocalLoss(Loss, function=focal_loss): ...

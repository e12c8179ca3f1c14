"""The Dice and Tversky losses."""

from typing import Any

from torch import Tensor

from setpoint._validate import flag, non_negative_number
from setpoint.losses._class_sums import class_sums
from setpoint.losses._core.arguments import Reduction, Weight
from setpoint.losses._core.masks import times
from setpoint.losses._core.selection import nonzero
from setpoint.losses._labels import (
    ClassWeight,
    LabelLoss,
    class_weights,
    labelled,
)

# Makes the score 1, with a finite gradient, for a class that is neither labelled nor predicted.
_LEAST_SMOOTHING = 1e-18


def dice_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    alpha: float = 0.5,
    beta: float = 0.5,
    smooth: float = 0.0,
    skip_absent: bool = False,
    ignore_index: int = -100,
    class_weight: ClassWeight = None,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`1 - 2 sum(p y) / sum(p + y)` over the valid pixels, averaged over the classes.

    `p` is the softmax of the logits, and `y` the one-hot label. With one channel, `p` is the
    sigmoid and only label 1 is scored. The other arguments are those of `cross_entropy`.

    Args:
        logits: `(B, C, ...)`, with classes on axis 1.
        labels: Class indices, or probabilities in the shape of `logits`.
        alpha: The cost of false positives in Tversky's form, `1 - TP / (TP + alpha FP + beta FN)`.
        beta: The cost of false negatives. With both at 1, the loss is 1 minus the IoU.
        smooth: Added above and below the line of the Dice fraction.
        skip_absent: Average over the classes that have a labelled pixel. Otherwise each other
            class adds a loss of 1, which has no gradient unless `smooth` is above 0. A sample
            with no class left counts as empty.
        class_weight: One weight for each channel, in the average. 0 leaves a class out.
        weight: Weighs the sums, and multiplies the loss by its own mean.
        reduction: `"mean"` pools the batch. `"sample_mean"` and `"none"` take the loss per
            sample. There is no `"sum"`.
    """
    alpha, beta, smooth, skip_absent = _checked(alpha, beta, smooth, skip_absent).values()
    batch = labelled(logits, labels, ignore_index, mask, weight, reduction, pooled=True)
    shares = class_weights(class_weight, logits.shape[1], batch.logits)
    overlap, predicted, true = class_sums(batch)
    if skip_absent:
        shares = times(shares, true.detach().sign())
    smooth = smooth / 2 + _LEAST_SMOOTHING
    union = (beta * true + smooth).add(predicted, alpha=alpha)
    if alpha + beta != 1:
        union = union.add(overlap, alpha=1 - alpha - beta)
    # A score can exceed 1 by rounding.
    losses = (1 - (overlap + smooth) / union).relu()
    if shares is None:
        return batch.pixels.pool(losses.mean(-1))
    total = shares.sum(-1)
    return batch.pixels.pool(
        (losses * shares).sum(-1) / nonzero(total), total.sign() if skip_absent else None
    )


def _checked(alpha: float, beta: float, smooth: float, skip_absent: bool) -> dict[str, Any]:
    return {
        "alpha": non_negative_number(alpha, "alpha"),
        "beta": non_negative_number(beta, "beta"),
        "smooth": non_negative_number(smooth, "smooth"),
        "skip_absent": flag(skip_absent, "skip_absent"),
    }


class DiceLoss(LabelLoss):
    """`dice_loss` as a module."""

    function = staticmethod(dice_loss)
    pooled = True

    def __init__(
        self,
        *,
        alpha: float = 0.5,
        beta: float = 0.5,
        smooth: float = 0.0,
        skip_absent: bool = False,
        ignore_index: int = -100,
        class_weight: ClassWeight = None,
        weight: Weight = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        self._hold(**_checked(alpha, beta, smooth, skip_absent))
        self._hold_labels(ignore_index, class_weight)

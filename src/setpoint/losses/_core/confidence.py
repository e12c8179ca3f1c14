"""Errors weighed by a predicted confidence, for depth maps and for points."""

from torch import Tensor

from setpoint._validate import positive_number
from setpoint.losses import safe
from setpoint.losses._core.arguments import Reduction, Weight
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection


def reduce_with_confidence(
    selection: Selection, errors: Tensor, confidence: Tensor, alpha: float
) -> Tensor:
    """Reduce `confidence * errors - alpha * log(confidence)`. `errors` are 0 where invalid."""
    confidence = selection.keep(confidence, 1)
    # A negative confidence must not turn the error into a reward.
    return selection.reduce((confidence.relu() * errors).sub(safe.log(confidence), alpha=alpha))


class LossWithConfidence(Loss):
    """A loss that takes a confidence as its third input."""

    def __init__(
        self, *, alpha: float = 0.2, weight: Weight = None, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        self._hold(alpha=positive_number(alpha, "alpha"))

    def forward(  # type: ignore[override]
        self,
        pred: Tensor,
        target: Tensor,
        confidence: Tensor,
        *,
        mask: Tensor | None = None,
        weight: Weight = None,
    ) -> Tensor:
        """Compute the loss. A `weight` given here replaces the module's own."""
        return self.function(pred, target, confidence, mask=mask, **self._options(weight=weight))

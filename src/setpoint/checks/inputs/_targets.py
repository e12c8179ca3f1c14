"""What each prediction is compared with, and what it would be if it were perfect."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from setpoint.checks.inputs import _values as values
from setpoint.checks.inputs._masks import Mask
from setpoint.checks.running._tensors import Inputs
from setpoint.checks.running._trace import Trace

_CONFIDENT = 20.0  # In float32, the sigmoid of this logit is exactly 1.
_TAKE_LOGITS = ("sigmoid", "softmax", "softplus", "logits", "cross_entropy")


@dataclass(frozen=True)
class Prediction:
    name: str
    bounded: bool  # Whether it stays in [0, 1].
    simplex: int | None  # The axis along which it, or its `exp` if `logarithmic`, sums to 1.
    logarithmic: bool
    target: str = ""  # An input of its shape, or its labels.
    class_axis: int | None = None  # The axis that the labels index.
    link: str | None = None  # The function that turns the target into it: "logit" or "log".

    @classmethod
    def of(cls, name: str, pred: Tensor) -> "Prediction":
        of_exp = values.simplex_axis(pred.exp())
        simplex = of_exp or values.simplex_axis(pred)
        return cls(name, values.in_unit_range(pred), simplex, bool(of_exp))

    @property
    def is_plain(self) -> bool:
        """Whether it is meant to equal its target, and is not a score or a distribution."""
        return bool(self.target) and not (self.link or self.class_axis or self.simplex)

    def paired(self, inputs: Inputs, name: str, trace: Trace) -> "Prediction | None":
        """With the input `name` as its target, or `None` if that does not fit."""
        pred, target = inputs[self.name], inputs[name]
        link = "log" if self.logarithmic else None
        if values.squeezed(target.shape) == values.squeezed(pred.shape):
            calls = trace.reading(self.name)
            is_score = any(word in call.name for call in calls for word in _TAKE_LOGITS)
            if is_score and not (link or self.bounded) and values.in_unit_range(target):
                is_soft = values.simplex_axis(target) and not values.is_binary(target)
                link = "log" if is_soft else "logit"
            return replace(self, target=name, link=link)
        axes = values.class_axes(pred, target)
        if not (axes and target.numel() and target.dtype != torch.bool and values.is_whole(target)):
            return None
        # Scores within 1 of 0 are probabilities or cosines.
        link = link or ("logit" if pred.abs().max() > 1 else None)
        return replace(self, target=name, class_axis=axes[-1 if pred.ndim == 3 else 0], link=link)

    def perfect(self, inputs: Inputs, masks: list[Mask]) -> Tensor:
        """The prediction that the target asks for. It stays as it is where that is unknown."""
        pred, target = inputs[self.name], inputs[self.target]
        if (axis := self.class_axis) is not None:
            index = target.long().reshape(*pred.shape[:axis], 1, *pred.shape[axis + 1 :])
            known = (index >= 0) & (index < pred.shape[axis])
            truth = torch.zeros_like(pred).scatter(axis, index * known, 1.0)
        else:
            truth = target.reshape(pred.shape).to(pred.dtype)
            known = truth.isfinite()
            for mask in (mask for mask in masks if self.name in mask.governs):
                known = known if (valid := mask.over(inputs, self.name)) is None else known & valid
        truth = getattr(truth, self.link)().clamp(-_CONFIDENT, _CONFIDENT) if self.link else truth
        return truth.where(known, pred)

"""What each prediction is compared with, and what it would be if it were perfect."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from setpoint.checks.inputs._masks import Mask
from setpoint.checks.inputs._values import (
    bounds,
    class_axes,
    in_unit_range,
    is_binary,
    is_whole,
    magnitude,
    noise,
    simplex_axis,
    squeezed,
)
from setpoint.checks.running._subject import Sample, Subject
from setpoint.checks.running._tensors import Inputs

# In float32, the sigmoid of this logit is exactly 1.
_CONFIDENT = 20.0


@dataclass(frozen=True)
class Prediction:
    """A differentiated input and what it is compared with.

    Attributes:
        bounded: Whether it stays in [0, 1].
        simplex: The axis along which it, or its `exp` if `logarithmic`, sums to 1.
        target: An input of its shape, or its labels.
        class_axis: The axis that `target` indexes, if it holds labels.
        shifted: Whether it predicts the next label, as in a language model.
        link: What turns the target into a prediction: `"same"`, `"logit"` or `"log"`.
        pull: 1 if the loss draws it to the target, -1 if it drives it away, and else 0.
    """

    name: str
    bounded: bool
    simplex: int | None
    logarithmic: bool
    target: str | None = None
    class_axis: int | None = None
    shifted: bool = False
    link: str = "same"
    pull: int = 0

    @classmethod
    def of(cls, name: str, pred: Tensor) -> "Prediction":
        logarithmic = bounds(pred)[1] <= 0 and simplex_axis(pred.exp()) is not None
        simplex = simplex_axis(pred.exp() if logarithmic else pred)
        return cls(name, in_unit_range(pred), simplex, logarithmic)

    def truth(self, inputs: Inputs, masks: list[Mask]) -> tuple[Tensor, Tensor]:
        """The target, laid out as the prediction, and where it is known."""
        pred, target = inputs[self.name], inputs[self.target or self.name]
        if (axis := self.class_axis) is not None:
            index = target.reshape(*pred.shape[:axis], 1, *pred.shape[axis + 1 :]).long()
            index = index.roll(-1, 1) if self.shifted else index
            known = (index >= 0) & (index < pred.shape[axis])
            return torch.zeros_like(pred).scatter(axis, index * known, 1.0), known.expand_as(pred)
        truth = target.reshape(pred.shape).to(pred.dtype)
        known = truth.isfinite()
        for mask in masks:
            applies = self.name in mask.governs or mask.certain
            if applies and (valid := mask.over(inputs, self.name)) is not None:
                known = known & valid
        return truth, known

    def perfect(self, inputs: Inputs, masks: list[Mask]) -> Tensor:
        truth, known = self.truth(inputs, masks)
        if self.link != "same":
            truth = truth.log() if self.link == "log" else truth.logit()
            truth = truth.clamp(-_CONFIDENT, _CONFIDENT)
        return truth.where(known, inputs[self.name])


def pair(
    subject: Subject, sample: Sample, masks: list[Mask], alone: Prediction, others: list[str]
) -> Prediction:
    """Find the target of `alone` among `others`. Without a pull, it is the first that fits."""

    def meeting(name: str) -> float:
        calls = enumerate(sample.trace.calls)
        return next((i for i, call in calls if {name, alone.name} <= call.sources), math.inf)

    fitting = []
    for name in sorted(others, key=meeting):
        for reading in _readings(sample.inputs, masks, replace(alone, target=name)):
            if len(fitting) < 6 and (pull := _pull(subject, sample, masks, reading)):
                return replace(reading, pull=pull)
            fitting.append(reading)
    return fitting[0] if fitting else alone


def _readings(inputs: Inputs, masks: list[Mask], role: Prediction) -> Iterator[Prediction]:
    """The ways in which the prediction could stand for the target."""
    pred, target = inputs[role.name], inputs[role.target or ""]
    if squeezed(target.shape) == squeezed(pred.shape):
        truth, known = role.truth(inputs, masks)
        chances = in_unit_range(truth[known]) and not role.bounded
        classes = chances and is_binary(truth[known])
        logs = role.logarithmic or (not classes and simplex_axis(truth) is not None)
        linked = [replace(role, link="log" if logs else "logit")] * chances
        yield from [*linked, role] if classes or logs else [role, *linked]
    elif target.numel() and is_whole(target):
        # Scores within 1 of 0 are probabilities or cosines.
        link = "log" if role.logarithmic else "logit" if pred.abs().max() > 1 else "same"
        for axis in class_axes(pred, target):
            yield replace(role, class_axis=axis, link=link)
            if axis == pred.ndim - 1 == 2:
                yield replace(role, class_axis=axis, link=link, shifted=True)


def _pull(subject: Subject, sample: Sample, masks: list[Mask], role: Prediction) -> int:
    truth, known = role.truth(sample.inputs, masks)
    if is_binary(truth[known]) and (role.class_axis or role.bounded or role.link != "same"):
        one_hot = role.class_axis is not None or simplex_axis(truth) is not None
        gradient = sample.outcome.gradients[role.name].where(known, 0)
        return _by_signs(gradient[truth == 1], gradient[truth == 0], one_hot=one_hot)
    best = role.perfect(sample.inputs, masks)
    away = sample.inputs[role.name] - best
    away = away if away.any() else (noise(best) - 0.5) * magnitude(best)

    def rise(side: int) -> float:
        points = [best + side * share * away for share in (0.1, 0.6)]
        if role.logarithmic and role.simplex is not None:
            points = [point.log_softmax(role.simplex) for point in points]
        runs = (subject.run({**sample.inputs, role.name: p}, backward=False) for p in points)
        near, far = (outcome.total for outcome in runs)
        return 0.0 if math.isclose(near, far, rel_tol=1e-6) else far - near

    # An extreme rises or falls on both sides. The far side may be outside the loss's domain.
    here = rise(1)
    if not abs(here) > 0 or rise(-1) * here <= 0:
        return 0
    return 1 if here > 0 else -1


def _by_signs(at_ones: Tensor, at_zeros: Tensor, *, one_hot: bool) -> int:
    """A loss of classes raises the scores of the right ones, and lowers the others."""

    def share(gradient: Tensor) -> float:
        return float(gradient.relu().sum() / gradient.abs().sum())

    for pull in (1, -1):
        # A softmax can raise a wrong class at the cost of a worse one.
        others = not (pull * at_zeros).sum() < 0 if one_hot else share(pull * at_zeros) >= 0.9
        if share(-pull * at_ones) >= 0.9 and others:
            return pull
    return 0

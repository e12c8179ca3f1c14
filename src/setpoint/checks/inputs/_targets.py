"""What each prediction is compared with, and what it would be if it were perfect."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from setpoint.checks.inputs import _values as values
from setpoint.checks.inputs._masks import Mask
from setpoint.checks.running._subject import Sample, Subject
from setpoint.checks.running._tensors import Inputs

_CONFIDENT = 20.0  # In float32, the sigmoid of this logit is exactly 1.


@dataclass(frozen=True)
class Prediction:
    name: str
    bounded: bool  # Whether it stays in [0, 1].
    simplex: int | None  # The axis along which it, or its `exp` if `logarithmic`, sums to 1.
    logarithmic: bool
    target: str = ""  # An input of its shape, or its labels.
    class_axis: int | None = None  # The axis that the labels index.
    shifted: bool = False  # Whether it predicts the next label, as in a language model.
    link: str | None = None  # The function that turns the target into it: "logit" or "log".
    pull: int = 0  # 1 if the loss draws it to the target, and -1 if it drives it away.

    @classmethod
    def of(cls, name: str, pred: Tensor) -> "Prediction":
        of_exp = values.simplex_axis(pred.exp())
        simplex = of_exp or values.simplex_axis(pred)
        return cls(name, values.in_unit_range(pred), simplex, bool(of_exp))

    def truth(self, inputs: Inputs, masks: list[Mask]) -> tuple[Tensor, Tensor]:
        """The target, laid out as the prediction, and where it is known."""
        pred, target = inputs[self.name], inputs[self.target]
        if (axis := self.class_axis) is not None:
            index = target.roll(-1 if self.shifted else 0, -1).long()
            index = index.reshape(*pred.shape[:axis], 1, *pred.shape[axis + 1 :])
            known = (index >= 0) & (index < pred.shape[axis])
            return torch.zeros_like(pred).scatter(axis, index * known, 1.0), known.expand_as(pred)
        known = (truth := target.reshape(pred.shape).to(pred.dtype)).isfinite()
        for mask in (mask for mask in masks if self.name in mask.governs or mask.certain):
            known = known if (valid := mask.over(inputs, self.name)) is None else known & valid
        return truth, known

    def perfect(self, inputs: Inputs, masks: list[Mask]) -> Tensor:
        truth, known = self.truth(inputs, masks)
        truth = getattr(truth, self.link)().clamp(-_CONFIDENT, _CONFIDENT) if self.link else truth
        return truth.where(known, inputs[self.name])


def pair(
    subject: Subject, sample: Sample, masks: list[Mask], alone: Prediction, others: list[str]
) -> Prediction:
    """Find the target of `alone` among `others`. Without a pull, it is the first that fits."""
    calls, is_unseen = sample.trace.reading(alone.name), not sample.trace.is_complete

    def meeting(name: str) -> float:
        return next((i for i, call in enumerate(calls) if name in call.sources), math.inf)

    met = sorted((n for n in others if meeting(n) < math.inf or is_unseen), key=meeting)
    readings = [r for name in met for r in _readings(sample, masks, replace(alone, target=name))]
    tried: dict[Prediction, float] = {}
    for role in readings[:6]:
        pull, strength = _pull(subject, sample, masks, role)
        tried[replace(role, pull=pull)] = strength
        # A weak pull can be chance, so the search goes on.
        if pull > 0 and strength > 0.2:
            break
    return max(tried, key=lambda role: (abs(role.pull), tried[role], role.pull), default=alone)


def _readings(sample: Sample, masks: list[Mask], role: Prediction) -> Iterator[Prediction]:
    """The ways in which the prediction could stand for the target, the likeliest first."""
    pred, target = sample.inputs[role.name], sample.inputs[role.target]
    if values.squeezed(target.shape) == values.squeezed(pred.shape):
        truth, known = role.truth(sample.inputs, masks)
        classes, chances = values.is_binary(truth[known]), values.in_unit_range(truth[known])
        logs = role.logarithmic or (not classes and values.simplex_axis(truth) is not None)
        linked = [replace(role, link="log" if logs else "logit")] * (chances and not role.bounded)
        firsts = (c.name for c in sample.trace.calls if c.live and c.live[0].name == role.name)
        is_logit = linked and classes and any("sigmoid" in n or "logits" in n for n in firsts)
        yield from linked if is_logit else [*linked, role] if classes or logs else [role, *linked]
    elif target.numel() and values.is_whole(target):
        # Scores within 1 of 0 are probabilities or cosines.
        link = "log" if role.logarithmic else "logit" if pred.abs().max() > 1 else None
        for axis in values.class_axes(pred, target):
            is_text = axis == pred.ndim - 1 and target.ndim == 2 and target.shape[1] > 1
            for shifted in (False, True)[: 1 + is_text]:
                yield replace(role, class_axis=axis, link=link, shifted=shifted)


def _pull(
    subject: Subject, sample: Sample, masks: list[Mask], role: Prediction
) -> tuple[int, float]:
    """The direction of the pull, and the share of the loss that hangs on the target."""
    truth, known = role.truth(sample.inputs, masks)
    if values.is_binary(truth[known]) and (role.class_axis or role.bounded or role.link):
        one_hot = role.class_axis is not None or values.simplex_axis(truth) is not None
        gradient = sample.outcome.gradients[role.name]
        pull = _by_signs(gradient[known & (truth == 1)], gradient[known & (truth == 0)], one_hot)
        return pull, abs(pull)
    best = role.perfect(sample.inputs, masks)
    away = sample.inputs[role.name] - best
    away = away if away.any() else (values.noise(best) - 0.5) * values.magnitude(best)

    def loss(point: Tensor) -> float:
        point = point.log_softmax(role.simplex or 0) if role.logarithmic else point
        return subject.run({**sample.inputs, role.name: point}, backward=False).total

    def rise(side: int) -> float:
        near, far = (loss(best + side * share * away) for share in (0.1, 0.6))
        return 0.0 if math.isclose(near, far, rel_tol=1e-6) else far - near

    # An extreme rises or falls on both sides. The far side may be outside the loss's domain.
    if not abs(here := rise(1)) > 0 or rise(-1) * here <= 0:
        return 0, 0
    shuffled = best.masked_scatter(known, best[known].roll(1 + int(known.sum()) // 3))
    matched, unmatched = (loss(point + 0.1 * away) for point in (best, shuffled))
    strength = (unmatched - matched) / (abs(matched) + abs(unmatched) + 1e-30)
    # A maximum must come from matching the target, and not from having values like its own.
    if here < 0:
        return (-1, -strength) if strength < -0.1 else (0, 0)
    return 1, max(0, strength)


def _by_signs(right: Tensor, wrong: Tensor, one_hot: bool) -> int:
    """A loss of classes raises the scores of the right ones, and lowers the others."""
    for pull in (1, -1):
        up, down = -pull * right, pull * wrong
        raises, lowers = (g.relu().sum() >= 0.9 * g.abs().sum() for g in (up, down))
        # A softmax can raise a wrong class at the cost of a worse one. An ordinal loss raises half.
        agrees = down.sum() >= (pull < 0) * down.abs().sum() / 2
        stands_out = agrees and right.abs().mean() > 0.9 * wrong.abs().mean()
        if right.any() and raises and (stands_out if one_hot else lowers and wrong.any()):
            return pull
    return 0

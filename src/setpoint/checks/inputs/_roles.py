"""Which input is a target, and which is a mask. The manual states the rule; names play no part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from setpoint._validate import flag, whole_number
from setpoint.checks.inputs import _values as values
from setpoint.checks.inputs._masks import Holes, Mask, ignored_labels, tested_values
from setpoint.checks.running._subject import Sample, Subject
from setpoint.checks.running._tensors import Inputs, distance, is_finite
from setpoint.checks.running._trace import Call, Trace

_CONFIDENT = 20.0  # In float32, the sigmoid of this logit is exactly 1.
_TAKE_LOGITS = ("sigmoid", "softmax", "softplus", "logits", "cross_entropy")
_MOST_TESTS = 4  # A loop over classes tests the labels once for each.


def as_mask(tensor: Tensor, *, keeps: bool = True) -> Tensor:
    """Mark an example input as a mask, where `keeps` is the value of a valid element."""
    marked = _mark(tensor, "mask", Mask("", flag(keeps, "keeps"), certain=True))
    if not tensor.ndim or not values.is_binary(tensor):
        raise ValueError("`tensor` is no array of 0s and 1s. For weights, use `as_data`.")
    return marked


def as_target(tensor: Tensor, *, ignore_index: int | None = None) -> Tensor:
    """Mark an example input as a target or labels, where `ignore_index` means unlabelled."""
    index = None if ignore_index is None else whole_number(ignore_index, "ignore_index")
    return _mark(tensor, "target", None if index is None else Holes("", certain=True, bound=index))


def as_data(tensor: Tensor) -> Tensor:
    """Mark an example input as neither a target nor a mask."""
    return _mark(tensor, "data", None)


def _mark(tensor: Tensor, role: str, mask: Mask | None) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"`tensor` is a {type(tensor).__name__}. Mark each tensor on its own.")
    vars(alias := tensor.detach()).update(_setpoint_role=role, _setpoint_mask=mask)
    return alias


@dataclass(frozen=True)
class Prediction:
    name: str
    bounded: bool  # Whether it stays in [0, 1].
    simplex: int | None  # The axis along which it, or its `exp` if `link` is "log", sums to 1.
    link: str | None  # The function that turns the target into it: "logit" or "log".
    target: str = ""  # An input of its shape, or its labels.
    class_axis: int | None = None  # The axis that the labels index.

    @property
    def is_plain(self) -> bool:
        """Whether it is meant to equal its target, and is not a score or a distribution."""
        return bool(self.target) and not (self.link or self.class_axis or self.simplex)

    def perfect(self, inputs: Inputs, masks: list[Mask]) -> Tensor:
        """The prediction that the target asks for. It stays as it is where that is unknown."""
        pred, target = inputs[self.name], inputs[self.target]
        if (axis := self.class_axis) is not None:
            index = target.long().reshape(*pred.shape[:axis], 1, *pred.shape[axis + 1 :])
            known = (index >= 0) & (index < pred.shape[axis])
            truth = torch.zeros_like(pred).scatter(axis, index * known, 1.0)
        else:
            known = (truth := target.reshape(pred.shape).to(pred.dtype)).isfinite()
            for mask in (mask for mask in masks if self.name in mask.governs):
                known = known if (valid := mask.over(inputs, self.name)) is None else known & valid
        truth = getattr(truth, self.link)().clamp(-_CONFIDENT, _CONFIDENT) if self.link else truth
        return truth.where(known, pred)


def find_masks(subject: Subject, given: Sample, small: Inputs) -> list[Mask]:
    """Values are read from `given`, and further runs are made on its crop."""
    found = []
    for name in (name for name in subject.originals if name not in subject.predictions):
        for mask in (_oriented(subject, small, mask) for mask in _masks_in(subject, given, name)):
            # Unlike `truth > 0`, a test such as `labels == 3` may only choose between terms.
            is_class = isinstance(mask, Holes) and small[name].dtype in (torch.int64, torch.uint8)
            if mask.certain or mask.silences or not is_class:
                found.append(mask)
    return found


def _masks_in(subject: Subject, sample: Sample, name: str) -> Sequence[Mask]:
    tensor, role = sample.inputs[name], _stated(subject, name)
    if mask := getattr(subject.originals[name], "_setpoint_mask", None):
        return [replace(mask, name=name)]
    if role == "data" or tensor.numel() < 2:
        return []
    if ignored := ignored_labels(subject.loss, sample.trace, name, tensor):
        return ignored
    if not values.is_binary(tensor):
        tests = dict.fromkeys(tested_values(sample.trace, name, tensor))
        return [holes for holes in tests if holes.fillers][:_MOST_TESTS]
    is_one_hot = tensor.dtype != torch.bool and values.simplex_axis(tensor)
    return [] if role or is_one_hot else [Mask(name)]


def _stated(subject: Subject, name: str) -> str:
    return getattr(subject.originals[name], "_setpoint_role", "")


def _oriented(subject: Subject, inputs: Inputs, mask: Mask) -> Mask:
    """`mask`, turned round if True marks padding, with the inputs that it selects from."""
    off, on = (_switched(subject, mask.replaced(inputs, valid), mask) for valid in (False, True))
    if not (mask.certain or isinstance(mask, Holes)) and on[0] > off[0]:
        mask, off, on = replace(mask, keeps=False), on, off
    if on[0] >= max(off[0], mask.certain) and _stated(subject, mask.name) != "mask":
        return mask  # It switches nothing off, or each of its sides has a term, as in inpainting.
    governs = subject.originals if off[0] == 2 or mask.certain else off[1]
    return replace(mask, governs=frozenset(governs), silences=off[0] == 2)


def _switched(subject: Subject, inputs: Inputs, mask: Mask) -> tuple[int, set[str]]:
    """What `inputs` switch off: nothing (0), some steps (1) or all (2). And those steps' inputs."""
    emptied: set[str] = set()

    def observe(call: Call, result: Any) -> Any:
        if not isinstance(result, Tensor) or not result.is_floating_point() or result.is_sparse:
            return result
        # The mean over no elements becomes 0, so that it hides no other term.
        result = result if is_finite(result) else result.nan_to_num(0, 0, 0)
        selects = call.live and mask.name in call.sources and result.numel() != 1
        if selects and (not result.numel() or result.min() == result.max()):
            emptied.update(call.sources)
        return result

    moved = inputs | {name: values.other_values(inputs[name]) for name in subject.predictions}
    first, names = subject.run(inputs, trace=Trace(observe), backward=False), set(emptied)
    second = subject.run(moved, trace=Trace(observe), backward=False)
    return 2 if first.healthy and distance(first.terms, second.terms) == 0 else bool(names), names


def find_predictions(subject: Subject, sample: Sample, masks: list[Mask]) -> list[Prediction]:
    """Each prediction among the arguments, with the first input that can be its target."""
    (inputs, _, trace), found = sample, list[Prediction]()
    barred = {name for name in subject.originals if _stated(subject, name) in ("mask", "data")}
    for mask in (mask for mask in masks if mask.silences and not isinstance(mask, Holes)):
        # Without positives an overlap is constant too, but it leaves a loss of 1.
        if not abs(subject.run(mask.replaced(inputs, False), backward=False).total) > 0:
            barred.add(mask.name)
    for name in (name for name in subject.predictions if name in subject.originals):
        pred, calls = inputs[name], [c for c in trace.reading(name) if c.name != "getitem"]
        of_exp = values.simplex_axis(pred.exp())
        simplex, link = of_exp or values.simplex_axis(pred), "log" if of_exp else None
        alone = Prediction(name, values.in_unit_range(pred), simplex, link)
        met = [other for call in calls for other in subject.originals if other in call.sources]
        others = dict.fromkeys(met if trace.is_complete else [*met, *subject.originals])
        taken = {name, *barred, *(role.name for role in found if role.target)}
        order = sorted((n for n in others if n not in taken), key=lambda n: _preference(subject, n))
        is_score = any(word in call.name for call in calls for word in _TAKE_LOGITS)
        fits = (_paired(alone, inputs, other, is_score) for other in order)
        is_target = any(role.target == name for role in found)
        found.append(alone if is_target else next(filter(None, fits), alone))
    return found


def _preference(subject: Subject, name: str) -> tuple[bool, ...]:
    is_boolean = subject.inputs[name].dtype == torch.bool
    return _stated(subject, name) != "target", name in subject.predictions, is_boolean


def _paired(role: Prediction, inputs: Inputs, name: str, is_score: bool) -> Prediction | None:
    pred, target, link = inputs[role.name], inputs[name], role.link
    if values.squeezed(target.shape) == values.squeezed(pred.shape):
        if is_score and not (link or role.bounded) and values.in_unit_range(target):
            is_soft = values.simplex_axis(target) and not values.is_binary(target)
            link = "log" if is_soft else "logit"
        return replace(role, target=name, link=link)
    if not (axes := values.class_axes(pred, target)) or target.dtype == torch.bool:
        return None
    # Scores within 1 of 0 are probabilities or cosines.
    link = link or ("logit" if pred.abs().max() > 1 else None)
    return replace(role, target=name, class_axis=axes[-1 if pred.ndim == 3 else 0], link=link)

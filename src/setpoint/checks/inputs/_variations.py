"""Inputs that training meets sooner or later, made from the user's example."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from setpoint.checks.inputs._roles import Roles
from setpoint.checks.inputs._targets import Prediction
from setpoint.checks.inputs._values import bounds, is_whole, magnitude
from setpoint.checks.running._subject import Sample
from setpoint.checks.running._tensors import Inputs

PERFECT = "a perfect prediction"
LARGE = "a large prediction"
# The `exp` of this overflows float32.
_LARGE = 100.0


@dataclass
class Variation:
    """Other inputs, with their name.

    Attributes:
        usual: Whether a loss should accept them. It may well refuse a value outside its domain.
        likely: Whether a run can be expected to meet them.
        empty: Whether they leave something without a valid element.
    """

    name: str
    inputs: Inputs
    usual: bool = True
    likely: bool = True
    empty: bool = False


def each(roles: Roles, inputs: Inputs, change: Callable[[Tensor, Prediction], Tensor]) -> Inputs:
    return {**inputs, **{role.name: change(inputs[role.name], role) for role in roles.predictions}}


def perfect(roles: Roles, inputs: Inputs) -> Inputs:
    return each(
        roles, inputs, lambda p, role: role.perfect(inputs, roles.masks) if role.pull else p
    )


def matched(roles: Roles, inputs: Inputs) -> Inputs:
    """`perfect`, but a target that leaves its prediction's range is moved to the prediction.

    A depth or a variance is positive, and a target of 0 or less does not make it otherwise.
    """
    result = perfect(roles, inputs)
    for role in roles.predictions:
        pred, target = inputs[role.name], inputs[role.target or role.name]
        if role.pull and role.link == "same" and not is_whole(target) and role.simplex is None:
            (low, high), (least, most) = bounds(pred), bounds(result[role.name])
            if (low > 0 >= least) or (high < 0 <= most) or (role.bounded and most > 1):
                result |= {
                    role.name: pred,
                    role.target or "": pred.view_as(target).to(target.dtype),
                }
    return result


def _distribution(logits: Tensor, role: Prediction) -> Tensor:
    return (logits.log_softmax if role.logarithmic else logits.softmax)(role.simplex or 0)


def constant(pred: Tensor, role: Prediction) -> Tensor:
    if role.simplex is not None:
        return _distribution(torch.zeros_like(pred), role)
    # A power of two, so that its mean and variance are exact.
    size = 0.5 if role.bounded else 2.0 ** round(math.log2(magnitude(pred)))
    return torch.full_like(pred, size if bounds(pred)[1] > 0 else -size)


def zero(pred: Tensor, role: Prediction) -> Tensor:
    # What is positive and has no target is a variance or a confidence, which is kept above 0.
    is_scale = not role.pull and not role.bounded and bounds(pred)[0] > 0
    return pred if role.simplex is not None or is_scale else torch.zeros_like(pred)


def _large(pred: Tensor, role: Prediction) -> Tensor:
    if role.simplex is not None:
        return _distribution(pred * 100 * _LARGE / magnitude(pred), role)
    return pred.round() if role.bounded else pred * max(_LARGE / magnitude(pred), 1)


def zero_targets(roles: Roles, inputs: Inputs) -> Inputs:
    """Every label is the first class, and every other target 0, unless a mask rules that out."""
    zeros = {}
    for role in roles.predictions:
        if role.target and (role.simplex is None or role.class_axis):
            is_positive = bounds(inputs[role.target])[0] > 0 and not role.class_axis
            if not is_positive or (role.pull and not roles.masks):
                zeros[role.target] = torch.zeros_like(inputs[role.target])
    return {**inputs, **zeros}


def of_predictions(roles: Roles, inputs: Inputs) -> Iterator[Variation]:
    """Probabilities stay probabilities, and distributions stay distributions."""

    def from_target(change: Callable[[Tensor], Tensor], *, bounded: bool) -> Inputs:
        def apply(pred: Tensor, role: Prediction) -> Tensor:
            plain = role.pull and role.link == "same" and not role.class_axis and not role.simplex
            fits = plain and (bounded or not role.bounded)
            return change(role.perfect(inputs, roles.masks)) if fits else pred

        return each(roles, inputs, apply)

    def negative(pred: Tensor, role: Prediction) -> Tensor:
        return -pred.abs() if role.pull and not role.bounded and role.simplex is None else pred

    bounded = all(role.bounded or role.simplex for role in roles.predictions)
    yield Variation(PERFECT, perfect(roles, inputs))
    yield Variation("a zero prediction", each(roles, inputs, zero))
    yield Variation("a constant prediction", each(roles, inputs, constant))
    name = "a saturated prediction" if bounded else LARGE
    yield Variation(name, each(roles, inputs, _large), usual=False)
    yield Variation("a negative prediction", each(roles, inputs, negative), False, likely=False)
    opposite = from_target(lambda truth: sum(bounds(truth)) - truth, bounded=True)
    yield Variation("the opposite of the target", opposite, usual=False)
    multiple = from_target(lambda truth: 4 * truth, bounded=False)
    yield Variation("a multiple of the target", multiple, usual=False)
    silent = zero_targets(roles, inputs)
    if any(silent[name] is not inputs[name] for name in inputs):
        yield Variation("an all-zero target", silent)
        yield Variation("a zero prediction and target", each(roles, silent, zero))


def of_masks(roles: Roles, inputs: Inputs) -> Iterator[Variation]:
    for mask in roles.masks:
        valid = mask.valid(inputs)
        what = "valid element" if mask.ignored is None else "label"
        single, partial = torch.zeros_like(valid), valid.clone()
        yield Variation(f"no {what} in `{mask.name}`", mask.replaced(inputs, False), empty=True)
        if valid.any():
            single[tuple(valid.nonzero()[int(valid.sum()) // 2])] = True
            yield Variation(f"one {what} in `{mask.name}`", mask.replaced(inputs, single))
        if valid.ndim > 1 and len(valid) > 1:
            partial[0] = False
            name = f"a sample with no {what} in `{mask.name}`"
            yield Variation(name, mask.replaced(inputs, partial), empty=True)


def of_data(roles: Roles, sample: Sample, names: list[str]) -> Iterator[Variation]:
    """Other labels, and equal rewards or scores, in the inputs `names`."""
    compared = {c.sources for c in sample.trace.calls if c.name in ("eq", "ne") and c.operands[1:]}
    classes = {r.target for r in roles.predictions if r.class_axis and r.pull}
    for name in names:
        tensor, grouped = sample.inputs[name], frozenset([name]) in compared
        changes = {}
        if tensor.numel() > 1 and is_whole(tensor) and (grouped or name in classes):
            values = tensor.unique()
            common, rare = (
                values[values >= 0][:2].repeat(2)[:2] if values[-1] >= 0 else values[[0, 0]]
            )
            absent = tensor.where(tensor != rare, common)
            lone = absent.flatten().index_fill(0, tensor.new_zeros(1).long(), rare).view_as(tensor)
            changes = {"labels with an absent class": absent, "labels with a class of one": lone}
            changes["labels of one class"] = torch.full_like(tensor, common.item())
            if grouped and name not in classes:
                unique = torch.arange(tensor.numel(), device=tensor.device)
                changes["labels that all differ"] = unique.view_as(tensor).to(tensor.dtype)
        elif tensor.is_floating_point() and 0 < tensor.ndim < 3 and tensor.numel() > 1:
            spreads = (c for c in sample.trace.calls if c.name.startswith(("std", "var")))
            if any(call.sources == {name} for call in spreads):
                changes["equal values"] = torch.ones_like(tensor)
        for what, changed in changes.items():
            yield Variation(f"{what} in `{name}`", {**sample.inputs, name: changed})

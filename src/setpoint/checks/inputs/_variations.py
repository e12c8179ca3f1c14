"""Inputs that training meets sooner or later, made from the user's example."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from setpoint.checks.inputs._masks import Holes, Mask
from setpoint.checks.inputs._resize import narrow
from setpoint.checks.inputs._roles import Roles
from setpoint.checks.inputs._targets import Prediction
from setpoint.checks.inputs._values import (
    bounds,
    is_whole,
    magnitude,
    other_values,
    simplex_axis,
    spread,
)
from setpoint.checks.running._tensors import Inputs

PERFECT, LARGE = "a perfect prediction", "a large prediction"
STRIDED, SINGLE = "a prediction that is not contiguous", "a batch of one"
_LARGE = 100.0  # Its `exp` overflows float32.


class Variation(NamedTuple):
    name: str
    inputs: Inputs
    extreme: bool = False  # Whether it lies on a kink or a pole, where guards decide the result.
    empty: bool = False  # Whether it leaves the batch or a sample without a valid element.
    rare: bool = False  # Whether training is unlikely to meet it.


def variations(roles: Roles, inputs: Inputs, lead: str | None) -> Iterator[Variation]:
    """Those that differ from `inputs`. `lead` is a prediction with a batch axis, if any has one."""
    of_masks = (variation for mask in roles.masks for variation in _of_mask(mask, inputs))
    of_values = *_of_predictions(roles, inputs), *_of_labels(roles, inputs)
    for variation in (*of_masks, *of_values, *_of_layout(roles, inputs, lead)):
        if any(tensor is not inputs[name] for name, tensor in variation.inputs.items()):
            yield variation


def perfect(roles: Roles, inputs: Inputs, error: float = 0) -> Inputs:
    """Each prediction at its target, but for this share of its present `error`."""
    result = dict(inputs)
    for role in (role for role in roles.predictions if role.target):
        pred, best = inputs[role.name], role.perfect(inputs, roles.masks)
        # A depth or a variance is positive, and a target below 0 does not make it otherwise.
        (low, high), (least, most) = bounds(pred), bounds(best)
        leaves = (low > 0 > least) or (high < 0 < most) or (role.bounded and most > 1)
        if leaves and role.is_plain and not is_whole(target := inputs[role.target]):
            moved = pred.lerp(best, error).where(best != pred, target.reshape_as(pred).to(pred))
            result[role.target] = moved.reshape_as(target).to(target)
        else:
            near = best.lerp(pred, error) if error else best
            result[role.name] = near.log_softmax(role.simplex or 0) if role.logarithmic else near
    return result


def _each(roles: Roles, inputs: Inputs, change: Callable[[Tensor, Prediction], Tensor]) -> Inputs:
    return inputs | {role.name: change(inputs[role.name], role) for role in roles.predictions}


def _distribution(logits: Tensor, role: Prediction) -> Tensor:
    return (logits.log_softmax if role.logarithmic else logits.softmax)(role.simplex or 0)


def constant(roles: Roles, inputs: Inputs) -> Inputs:
    def change(pred: Tensor, role: Prediction) -> Tensor:
        # A power of two, so that its mean and variance are exact.
        size = 0.5 if role.bounded else 2.0 ** round(math.log2(magnitude(pred)))
        flat = torch.full_like(pred, size if bounds(pred)[1] > 0 else -size)
        return flat if role.simplex is None else _distribution(flat, role)

    return _each(roles, inputs, change)


def zero(roles: Roles, inputs: Inputs) -> Inputs:
    def change(pred: Tensor, role: Prediction) -> Tensor:
        # Beside the first prediction, one that is positive is a variance or a confidence.
        is_scale = role is not roles.predictions[0] and bounds(pred)[0] > 0
        return pred if role.simplex is not None or is_scale else torch.zeros_like(pred)

    return _each(roles, inputs, change)


def zero_targets(roles: Roles, inputs: Inputs) -> Inputs:
    """Every label is the first class, and every other target 0, unless a mask rules that out."""
    zeros = {}
    for role in (role for role in roles.predictions if role.target):
        target = inputs[role.target]
        is_free = not simplex_axis(target) and not role.simplex
        if role.class_axis or (is_free and (bounds(target)[0] <= 0 or not roles.masks)):
            zeros[role.target] = torch.zeros_like(target)
    return inputs | zeros


def _large(pred: Tensor, role: Prediction) -> Tensor:
    if role.simplex is not None:
        return _distribution(pred * 100 * _LARGE / magnitude(pred), role)
    if pred.ndim > 1 and ((pred.norm(dim=-1) - 1).abs() < 1e-3).all():
        return pred  # Embeddings that were normalised stay so.
    return pred.round() if role.bounded else pred * max(_LARGE / magnitude(pred), 1)


def _of_predictions(roles: Roles, inputs: Inputs) -> Iterator[Variation]:
    """Probabilities stay probabilities, and distributions stay distributions."""
    yield Variation("a nearly perfect prediction", perfect(roles, inputs, 0.1))
    far = _each(roles, inputs, lambda x, role: x if role.bounded or role.simplex else 4 * x)
    yield Variation("four times the prediction", far, rare=True)
    yield Variation(PERFECT, perfect(roles, inputs), extreme=True)
    yield Variation("a zero prediction", zero(roles, inputs), extreme=True)
    yield Variation("a constant prediction", constant(roles, inputs), extreme=True)
    yield Variation(LARGE, _each(roles, inputs, _large), extreme=True)
    silent = zero_targets(roles, inputs)
    if any(silent[name] is not inputs[name] for name in inputs):
        are_holes = any(not mask.valid(silent).any() for mask in roles.masks)
        yield Variation("an all-zero target", silent, extreme=True, empty=are_holes)
        yield Variation("a zero prediction and target", zero(roles, silent), True, are_holes)


def _of_mask(mask: Mask, inputs: Inputs) -> Iterator[Variation]:
    valid, where = mask.valid(inputs), f"in `{mask.name}`"
    # The input of a model is never all padding.
    rare = not isinstance(mask, Holes) and mask.is_padding(inputs)
    if not valid.all():
        yield Variation(f"no holes {where}", mask.replaced(mask.filled(inputs), True))
    yield Variation(f"more holes {where}", mask.thinned(inputs))
    first = valid & (valid.flatten().cumsum(0) == 1).view_as(valid)
    yield Variation(f"one valid element {where}", mask.replaced(inputs, first), rare=rare)
    nothing = mask.replaced(inputs, False)
    yield Variation(f"nothing valid {where}", nothing, empty=True, rare=rare)
    if valid.ndim > 1 and len(valid) > 1:
        valid[0] = False
        one_empty = mask.replaced(inputs, valid)
        yield Variation(f"a sample with nothing valid {where}", one_empty, empty=True, rare=rare)


def _of_labels(roles: Roles, inputs: Inputs) -> Iterator[Variation]:
    for name in sorted({role.target for role in roles.predictions if role.class_axis}):
        labels = inputs[name]
        known = [mask.valid(inputs) for mask in roles.masks if mask.name == name]
        if len(classes := labels[known[0] if known else labels >= 0].unique()) > 1:
            absent = labels.where(labels != classes[-1], classes[0])
            lone = torch.cat([classes[-1:], absent.flatten()[1:]]).view(labels.shape)
            yield Variation("labels with an absent class", inputs | {name: absent}, extreme=True)
            yield Variation("labels with a class of one member", inputs | {name: lone})


def _of_layout(roles: Roles, inputs: Inputs, lead: str | None) -> Iterator[Variation]:
    # Maps are often transposed, or have their channels last. The logits of tokens seldom are.
    maps = [role.name for role in roles.predictions if inputs[role.name].ndim > 3]
    strided = {n: inputs[n].transpose(1, -1).mT.contiguous().mT.transpose(1, -1) for n in maps}
    yield Variation(STRIDED, inputs | strided)
    if lead and len(inputs[lead]) > 1:
        yield Variation(SINGLE, narrow(inputs, lead, 0, 0, 1), rare=True)


def poisoned(inputs: Inputs, name: str, off: Tensor, value: float | None = None) -> Inputs:
    """`inputs` with `value`, or else other values, in the input `name` where `off` is true."""
    tensor, where = inputs[name], spread(off, inputs[name].shape)
    assert where is not None
    other = other_values(tensor) if value is None else torch.full_like(tensor, value)
    return inputs | {name: tensor.where(~where, other)}

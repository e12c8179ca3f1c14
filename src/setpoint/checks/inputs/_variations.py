"""Inputs that training meets sooner or later, made from the user's example."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from setpoint.checks.inputs import _values as values
from setpoint.checks.inputs._masks import Holes, Mask
from setpoint.checks.inputs._roles import Prediction
from setpoint.checks.running._subject import Sample
from setpoint.checks.running._tensors import Inputs

PERFECT, NEAR, LARGE = "a perfect prediction", "a nearly perfect prediction", "a large prediction"
FLAT, BLACK = "a constant prediction and target", "a zero prediction and target"
STRIDED = "a prediction that is not contiguous"


class Variation(NamedTuple):
    name: str
    inputs: Inputs
    extreme: bool = False  # Whether it lies on a kink or a pole, where guards decide the result.
    empty: bool = False  # Whether it leaves the batch or a sample without a valid element.
    rare: bool = False  # Whether training is unlikely to meet it.


def variations(roles: list[Prediction], masks: list[Mask], sample: Sample) -> Iterator[Variation]:
    """Probabilities stay probabilities, distributions stay distributions, and labels labels."""
    inputs = sample.inputs
    for mask in masks:
        yield from _of_mask(mask, inputs)
    if paired := [role for role in roles if role.target]:
        yield Variation(NEAR, _perfect(paired, masks, inputs, 0.1))
        yield Variation(PERFECT, _perfect(paired, masks, inputs, 0), extreme=True)
    positive = {name for name, tensor in inputs.items() if values.bounds(tensor)[0] > 0}
    # Beside the first prediction, one that is positive is a variance or a confidence.
    free = [r.name for r in roles if not r.simplex and (r is roles[0] or r.name not in positive)]
    zero = inputs | {name: torch.zeros_like(inputs[name]) for name in free}
    flat = inputs | {role.name: _constant(inputs[role.name], role) for role in roles}
    large = inputs | {role.name: _large(inputs[role.name], role) for role in roles}
    yield Variation("a zero prediction", zero, extreme=True)
    yield Variation("a constant prediction", flat, extreme=True)
    yield Variation(LARGE, large, extreme=True)
    maps = [r for r in paired if r.is_plain and not values.is_whole(inputs[r.target])]
    if alike := {r.target: 0.9 * flat[r.name].reshape_as(inputs[r.target]) for r in maps}:
        yield Variation(FLAT, flat | alike, extreme=True, rare=inputs[maps[0].name].ndim < 4)
    # A target that is positive under a mask has its zeros masked out.
    names = [role.target for role in paired if not (masks and role.target in positive)]
    names = [name for name in names if not values.simplex_axis(inputs[name])]
    if black := {name: torch.zeros_like(inputs[name]) for name in names}:
        are_holes = any(not mask.valid(inputs | black).any() for mask in masks)
        yield Variation("an all-zero target", inputs | black, extreme=True, empty=are_holes)
        yield Variation(BLACK, zero | black, extreme=True, empty=are_holes)
    for name, labels in {r.target: inputs[r.target] for r in paired if r.class_axis}.items():
        common, rare = labels.where(labels >= 0, labels.max()).min(), labels.max()
        lone = torch.cat([rare[None], labels.where(labels != rare, common).flatten()[1:]])
        yield Variation("a class with one member", inputs | {name: lone.view(labels.shape)})
    # Maps are often transposed or permuted. The logits of tokens seldom are.
    for name in [role.name for role in roles if inputs[role.name].ndim > 3][:1]:
        yield Variation(STRIDED, inputs | {name: inputs[name].mT.contiguous().mT})
    # A table that an input looks up, such as a schedule, is read at its end sooner or later.
    for table, *index in (call.operands for call in sample.trace.calls if call.name == "getitem"):
        name = (index[0].unshaped().name or "") if index and not table.sources else ""
        if name in inputs and len(table.shape) == 1 and inputs[name].dtype == torch.int64:
            last = torch.full_like(inputs[name], table.shape[0] - 1)
            yield Variation(f"the last index in `{name}`", inputs | {name: last}, extreme=True)


def _of_mask(mask: Mask, inputs: Inputs) -> Iterator[Variation]:
    valid, where = mask.valid(inputs), f"in `{mask.name}`"
    # Padded sequences keep their first token, and a test that selects nothing may only validate.
    is_padding = valid.ndim == 2 and bool(valid[:, 0].all() > valid.all())
    rare = not mask.governs if isinstance(mask, Holes) else is_padding
    if not valid.all():
        yield Variation(f"no holes {where}", mask.replaced(mask.filled(inputs), True))
    yield Variation(f"more holes {where}", mask.thinned(inputs), rare=not mask.governs)
    first = valid & (valid.flatten().cumsum(0) == 1).view_as(valid)
    yield Variation(f"one valid element {where}", mask.replaced(inputs, first), rare=rare)
    yield Variation(f"nothing valid {where}", mask.replaced(inputs, False), empty=True, rare=rare)
    if valid.ndim > 1 and len(valid) > 1:
        valid[0] = False
        yield Variation(f"an empty sample {where}", mask.replaced(inputs, valid), False, True, rare)


def _perfect(roles: list[Prediction], masks: list[Mask], inputs: Inputs, error: float) -> Inputs:
    """Each prediction at its target, but for this share of its present `error`."""
    result = dict(inputs)
    for role in roles:
        pred, target, best = inputs[role.name], inputs[role.target], role.perfect(inputs, masks)
        # A depth or a variance is positive, and a target below 0 does not make it otherwise.
        (low, high), (least, most) = values.bounds(pred), values.bounds(best)
        leaves = (low > 0 > least) or (high < 0 < most) or (role.bounded and most > 1)
        if leaves and role.is_plain and not values.is_whole(target):
            moved = pred.lerp(best, error).reshape_as(target).to(target)
            result[role.target] = moved.where((best != pred).reshape_as(target), target)
        else:
            result[role.name] = best.lerp(pred, error) if error else best
    return result


def _constant(pred: Tensor, role: Prediction) -> Tensor:
    # A power of two, so that its mean and variance are exact.
    size = 0.5 if role.bounded else 2.0 ** round(math.log2(values.magnitude(pred)))
    return _normalised(torch.full_like(pred, size if values.bounds(pred)[1] > 0 else -size), role)


def _large(pred: Tensor, role: Prediction) -> Tensor:
    if role.bounded and not role.simplex:
        return pred.round()
    # The `exp` of 100 overflows float32.
    return _normalised(pred * max(100 / values.magnitude(pred), 1), role)


def _normalised(scores: Tensor, role: Prediction) -> Tensor:
    normalise = scores.log_softmax if role.link == "log" else scores.softmax
    return normalise(role.simplex) if role.simplex else scores

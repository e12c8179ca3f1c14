"""Inputs that training meets sooner or later, made from the user's example."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from setpoint.checks.inputs._roles import Roles
from setpoint.checks.inputs._targets import Prediction
from setpoint.checks.inputs._values import bounds, is_whole, magnitude, simplex_axis
from setpoint.checks.running._subject import Sample
from setpoint.checks.running._tensors import Inputs

PERFECT, LARGE = "a perfect prediction", "a large prediction"
MATCHED = "a perfect prediction of zeros"
_LARGE = 100.0  # Its `exp` overflows float32.


class Variation(NamedTuple):
    name: str
    inputs: Inputs
    usual: bool = True  # If not, a loss may well refuse it as outside its domain.
    empty: bool = False  # Whether it leaves something without a valid element.
    remote: bool = False  # Whether training is unlikely to meet it.


def each(roles: Roles, inputs: Inputs, change: Callable[[Tensor, Prediction], Tensor]) -> Inputs:
    return {**inputs, **{role.name: change(inputs[role.name], role) for role in roles.predictions}}


def perfect(roles: Roles, inputs: Inputs, *, in_range: bool = False) -> Inputs:
    """With `in_range`, a target that leaves its prediction's range is moved to the prediction."""
    result = dict(inputs)
    for role in (role for role in roles.predictions if role.target):
        pred, target = inputs[role.name], inputs[role.target]
        if not role.pull:
            # Labels that index no axis group embeddings, and each group becomes one point.
            if role.class_axis and target.shape == pred.shape[:1]:
                groups, index = target.unique(return_inverse=True)
                result[role.name] = pred[index] if len(groups) > 1 else pred
            continue
        best = role.perfect(inputs, roles.masks)
        # A depth or a variance is positive, and a target of 0 or less does not make it otherwise.
        (low, high), (least, most) = bounds(pred), bounds(best)
        leaves = (low > 0 >= least) or (high < 0 <= most) or (role.bounded and most > 1)
        moves = in_range and leaves and not (role.link or role.simplex or is_whole(target))
        result |= {role.target: pred.reshape_as(target).to(target)} if moves else {role.name: best}
    return result


def _distribution(logits: Tensor, role: Prediction) -> Tensor:
    return (logits.log_softmax if role.logarithmic else logits.softmax)(role.simplex or 0)


def constant(pred: Tensor, role: Prediction) -> Tensor:
    # A power of two, so that its mean and variance are exact.
    size = 0.5 if role.bounded else 2.0 ** round(math.log2(magnitude(pred)))
    flat = torch.full_like(pred, size if bounds(pred)[1] > 0 else -size)
    return flat if role.simplex is None else _distribution(flat, role)


def zero(roles: Roles, inputs: Inputs) -> Inputs:
    def change(pred: Tensor, role: Prediction) -> Tensor:
        # Beside another prediction, what is positive and has no target is its variance.
        is_scale = roles.predictions[1:] and not (role.pull or role.bounded) and bounds(pred)[0] > 0
        return pred if role.simplex is not None or is_scale else torch.zeros_like(pred)

    return each(roles, inputs, change)


def _large(pred: Tensor, role: Prediction) -> Tensor:
    if role.simplex is not None:
        return _distribution(pred * 100 * _LARGE / magnitude(pred), role)
    if pred.ndim > 1 and ((pred.norm(dim=-1) - 1).abs() < 1e-3).all():
        return pred  # Embeddings that were normalised stay so.
    return pred.round() if role.bounded else pred * max(_LARGE / magnitude(pred), 1)


def zero_targets(roles: Roles, inputs: Inputs) -> Inputs:
    """Every label is the first class, and every other target 0, unless a mask rules that out."""
    zeros = {}
    for role in (role for role in roles.predictions if role.target):
        target = inputs[role.target]
        is_free = not simplex_axis(target) and not role.simplex
        fits = bounds(target)[0] <= 0 or (role.pull > 0 and (role.class_axis or not roles.masks))
        if fits and (role.class_axis or is_free):
            zeros[role.target] = torch.zeros_like(target)
    return {**inputs, **zeros}


def of_predictions(roles: Roles, inputs: Inputs) -> Iterator[Variation]:
    """Probabilities stay probabilities, and distributions stay distributions."""
    best, silent = perfect(roles, inputs), zero_targets(roles, inputs)
    plain = [r for r in roles.predictions if r.pull and not (r.link or r.class_axis or r.simplex)]
    free = [role.name for role in plain if not role.bounded]
    bounded = all(role.bounded or role.simplex for role in roles.predictions)
    yield Variation(PERFECT, best)
    yield Variation("a zero prediction", zero(roles, inputs))
    yield Variation("a constant prediction", each(roles, inputs, constant))
    large = each(roles, inputs, _large)
    yield Variation("a saturated prediction" if bounded else LARGE, large, False)
    negative = {name: -inputs[name].abs() for name in free}
    yield Variation("a negative prediction", inputs | negative, False, remote=True)
    opposite = {role.name: sum(bounds(best[role.name])) - best[role.name] for role in plain}
    yield Variation("the opposite of the target", inputs | opposite, False)
    yield Variation("a multiple of the target", inputs | {n: 4 * best[n] for n in free}, False)
    if any(silent[name] is not inputs[name] for name in inputs):
        yield Variation("an all-zero target", silent)
        yield Variation("a zero prediction and target", zero(roles, silent))


def of_masks(roles: Roles, inputs: Inputs) -> Iterator[Variation]:
    for mask in (mask for mask in roles.masks if not mask.cuts):
        what = f"{'valid element' if mask.ignored is None else 'label'} in `{mask.name}`"
        single = torch.zeros_like(valid := mask.valid(inputs))
        # A model's input is never all padding, though a completion can be dropped whole.
        has_features = all(inputs[role.name].shape != valid.shape for role in roles.predictions)
        remote = mask.ignored is None and has_features and mask.is_tail(inputs)
        remote |= mask.ignored is not None and valid.ndim == 1 and bool(valid.all())
        vary = partial(Variation, remote=remote)
        yield vary(f"no {what}", mask.replaced(inputs, False), empty=True)
        if valid.any():
            single[tuple(valid.nonzero()[int(valid.sum()) // 2])] = True
            yield vary(f"one {what}", mask.replaced(inputs, single))
        if valid.ndim > 1 and len(valid) > 1:
            valid[0] = False
            yield vary(f"a sample with no {what}", mask.replaced(inputs, valid), empty=True)


def of_data(roles: Roles, sample: Sample, name: str) -> Iterator[tuple[str, Tensor]]:
    """Other labels in the input `name`, and the values at which the loss's use of it changes."""
    tensor, own = sample.inputs[name], [c for c in sample.trace.calls if c.sources == {name}]
    steps, axis = {call.name for call in own}, simplex_axis(tensor)
    indexes = any(r.target == name and r.class_axis and r.pull for r in roles.predictions)
    are_labels = (indexes or sample.trace.is_grouped(name)) and is_whole(tensor)
    if are_labels and len(classes := tensor[tensor >= 0].unique()):
        common, rare = classes[0], classes[-1]
        yield "labels with an absent class", (absent := tensor.where(tensor != rare, common))
        lone = torch.cat([rare[None], absent.flatten()[1:]]).view(tensor.shape)
        yield "labels with a class of one member", lone
        # The background is the first class or the last.
        yield from (("labels of one class", c.expand_as(tensor).clone()) for c in (common, rare))
        if not indexes:
            order = torch.arange(tensor.numel(), device=tensor.device)
            yield "labels that all differ", order.view(tensor.shape).to(tensor)
    elif axis and is_whole(tensor):
        yield "labels of one class", (torch.ones_like(tensor).cumsum(axis) == 1).to(tensor)
    elif axis or ("softmax" in steps and tensor.is_floating_point()):
        yield "a confident distribution", _large(tensor, Prediction.of(name, tensor))
    elif tensor.ndim < 3 and any(step.startswith(("std", "var")) for step in steps):
        yield "equal values", torch.ones_like(tensor)
    if tensor.ndim and not indexes and all(mask.name != name for mask in roles.masks):
        # A threshold that nothing passes, or a shortcut for nothing to score, is seldom tested.
        is_weight = name not in roles.targets and bounds(tensor)[0] >= 0 and "to_bool" in steps
        # A schedule is read at both its ends sooner or later.
        reads = (c.operands for c in own if c.name in ("getitem", "gather") and c.operands[1:])
        shapes = (t.shape for t, index, *_ in reads if not t.sources and index.source()[0].name)
        ends = [end for shape in shapes if len(shape) == 1 for end in (0, shape[0] - 1)]
        for value in sorted({*sample.trace.compared(name), *ends, *[0] * is_weight})[:4]:
            yield f"nothing but {value:g}", (torch.zeros_like(tensor) + value).to(tensor)


def of_lists(roles: Roles, inputs: Inputs) -> Iterator[Variation]:
    """Where each sample has its own number of objects, one can have none."""
    lengths: dict[tuple[str, torch.Size], set[int]] = {}
    for name, tensor in inputs.items():
        first = re.sub(r"(?<!^args)\[\d+\]", "[0]", name)
        lengths.setdefault((first, tensor.shape[1:]), set()).update(tensor.shape[:1])
    sizes = {size for role in roles.predictions for size in inputs[role.name].shape}
    ragged = [name for (name, _), seen in lengths.items() if len(seen) > 1 and not seen <= sizes]
    if empty := {name: inputs[name][:0] for name in ragged if name in inputs}:
        yield Variation(f"an empty `{next(iter(empty))}`", inputs | empty, empty=True)


def matched(roles: Roles, sample: Sample) -> Iterator[Variation]:
    """Equal constants stay equal through any resizing or matching, so no pairing is needed."""
    names, inputs = {role.name for role in roles.predictions if not role.pull}, sample.inputs
    for call in sample.trace.calls:
        is_error = call.name == "sub" and call.operands[1:] and names & call.sources
        if is_error and len(both := [n for n in call.sources if not is_whole(inputs[n])]) > 1:
            yield Variation(MATCHED, inputs | {n: torch.zeros_like(inputs[n]) for n in both}, False)
            return

"""Inputs that training meets sooner or later, made from the user's example."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from setpoint.checks._case import Case
from setpoint.checks._outcome import Inputs
from setpoint.checks._roles import Role, bounds, magnitude

_LARGE = 1e4


def _each(case: Case, inputs: Inputs, change: Callable[[Tensor, Role], Tensor]) -> Inputs:
    return {**inputs, **{role.name: change(inputs[role.name], role) for role in case.roles}}


def _one_hot(pred: Tensor, labels: Tensor, axis: int) -> Tensor:
    """Labels outside the classes, such as an ignore index, get the first class."""
    shape = (*pred.shape[:axis], 1, *pred.shape[axis + 1 :])
    index = labels.reshape(shape).long()
    index = index.where((index >= 0) & (index < pred.shape[axis]), 0)
    return torch.zeros_like(pred).scatter(axis, index, 1.0)


def _truth(case: Case, inputs: Inputs, role: Role) -> Tensor:
    """The target, laid out as the prediction, which stands in wherever there is no target."""
    pred = inputs[role.name]
    if role.target is None:
        return pred
    if role.class_axis is not None:
        return _one_hot(pred, inputs[role.target], role.class_axis)
    truth = inputs[role.target].reshape(pred.shape).to(pred.dtype)
    known = truth.isfinite()
    for mask in case.masks:
        if (valid := mask.over(inputs, role.name)) is not None:
            known = known & valid
    return truth.where(known, pred)


def perfect(case: Case, inputs: Inputs, miss: float = 0.0) -> Inputs:
    """The prediction is the target, but for the fraction `miss` of its present error."""

    def change(pred: Tensor, role: Role) -> Tensor:
        truth = _truth(case, inputs, role)
        if role.logarithmic and not (role.class_axis is None and bounds(truth)[0] < 0):
            truth = truth.clamp(min=1e-6).log()
        elif role.class_axis is not None and not role.probability:
            truth = truth * (8.0 if max(map(abs, bounds(pred))) > 1 else 1.0)
        return truth + miss * (pred - truth) if miss else truth

    return _each(case, inputs, change)


def matched_target(case: Case, inputs: Inputs) -> Inputs | None:
    """The target moved to the prediction, if the target leaves the prediction's range.

    A depth or a variance is positive, and a target of 0 or less does not make it otherwise.
    """
    role = case.roles[0]
    if role.target is None or role.class_axis is not None or role.probability:
        return None
    pred, target = inputs[role.name], inputs[role.target]
    (low, high), (least, most) = bounds(pred), bounds(target)
    if (low > 0 >= least) or (high < 0 <= most) or (low >= 0 and high <= 1 < most):
        return {**inputs, role.target: pred.reshape(target.shape).to(target.dtype)}
    return None


def _distribution(logits: Tensor, role: Role) -> Tensor:
    assert role.simplex is not None
    return (logits.log_softmax if role.logarithmic else logits.softmax)(role.simplex)


def _constant(pred: Tensor, role: Role) -> Tensor:
    if role.simplex is not None:
        return _distribution(torch.zeros_like(pred), role)
    # A power of two, so that its mean and variance are exact.
    size = 2.0 ** round(math.log2(magnitude(pred)))
    return torch.full_like(pred, 0.5 if role.probability else size)


def _zero(pred: Tensor, role: Role) -> Tensor:
    return pred if role.simplex is not None else torch.zeros_like(pred)


def _large(pred: Tensor, role: Role) -> Tensor:
    if role.simplex is not None:
        return _distribution(pred * _LARGE / magnitude(pred), role)
    return pred.round() if role.probability else pred * max(_LARGE / magnitude(pred), 1)


def _opposite(case: Case, inputs: Inputs) -> Inputs:
    def change(pred: Tensor, role: Role) -> Tensor:
        if role.target is None or role.class_axis is not None or role.simplex is not None:
            return pred
        truth = _truth(case, inputs, role)
        return sum(bounds(truth)) - truth

    return _each(case, inputs, change)


def zero_prediction(case: Case, inputs: Inputs) -> Inputs:
    return _each(case, inputs, _zero)


def constant_prediction(case: Case, inputs: Inputs) -> Inputs:
    return _each(case, inputs, _constant)


def zero_target(case: Case, inputs: Inputs) -> Inputs:
    """Every label is the first class, and every other target 0."""
    targets = [role.target for role in case.roles if role.target and role.simplex is None]
    return {**inputs, **{name: torch.zeros_like(inputs[name]) for name in targets}}


def edge_cases(case: Case, inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    """Each probe with its name. Probabilities stay probabilities, and labels stay labels."""
    role = case.roles[0]
    bounded = role.probability or role.simplex is not None
    yield "a zero prediction", zero_prediction(case, inputs)
    yield "a constant prediction", constant_prediction(case, inputs)
    yield f"a {'saturated' if bounded else 'large'} prediction", _each(case, inputs, _large)
    if not bounded:
        yield "a negative prediction", _each(case, inputs, lambda pred, _: -pred.abs())
    if role.target is not None:
        yield "the opposite of the target", _opposite(case, inputs)
        yield "an all-zero target", zero_target(case, inputs)
        yield "a zero prediction and target", zero_prediction(case, zero_target(case, inputs))
        if not bounded and role.class_axis is None:
            yield "a multiple of the target", _each(case, perfect(case, inputs), lambda p, _: 4 * p)
    if case.subject.model is None:
        single = case.crop(inputs, 1, 1 if role.target and inputs[case.lead].ndim > 2 else 10**9)
        for mask in case.masks:
            single = mask.replaced(single, torch.ones_like(mask.valid(single)))
        if role.target is None or inputs[role.target].isfinite().all():
            yield f"one element, of shape {tuple(single[case.lead].shape)}", single


def mask_cases(case: Case, inputs: Inputs) -> Iterator[tuple[str, Inputs, bool]]:
    """Each probe of a mask with its name, and whether the mask is surely one."""
    for mask in case.masks:
        valid = mask.valid(inputs)
        empty, single, partial = torch.zeros_like(valid), torch.zeros_like(valid), valid.clone()
        yield f"an empty `{mask.name}`", mask.replaced(inputs, empty), mask.certain
        if valid.any():
            single[tuple(valid.nonzero()[0])] = True
            yield f"one valid element in `{mask.name}`", mask.replaced(inputs, single), mask.certain
        if valid.ndim > 1 and len(valid) > 1:
            partial[0] = False
            name = f"a sample with an empty `{mask.name}`"
            yield name, mask.replaced(inputs, partial), mask.certain

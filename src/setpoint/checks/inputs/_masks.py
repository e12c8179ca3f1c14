"""Which inputs switch elements off, which way round, and in which other inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from setpoint.checks.inputs._stated import stated_roles
from setpoint.checks.inputs._values import (
    bounds,
    class_axes,
    is_binary,
    is_whole,
    other_values,
    simplex_axis,
)
from setpoint.checks.running._subject import Sample, Subject
from setpoint.checks.running._tensors import Inputs, distance
from setpoint.checks.running._trace import Call, Trace, ancestors

_USUAL_IGNORE_INDICES = (-100, 255)
_USUAL_HOLES = (math.nan, math.inf, -1, 0)
_SELECTIONS = {"mul", "getitem", "where", "masked_fill", "masked_select"}
_COMPLEMENTS = {"invert", "logical_not", "bitwise_not"}


@dataclass(frozen=True)
class Mask:
    """An input that switches elements off.

    Attributes:
        keeps: In an input of zeros and ones, the value that marks a valid element.
        ignored: In labels or a target, the value that marks an invalid one.
        certain: Whether it is known to be meant as a mask, whatever the loss does with it.
        governs: The predictions that it is seen to silence.
    """

    name: str
    keeps: bool = True
    ignored: float | None = None
    certain: bool = False
    governs: frozenset[str] = frozenset()

    @property
    def off(self) -> str:
        return f"`{self.name}` is {not self.keeps if self.ignored is None else self.ignored}"

    def valid(self, inputs: Inputs) -> Tensor:
        tensor = inputs[self.name]
        if self.ignored is None:
            return tensor.bool() == self.keeps
        return ~tensor.isnan() if math.isnan(self.ignored) else tensor.float() != self.ignored

    def over(self, inputs: Inputs, name: str) -> Tensor | None:
        """Where the input `name` is valid, or `None` if the mask does not fit it."""
        return spread(self.valid(inputs), inputs[name].shape)

    def replaced(self, inputs: Inputs, valid: Tensor | bool) -> Inputs:
        tensor, now = inputs[self.name], self.valid(inputs)
        valid = torch.full_like(now, valid) if isinstance(valid, bool) else valid
        if self.ignored is None:
            return {**inputs, self.name: (valid == self.keeps).to(tensor.dtype)}
        filled = tensor.where(now, tensor[now][0] if now.any() else tensor.new_ones(()))
        return {**inputs, self.name: filled.masked_fill(~valid, self.ignored)}

    def thinned(self, inputs: Inputs) -> Inputs:
        """`inputs` with one corner of the mask switched off, which leaves whole windows valid."""
        valid = self.valid(inputs)
        valid[tuple(slice(max(1, size // 3)) for size in valid.shape)] = False
        return self.replaced(inputs, valid)

    def is_padding(self, inputs: Inputs) -> bool:
        """Whether it keeps one run of each row, as the mask of padded sequences does."""
        valid = self.valid(inputs)
        if valid.ndim != 2 or valid.shape[1] < 5 or valid.all():
            return False
        return bool(((valid[:, 1:] & ~valid[:, :-1]).sum(1) + valid[:, 0] <= 1).all())

    def has_holes(self, inputs: Inputs, name: str) -> bool:
        """Whether the input `name` holds one filler under the mask, and real values elsewhere."""
        valid, tensor = self.over(inputs, name), inputs[name]
        hidden = tensor[:0] if valid is None else tensor[~valid].nan_to_num(0, 0, 0)
        return hidden.numel() > 1 and not is_whole(tensor) and bool((hidden == hidden[0]).all())

    def filled(self, inputs: Inputs, predictions: list[str]) -> Inputs:
        """`inputs` with harmless values under the mask."""
        clean = dict(inputs)
        for name, tensor in inputs.items():
            valid = self.over(inputs, name) if tensor.is_floating_point() else None
            if name != self.name and valid is not None and not is_binary(tensor):
                low, high = bounds(tensor[valid])
                share = 0.4 if name in predictions else 0.6
                clean[name] = tensor.where(valid, low + share * (high - low))
        return clean


def spread(mask: Tensor, shape: torch.Size) -> Tensor | None:
    """Expand `mask` to `shape`, lining it up as a loss would."""
    missing = len(shape) - mask.ndim
    if missing < 0:
        axis = next((d for d in (1, -1) if mask.ndim > 1 and mask.shape[d] == 1), None)
        return None if axis is None else spread(mask.squeeze(axis), shape)
    ones = (1,) * missing
    trailing, channels = (*mask.shape, *ones), (*mask.shape[:1], *ones, *mask.shape[1:])
    layouts = (channels, trailing) if mask.ndim > 2 else (trailing, channels)
    for layout in (*layouts, (*ones, *mask.shape)):
        if all(size in (1, full) for size, full in zip(layout, shape, strict=True)):
            return mask.reshape(layout).expand(shape)
    return None


def possible_masks(subject: Subject, sample: Sample) -> Iterator[Mask]:
    """Each way to read an input as a mask. They have yet to be seen to act as one."""
    stated = stated_roles(subject.originals)
    for name in subject.originals:
        tensor, role = sample.inputs[name], stated.get(name)
        if role and (role.role == "mask" or role.ignore_index is not None):
            yield Mask(name, role.keeps, role.ignore_index, certain=True)
        elif name in subject.predictions or tensor.numel() < 2 or (role and role.role == "data"):
            continue
        elif not is_binary(tensor):
            yield from _marked_values(subject, sample, name)
        elif not role and not (tensor.ndim > 1 and tensor.is_floating_point() and _one_hot(tensor)):
            yield from (Mask(name, keeps) for keeps in (True, False))


def _one_hot(tensor: Tensor) -> bool:
    return simplex_axis(tensor) is not None


def _marked_values(subject: Subject, sample: Sample, name: str) -> Iterator[Mask]:
    tensor = sample.inputs[name]
    fits = [(sample.inputs[p], class_axes(sample.inputs[p], tensor)) for p in subject.predictions]
    classes = max((pred.shape[axis] for pred, axes in fits for axis in axes), default=0)
    calls = (c for c in sample.trace.calls if c.operands[1:2] and name in c.operands[1].sources)
    told = [getattr(subject.loss, "ignore_index", None)]
    told += [call.arguments.get("ignore_index") for call in calls]
    # Every `cross_entropy` passes -100 on, so that counts only where the labels hold it.
    told = [value for value in told if isinstance(value, int) and value != -100]
    for value in dict.fromkeys((*_USUAL_IGNORE_INDICES, *told, *_USUAL_HOLES)):
        mask = Mask(name, ignored=value)
        valid = mask.valid(sample.inputs)
        rest = tensor[valid]
        if not rest.numel() or (valid.all() and value not in told):
            continue
        low, high = bounds(rest)
        are_labels = low >= 0 and (is_binary(rest) or not tensor.is_floating_point())
        is_class = 0 <= value < (classes or high + 100) or (high == 0 and not classes)
        if are_labels and not is_class and value in (*_USUAL_IGNORE_INDICES, *told):
            yield replace(mask, certain=True)
        elif not valid.all():
            yield mask


def by_gradient(mask: Mask, sample: Sample, predictions: list[str]) -> Mask:
    """`mask` with the predictions that have a gradient where it is on, and none where it is off."""
    governs = set()
    for name in predictions:
        valid = mask.over(sample.inputs, name)
        if valid is not None and not valid.all():
            moves = sample.outcome.gradients[name].nan_to_num(0, 0, 0) != 0
            governs.update([name] * bool(moves.any() and not (moves & ~valid).any()))
    return replace(mask, governs=frozenset(governs))


def is_silenced(subject: Subject, mask: Mask, inputs: Inputs, name: str) -> bool:
    """Whether the input `name` has no effect once the mask is all off."""

    def without_nan(_: Call, result: Any) -> Any:
        """The mean over no elements becomes 0, so that it hides no other term."""
        is_real = isinstance(result, Tensor) and result.is_floating_point()
        return result.nan_to_num(0, 0, 0) if is_real and not result.isfinite().all() else result

    empty = mask.replaced(inputs, False)
    before, after = (
        subject.run(variant, trace=Trace(without_nan), backward=False)
        for variant in (empty, {**empty, name: other_values(inputs[name])})
    )
    return before.healthy and distance(before.terms, after.terms) < 1e-6


def selections(trace: Trace, name: str) -> tuple[set[str], set[bool]]:
    """The inputs that `name` selects from or multiplies, and whether as it is or inverted."""
    selected: set[str] = set()
    sides: set[bool] = set()
    for call in trace.calls:
        own = next((v for v in call.operands if v.sources == {name} and v.shape), None)
        if own is None or call.name not in _SELECTIONS or call.sources == {name}:
            continue
        makers = [value.call for value in ancestors(own) if value.call]
        if call.name == "where" and len(call.live) > 1:
            sides |= {True, False}
        elif not any(maker.name == "add" for maker in makers):  # As in a weight of `1 + 4 * edge`.
            selected |= call.sources - {name}
            if call.name in ("mul", "getitem") and call.live:
                sides.add(not any(map(_is_complement, makers)))
    return selected, sides


def _is_complement(call: Call) -> bool:
    compared = call.arguments.get(1)
    return call.name in _COMPLEMENTS or (call.name, compared) in (("rsub", 1), ("eq", 0))

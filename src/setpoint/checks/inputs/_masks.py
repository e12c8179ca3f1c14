"""Which inputs switch elements off, which way round, and in which other inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from setpoint.checks.inputs import _values as values
from setpoint.checks.inputs._stated import stated
from setpoint.checks.running._subject import Sample, Subject
from setpoint.checks.running._tensors import Inputs, distance, is_finite
from setpoint.checks.running._trace import RESHAPES, Call, Trace

_IGNORE_INDICES, _HOLES = (-100, 255), (math.nan, math.inf, -1, 0)
_SELECTIONS = {"mul", "getitem", "where", "masked_fill", "masked_select"}
_COMPLEMENTS = {"invert", "logical_not", "bitwise_not", "lt", "le", "rsub"}


@dataclass(frozen=True)
class Mask:
    name: str
    keeps: bool = True  # In an input of zeros and ones, the value of a valid element.
    ignored: float | None = None  # In labels or a target, the value of an invalid one.
    certain: bool = False  # Whether it is meant as a mask, whatever the loss does with it.
    governs: frozenset[str] = frozenset()  # The predictions that it is seen to silence.
    cuts: tuple[str, int] | None = None  # If it holds lengths, a prediction and the axis they cut.

    @property
    def off(self) -> str:
        if self.cuts:
            return f"`{self.name}` has ended"
        return f"`{self.name}` is {not self.keeps if self.ignored is None else self.ignored}"

    def valid(self, inputs: Inputs) -> Tensor:
        tensor = inputs[self.name]
        if self.cuts:
            steps = torch.arange(inputs[self.cuts[0]].shape[self.cuts[1]], device=tensor.device)
            tensor = steps < tensor[:, None]
        if self.ignored is None:
            return tensor.bool() == self.keeps
        return ~tensor.isnan() if math.isnan(self.ignored) else tensor.float() != self.ignored

    def over(self, inputs: Inputs, name: str) -> Tensor | None:
        """Where the input `name` is valid, or `None` if the mask does not fit it."""
        return values.spread(self.valid(inputs), inputs[name].shape)

    def replaced(self, inputs: Inputs, valid: Tensor | bool) -> Inputs:
        tensor, now = inputs[self.name], self.valid(inputs)
        valid = torch.full_like(now, valid) if isinstance(valid, bool) else valid
        if self.ignored is None:
            on = valid == self.keeps
            return {**inputs, self.name: (on.sum(1) if self.cuts else on).to(tensor.dtype)}
        filled = tensor.where(now, tensor[now][0] if now.any() else tensor.new_ones(()))
        return {**inputs, self.name: filled.masked_fill(~valid, self.ignored)}

    def thinned(self, inputs: Inputs) -> Inputs:
        """`inputs` with one corner of the mask switched off, which leaves whole windows valid."""
        valid = self.valid(inputs)
        valid[tuple(slice(max(1, size // 3)) for size in valid.shape)] = False
        return self.replaced(inputs, valid)

    def is_padding(self, inputs: Inputs) -> bool:
        """Whether it keeps one run of each row, as the mask of padded sequences does."""
        on = self.valid(inputs)
        is_table = on.ndim == 2 and on.shape[1] > 4 and not on.all()
        return is_table and bool(((on[:, 1:] & ~on[:, :-1]).sum(1) + on[:, 0] <= 1).all())

    def is_tail(self, inputs: Inputs) -> bool:
        """Whether it pads rows on the right to the longest, as the mask of a prompt does not."""
        on = self.valid(inputs)
        return self.is_padding(inputs) and bool(on[:, 0].all() and on[:, -1].any())

    def has_holes(self, inputs: Inputs, name: str) -> bool:
        """Whether the input `name` holds one filler under the mask, and other values elsewhere."""
        valid, tensor = self.over(inputs, name), inputs[name]
        hidden = tensor[:0] if valid is None else tensor[~valid].nan_to_num(0, 0, 0)
        is_filler = len(hidden) > 1 and bool((hidden == hidden[0]).all())
        return is_filler and not values.is_binary(tensor)

    def filled(self, inputs: Inputs, predictions: list[str]) -> Inputs:
        """`inputs` with harmless values under the mask."""
        clean = dict(inputs)
        for name, tensor in inputs.items():
            if (valid := self.over(inputs, name)) is not None and not values.is_whole(tensor):
                (low, high), share = values.bounds(tensor[valid]), 0.6 - 0.2 * (name in predictions)
                clean[name] = tensor.where(valid, low + share * (high - low))
        return clean


def possible_masks(subject: Subject, sample: Sample) -> Iterator[Mask]:
    """Each way to read an input as a mask. They have yet to be seen to act as one."""
    for name, original in subject.originals.items():
        tensor, (role, keeps, ignore_index) = sample.inputs[name], stated(original)
        if role == "mask" or ignore_index is not None:
            yield Mask(name, keeps, ignore_index, certain=True)
        elif name not in subject.predictions and tensor.numel() > 1 and role != "data":
            if not values.is_binary(tensor):
                yield from _marked_values(subject, sample, name)
                yield from () if role else _lengths(subject, sample.inputs, name)
            elif not role and not (tensor.is_floating_point() and values.simplex_axis(tensor)):
                yield from (Mask(name, keeps) for keeps in (True, False))


def _lengths(subject: Subject, inputs: Inputs, name: str) -> Iterator[Mask]:
    low, high = values.bounds(tensor := inputs[name])
    if tensor.ndim == 1 and not tensor.is_floating_point() and 0 < low < high:
        for other in (n for n in subject.predictions if n not in subject.parameters):
            shape = inputs[other].shape
            axes = {1, len(shape) - 1} if shape[1:] and shape[0] == len(tensor) else ()
            yield from (Mask(name, cuts=(other, d)) for d in axes if shape[d] >= max(high, 5))


def _marked_values(subject: Subject, sample: Sample, name: str) -> Iterator[Mask]:
    tensor, preds = sample.inputs[name], [sample.inputs[p] for p in subject.predictions]
    classes = max((p.shape[d] for p in preds for d in values.class_axes(p, tensor)), default=0)
    calls = (c for c in sample.trace.calls if c.operands[1:] and name in c.operands[1].sources)
    told = [call.arguments.get("ignore_index") for call in calls]
    told.append(getattr(subject.loss, "ignore_index", None))
    # Every `cross_entropy` passes -100 on, so that counts only where the labels hold it.
    indices = [value for value in told if isinstance(value, int) and value != -100]
    indices += [int(value) for value in sample.trace.compared(name) if value in _IGNORE_INDICES]
    # The labels' type may be too narrow to hold it.
    indices = [i for i in indices if torch.tensor(i, device="cpu").to(tensor).item() == i]
    for value in dict.fromkeys((*_IGNORE_INDICES, *indices, *_HOLES)):
        valid = (mask := Mask(name, ignored=value)).valid(sample.inputs)
        if valid.any() and (value in indices or not valid.all()):
            low, high = values.bounds(rest := tensor[valid])
            are_labels = low >= 0 and (values.is_binary(rest) or not tensor.is_floating_point())
            is_class = 0 <= value < (classes or high + 100) or (high == 0 and not classes)
            certain = are_labels and not is_class and value in (*_IGNORE_INDICES, *indices)
            if certain or not valid.all():
                yield replace(mask, certain=certain)


def by_gradient(mask: Mask, sample: Sample, predictions: list[str]) -> Mask:
    """`mask` with the predictions that have a gradient where it is on, and none where it is off."""
    governs = set()
    is_read = not sample.trace.is_complete or sample.trace.reading(mask.name)
    for name in predictions if is_read else ():
        if (valid := mask.over(sample.inputs, name)) is not None and not valid.all():
            moves = sample.outcome.gradients[name].nan_to_num(0, 0, 0) != 0
            if moves.any() and not (moves & ~valid).any():
                governs.add(name)
    return replace(mask, governs=frozenset(governs))


def is_silenced(subject: Subject, mask: Mask, inputs: Inputs, name: str) -> bool:
    """Whether the input `name` has no effect once the mask is all off."""

    def without_nan(_: Call, result: Any) -> Any:
        # The mean over no elements becomes 0, so that it hides no other term.
        is_broken = isinstance(result, Tensor) and not is_finite(result)
        return result.nan_to_num(0, 0, 0) if is_broken else result

    if name in mask.governs:
        return True
    empty = mask.replaced(inputs, False)
    variants = empty, {**empty, name: values.other_values(inputs[name])}
    before, after = (subject.run(v, trace=Trace(without_nan), backward=False) for v in variants)
    return before.healthy and distance(before.terms, after.terms) < 1e-6


def scores_ignored(trace: Trace, mask: Mask) -> bool:
    """Whether a term is meant for the unlabelled elements, as in semi-supervised learning."""
    picks = (c for c in trace.calls if c.name in ("mul", "getitem") and c.live)
    for history in (value.history() for call in picks for value in call.operands):
        steps = (step for step in history if step.name not in RESHAPES)
        if [(step.name, step.arguments.get(1)) for step in steps] == [("eq", mask.ignored)]:
            return True
    return False


def selections(trace: Trace, name: str) -> tuple[set[str], set[bool]]:
    """The inputs that `name` selects from, and the values of it at which a prediction is kept."""
    selected: set[str] = set()
    sides: set[bool] = set()
    for call in (call for call in trace.calls if call.name in _SELECTIONS):
        own = next((v for v in call.operands if v.sources == {name} and v.shape), None)
        # A sum makes it a weight, as in `1 + 4 * edge`.
        if own is None or "add" in (steps := [step.name for step in own.history()]):
            continue
        selected |= call.sources - {name}
        zeros = sum(step.name == "eq" and step.arguments.get(1) == 0 for step in own.history())
        flips = zeros + sum(step in _COMPLEMENTS for step in steps) + (call.name == "masked_fill")
        for live in call.live:
            is_else = call.name == "where" and live is call.operands[-1] and 2 not in call.arguments
            sides.add((flips + is_else) % 2 == 0)
    return selected, sides

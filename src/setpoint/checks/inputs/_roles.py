"""Which input is a target, and which is a mask. The manual states the rule; names play no part."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from setpoint.checks.inputs import _values as values
from setpoint.checks.inputs._masks import Holes, Mask, ignored_labels, tested_values
from setpoint.checks.inputs._stated import stated
from setpoint.checks.inputs._targets import Prediction
from setpoint.checks.running._subject import Sample, Subject
from setpoint.checks.running._tensors import Inputs, distance, is_finite
from setpoint.checks.running._trace import Call, Trace

_MOST_TESTS = 4  # A loop over classes tests the labels once for each.


class Roles(NamedTuple):
    predictions: list[Prediction]  # But for a model's parameters.
    masks: list[Mask]

    @property
    def targets(self) -> set[str]:
        return {role.target for role in self.predictions if role.target}


def find_roles(subject: Subject, given: Sample, small: Sample) -> Roles:
    """Values are read from `given`, and further runs are made on its crop."""
    masks = [
        _oriented(subject, small.inputs, mask)
        for name in subject.originals
        if name not in subject.predictions
        for mask in _masks_in(subject, given, name)
    ]
    switches = [mask for mask in masks if not isinstance(mask, Holes)]
    predictions = _with_targets(subject, small, switches)
    targets = {role.target for role in predictions}

    def is_kept(mask: Mask) -> bool:
        if isinstance(mask, Holes):
            # Unlike `truth > 0`, a test such as `labels == 3` chooses between terms.
            return mask.certain or bool(mask.governs)
        return mask.name not in targets

    return Roles(predictions, [mask for mask in masks if is_kept(mask)])


def _masks_in(subject: Subject, sample: Sample, name: str) -> Iterator[Mask]:
    tensor, (role, keeps, ignore_index) = sample.inputs[name], stated(subject.originals[name])
    if role == "mask":
        yield Mask(name, keeps, certain=True)
    elif ignore_index is not None:
        yield Holes(name, certain=True, bound=ignore_index)
    elif role == "data" or tensor.numel() < 2:
        return
    elif ignored := list(ignored_labels(subject.loss, sample.trace, name, tensor)):
        yield from ignored
    elif not values.is_binary(tensor):
        yield from list(dict.fromkeys(tested_values(sample.trace, name, tensor)))[:_MOST_TESTS]
    elif not role and not (tensor.is_floating_point() and values.simplex_axis(tensor)):
        yield Mask(name)


def _with_targets(subject: Subject, sample: Sample, switches: list[Mask]) -> list[Prediction]:
    inputs, _, trace = sample

    def preference(name: str) -> tuple[bool, ...]:
        is_stated = stated(subject.originals[name]).role == "target"
        return not is_stated, name in subject.predictions, inputs[name].dtype == torch.bool

    def leaves_nothing(mask: Mask) -> bool:
        # Without positives, an overlap is constant too, but its loss is 1.
        return mask.silences and not abs(subject.run(mask.replaced(inputs, False)).total) > 0

    barred = {mask.name for mask in switches if mask.certain or leaves_nothing(mask)}
    barred |= {name for name, tensor in subject.originals.items() if stated(tensor).role == "data"}
    others = [name for name in subject.originals if name not in barred]
    found: list[Prediction] = []
    for name in (name for name in subject.predictions if name not in subject.parameters):
        alone = Prediction.of(name, inputs[name])
        met = {source for call in trace.reading(name) for source in call.sources}
        near = [other for other in others if other in met or not trace.is_complete]
        # Each of several outputs has its own target, which it meets before the others.
        near.sort(key=lambda other: (preference(other), _first_meeting(trace, name, other)))
        taken = {name, *(role.name for role in found if role.target)}
        fits = (alone.paired(inputs, other, trace) for other in near if other not in taken)
        is_target = any(role.target == name for role in found)
        found.append(alone if is_target else next(filter(None, fits), alone))
    return found


def _first_meeting(trace: Trace, *names: str) -> int:
    return next((i for i, call in enumerate(trace.calls) if call.sources.issuperset(names)), 0)


def _oriented(subject: Subject, inputs: Inputs, mask: Mask) -> Mask:
    """`mask`, turned round if True marks padding, with the inputs that it selects from."""
    off, on = (_switched(subject, inputs, mask, valid) for valid in (False, True))
    if not (mask.certain or isinstance(mask, Holes)) and on.strength > off.strength:
        mask, off, on = replace(mask, keeps=False), on, off
    is_stated = mask.certain and not isinstance(mask, Holes)
    if on.strength >= max(off.strength, mask.certain) and not is_stated:
        return mask  # It switches nothing off, or each of its sides has a term, as in inpainting.
    governs = subject.originals if off.is_silent or mask.certain else off.emptied
    return replace(mask, governs=frozenset(governs), silences=off.is_silent)


class _Switched(NamedTuple):
    is_silent: bool  # Whether the loss is then the same for any prediction.
    emptied: set[str]  # The inputs behind the steps that then keep nothing of a prediction.

    @property
    def strength(self) -> int:
        return 2 if self.is_silent else bool(self.emptied)


def _switched(subject: Subject, inputs: Inputs, mask: Mask, valid: bool) -> _Switched:
    """Run the loss with all of `mask` on, or all of it off."""
    emptied: set[str] = set()

    def observe(call: Call, result: Any) -> Any:
        if not isinstance(result, Tensor) or not result.is_floating_point() or result.is_sparse:
            return result
        # The mean over no elements becomes 0, so that it hides no other term.
        result = result if is_finite(result) else result.nan_to_num(0, 0, 0)
        if call.live and mask.name in call.sources and result.numel() != 1:
            if not result.numel() or result.min() == result.max():
                emptied.update(call.sources)
        return result

    inputs = mask.replaced(inputs, valid)
    moved = inputs | {name: values.other_values(inputs[name]) for name in subject.predictions}
    first = subject.run(inputs, trace=Trace(observe), backward=False)
    if not first.healthy:
        return _Switched(False, emptied)
    second = subject.run(moved, trace=Trace(observe), backward=False)
    return _Switched(distance(first.terms, second.terms) == 0, emptied)

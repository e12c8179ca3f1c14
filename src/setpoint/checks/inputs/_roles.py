"""Telling masks from targets by what the loss does with them. Names play no part."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from setpoint.checks.inputs._masks import (
    Mask,
    by_gradient,
    is_silenced,
    possible_masks,
    selections,
)
from setpoint.checks.inputs._stated import stated_roles
from setpoint.checks.inputs._targets import Prediction, pair
from setpoint.checks.inputs._values import is_binary, other_values
from setpoint.checks.running._subject import Sample, Subject
from setpoint.checks.running._tensors import Inputs, distance


@dataclass
class Roles:
    """What the inputs are.

    Attributes:
        predictions: Those that are not a model's parameters.
        unused: Inputs that look like a mask and have no effect.
    """

    predictions: list[Prediction] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    @property
    def targets(self) -> set[str]:
        return {role.target for role in self.predictions if role.target and role.pull}


def find_roles(subject: Subject, whole: Sample, small: Sample) -> Roles:
    """Values and gradients are read from `whole`, and further runs are made on its crop."""
    names = [name for name in subject.predictions if name not in subject.parameters]
    possible = [by_gradient(mask, whole, names) for mask in possible_masks(subject, whole)]
    possible = [m for m in possible if m.certain or len(selections(whole.trace, m.name)[1]) < 2]
    masks: dict[str, Mask] = {}
    for mask in sorted(possible, key=lambda mask: not mask.certain):
        if mask.certain or mask.governs:
            masks.setdefault(mask.name, mask)
    roles = Roles(_pair_all(subject, small, list(masks.values()), names))
    for mask in possible:
        if mask.name in masks or (mask.ignored is None and mask.name in roles.targets):
            continue
        if seen := _acting(subject, small, mask, roles):
            masks[mask.name] = seen
        elif mask.keeps and mask.ignored is None and _is_unused(subject, small, mask, names):
            roles.unused.append(mask.name)
    roles.masks = [m for m in masks.values() if not _is_filler(m, masks.values(), whole.inputs)]
    # An input that merely fits a prediction is not its target if it is a mask.
    switches = {mask.name for mask in roles.masks if mask.ignored is None} | {*roles.unused}
    for i, role in enumerate(roles.predictions):
        if role.target in switches and not role.pull:
            roles.predictions[i] = Prediction.of(role.name, small.inputs[role.name])
    return roles


def _is_filler(mask: Mask, masks: Iterable[Mask], inputs: Inputs) -> bool:
    """Whether the marked value only stands where another input is the mask."""
    others = (other.over(inputs, mask.name) for other in masks if other.ignored is None)
    hidden = (valid is not None and not (valid & ~mask.valid(inputs)).any() for valid in others)
    return mask.ignored is not None and not mask.certain and any(hidden)


def _pair_all(
    subject: Subject, sample: Sample, masks: list[Mask], names: list[str]
) -> list[Prediction]:
    stated, trace = stated_roles(subject.originals), sample.trace
    told = [name for name, role in stated.items() if role.role == "target"]
    found: list[Prediction] = []
    for name in sorted(names, key=lambda name: name not in sample.outcome.connected):
        alone = Prediction.of(name, sample.inputs[name])
        # Of two predictions that are compared with each other, one stands as the target.
        if name in {role.target for role in found if role.pull}:
            found.append(alone)
            continue
        barred = {name, *stated, *(r.name for r in found if r.target)}
        barred |= {mask.name for mask in masks if mask.ignored is None and name in mask.governs}
        others = [n for n in subject.originals if n not in barred]
        if trace.is_complete:
            others = [n for n in others if any({n, name} <= call.sources for call in trace.calls)]
        role = pair(subject, sample, masks, alone, told)
        if role.target:
            found.append(replace(role, pull=role.pull or 1))
        else:
            role = pair(subject, sample, masks, alone, others)
            found.append(alone if role.target in names and role.pull < 1 else role)
    return found


def _acting(subject: Subject, sample: Sample, mask: Mask, roles: Roles) -> Mask | None:
    """`mask`, if it silences an input entirely when it is all off, or else in one term."""
    inputs, trace = sample.inputs, sample.trace
    if mask.ignored is not None:
        # A shift hides an ignored class from the gradient's pattern.
        is_told = any(c.arguments.get("ignore_index") == mask.ignored for c in trace.calls)
        return mask if is_told else None
    selected, sides = selections(trace, mask.name)
    names = [role.name for role in roles.predictions]
    opposite = replace(mask, keeps=not mask.keeps)
    tried = [n for n in subject.originals if n != mask.name and (n in selected or n in names)]
    silenced = {
        name
        for name in tried[:8]
        if is_silenced(subject, mask, inputs, name)
        and not is_silenced(subject, opposite, inputs, name)
    }
    is_only_target = any(role.target == mask.name for role in roles.predictions) and all(
        name in subject.predictions for name in selected
    )
    if silenced or (sides == {mask.keeps} and not is_only_target):
        return replace(mask, governs=frozenset(silenced.intersection(names)))
    return None


def _is_unused(subject: Subject, sample: Sample, mask: Mask, names: list[str]) -> bool:
    inputs, tensor = sample.inputs, sample.inputs[mask.name]
    fits = any(mask.over(inputs, name) is not None for name in names)
    if not fits or any(mask.name in call.sources for call in sample.trace.calls):
        return False
    flipped = subject.run({**inputs, mask.name: other_values(tensor)}, backward=False)
    return is_binary(tensor) and distance(sample.outcome.terms, flipped.terms) == 0

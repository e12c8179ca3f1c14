"""Telling masks from targets by what the loss does with them. Names play no part."""

from dataclasses import replace
from typing import NamedTuple

from setpoint.checks.inputs._masks import Mask, by_gradient, is_silenced, possible_masks, selections
from setpoint.checks.inputs._stated import stated
from setpoint.checks.inputs._targets import Prediction, pair
from setpoint.checks.inputs._values import other_values
from setpoint.checks.running._subject import Sample, Subject
from setpoint.checks.running._tensors import distance


class Roles(NamedTuple):
    predictions: list[Prediction]  # But for a model's parameters.
    masks: list[Mask]
    unused: list[Mask]  # Inputs that look like a mask and switch nothing off.

    @property
    def targets(self) -> set[str]:
        return {role.target for role in self.predictions if role.pull}


def find_roles(subject: Subject, whole: Sample, small: Sample) -> Roles:
    """Values and gradients are read from `whole`, and further runs are made on its crop."""
    names = [name for name in subject.predictions if name not in subject.parameters]
    possible = [by_gradient(mask, whole, names) for mask in possible_masks(subject, whole)]
    # One that keeps both sides chooses between two terms, as in inpainting or a loss of pairs.
    both = {m.name for m in possible if len(selections(whole.trace, m.name)[1]) == 2}
    possible = [m for m in possible if m.ignored is not None or m.certain or m.name not in both]
    # Lengths add nothing to a mask, and labels differ from them in never reaching the axis's end.
    masked = any(m.certain or (m.governs and m.ignored is None and not m.cuts) for m in possible)
    lengths = [m for m in possible if m.cuts and (m.governs or m.valid(whole.inputs)[:, -1].any())]
    possible = [m for m in possible if not m.cuts] + ([] if masked else lengths)
    plain = sorted((m for m in possible if m.certain or m.governs), key=lambda m: m.certain)
    masks = {mask.name: mask for mask in plain}
    roles = Roles(_pair_all(subject, small, list(masks.values()), names), [], [])
    for mask in possible:
        if mask.name in masks or (mask.ignored is None and mask.name in roles.targets):
            continue
        if seen := _acting(subject, small, mask, roles):
            masks[mask.name] = seen
        elif mask.keeps and mask.ignored is None and _is_unused(subject, small, mask, names):
            roles.unused.append(mask)
    switches = [mask for mask in masks.values() if mask.ignored is None]
    for mask in masks.values():
        # A value that only stands where another input is the mask is a filler.
        covers = (other.over(whole.inputs, mask.name) for other in switches)
        fills = any(on is not None and mask.valid(whole.inputs)[on].all() for on in covers)
        if mask.ignored is None or mask.certain or not fills:
            roles.masks.append(mask)
    for i, role in enumerate(roles.predictions):
        if not role.pull and role.target in {mask.name for mask in switches}:
            roles.predictions[i] = Prediction.of(role.name, small.inputs[role.name])
    return roles


def _pair_all(
    subject: Subject, sample: Sample, masks: list[Mask], names: list[str]
) -> list[Prediction]:
    kinds = {name: stated(tensor).role for name, tensor in subject.originals.items()}
    found: list[Prediction] = []
    for name in sorted(names, key=lambda name: name not in sample.outcome.connected):
        alone = Prediction.of(name, sample.inputs[name])
        barred = {name, *(role.name for role in found if role.target)}
        barred |= {mask.name for mask in masks if mask.ignored is None and name in mask.governs}
        free = [n for n in kinds if n not in barred]
        told, rest = ([n for n in free if kinds[n] == k] for k in ("target", ""))
        if (role := pair(subject, sample, masks, alone, told)).target:
            role = replace(role, pull=role.pull or 1)
        # Of two predictions that are compared with each other, one stands as the target.
        elif name not in {role.target for role in found if role.pull}:
            role = pair(subject, sample, masks, alone, rest)
        # Two predictions that are both trained may be meant to repel each other.
        is_apart = role.target in (sample.outcome.connected if role.pull else names)
        found.append(alone if is_apart and role.pull < 1 else role)
    return found


def _acting(subject: Subject, sample: Sample, mask: Mask, roles: Roles) -> Mask | None:
    """`mask`, if it silences an input entirely when it is all off, or else in one term."""
    trace = sample.trace
    if mask.ignored is not None:
        # A shift hides an ignored class from the pattern of the gradient.
        told = (call.arguments.get("ignore_index") for call in trace.calls)
        return mask if mask.ignored in told else None
    if mask.cuts and not any(c.name in ("lt", "le", "gt", "ge") for c in trace.reading(mask.name)):
        return None
    selected, sides = selections(trace, mask.name)
    names = {role.name for role in roles.predictions}
    opposite = replace(mask, keeps=not mask.keeps, governs=frozenset())
    silenced = {
        name
        for name in [name for name in subject.originals if name in selected | names][:8]
        if is_silenced(subject, mask, sample.inputs, name)
        and not is_silenced(subject, opposite, sample.inputs, name)
    }
    is_label = selected <= names and any(role.target == mask.name for role in roles.predictions)
    acts = silenced or (sides if mask.cuts else sides == {mask.keeps} and not is_label)
    return replace(mask, governs=frozenset(silenced & names)) if acts else None


def _is_unused(subject: Subject, sample: Sample, mask: Mask, names: list[str]) -> bool:
    fits = any(mask.over(sample.inputs, name) is not None for name in names)
    if not fits or sample.trace.reading(mask.name):
        # Lengths may only divide a sum that runs over the padding too.
        joins = (c.name for c in sample.trace.reading(mask.name) if c.sources != {mask.name})
        return fits and bool(mask.cuts) and next(joins, None) == "div"
    flipped = {**sample.inputs, mask.name: other_values(sample.inputs[mask.name])}
    return distance(sample.outcome.terms, subject.run(flipped, backward=False).terms) == 0

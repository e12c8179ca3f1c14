"""`mask-leak`: a masked-out element changes the value or the gradient."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from setpoint.checks._case import Case
from setpoint.checks._masks import Mask
from setpoint.checks._origin import origin
from setpoint.checks._outcome import Inputs, Outcome, distance
from setpoint.checks._place import Place
from setpoint.checks._report import Finding, Severity, Skipped, describe, finding
from setpoint.checks._resize import tile
from setpoint.checks._roles import bounds, is_binary, noise
from setpoint.checks._trace import Call, Trace
from setpoint.checks._tree import is_finite, named_tensors

CODE = "mask-leak"
_MASK_FIRST = (
    "Replace the masked-out elements before any arithmetic, with `torch.where(mask, x, 1)` on "
    "each input: 0 times NaN is NaN, forwards and backwards. `@sp.losses.pointwise` does that "
    "for a formula."
)
_MASK_ALL = (
    "Apply the mask to every term and every statistic (mean, median, maximum), and count a pair "
    "or a window only where all of it is valid. The losses in `sp.losses` and `sp.depth` do."
)


def probe_mask_leak(case: Case) -> Iterator[Finding | Skipped]:
    if not case.masks:
        yield Skipped(CODE, "", "no input is a mask")
    elif case.repair == "mask":
        call = origin(case, case.given.inputs, case.given.outcome)
        message = f"Masked-out elements reach the result: {case.given.outcome.defect}."
        yield finding(CODE, "error", message, _MASK_FIRST, call.place if call else None)
    else:
        for mask in case.masks:
            yield from _probe_mask(case, mask)


def _probe_mask(case: Case, mask: Mask) -> Iterator[Finding | Skipped]:
    inputs, base = case.comparable().inputs, case.small.outcome
    if mask.surprising:
        message = f"The loss counts only the elements where `{mask.name}` is {mask.keeps}."
        fix = "Invert the mask, or name it for what it marks, as in `valid` or `padding_mask`."
        yield finding(CODE, "warning", message, fix, case.subject.place)
    if mask.valid(inputs).all():
        inputs = mask.thinned(inputs)
        base = case.run(inputs)
        if not base.healthy:
            yield Skipped(CODE, mask.name, "the loss is not finite with part of the mask off")
            return
    leaks = []
    for name, what, values, severity in _poisons(case, mask, inputs):
        probe = {**inputs, name: inputs[name].where(_in_use(case, mask, inputs, name), values)}
        outcome = case.run(probe)
        if outcome.error is not None:
            yield Skipped(CODE, f"{what} in {name}", f"the loss raised {describe(outcome.error)}")
        elif effect := _effect(base, outcome):
            place = _where(case, mask, inputs, probe, outcome)
            if not mask.certain:
                severity = "warning"
            if name in case.subject.predictions and _stays_put(outcome, probe, name):
                severity = "note"
            leaks.append(
                finding(
                    CODE,
                    severity,
                    f"Masked-out elements of `{name}` reach the result: {effect}.",
                    _MASK_FIRST if outcome.defect else _MASK_ALL,
                    place or case.subject.place,
                    f"{what} in `{name}` where `{mask.name}` is {not mask.keeps}",
                )
            )
            if leaks[-1].severity == "error":
                break
    errors = [leak for leak in leaks if leak.severity == "error"]
    leaks.sort(key=lambda leak: leak.severity == "note")
    yield from errors or _counted(case, mask, inputs) or leaks[:1]


def _in_use(case: Case, mask: Mask, inputs: Inputs, name: str) -> Tensor:
    """The elements of the input `name` that the loss may read."""
    valid = mask.over(inputs, name)
    assert valid is not None
    if any(role.name == name and role.class_axis == valid.ndim - 1 > 1 for role in case.roles):
        # A language model's logits at a masked position predict the next, valid, token.
        return valid | torch.cat([valid[..., 1:, :], valid[..., -1:, :]], dim=-2)
    return valid


def _stays_put(outcome: Outcome, probe: Inputs, name: str) -> bool:
    """Whether a NaN in the prediction spoils only its own gradient, as under `ignore_index`."""
    poisoned = ~probe[name].isfinite()
    elsewhere = outcome.gradients[name].masked_fill(poisoned, 0)
    return bool(poisoned.any()) and is_finite([outcome.terms, elsewhere])


def _counted(case: Case, mask: Mask, inputs: Inputs) -> list[Finding]:
    """Masked-out elements that are zeroed still count in a mean or a median."""
    shape, valid = inputs[case.lead].shape, mask.valid(inputs)
    for axis in reversed(range(len(shape))):
        padded = tile(inputs, case.lead, axis, 3)
        wider = mask.valid(padded).shape
        if wider != valid.shape and shape[axis] > 1:
            break
    else:
        return []
    # With the border off, a loss that pads the image sees the same windows at both sizes.
    inner = tuple(
        slice(size - (size != full)) for size, full in zip(valid.shape, wider, strict=True)
    )
    sums = []
    for variant in (inputs, padded):
        kept = torch.zeros_like(mask.valid(variant))
        kept[inner] = valid[inner]
        outcome = case.run(mask.replaced(variant, kept), backward=False)
        if not outcome.healthy:
            return []
        sums.append(_sum(outcome))
    before, after = sums
    if math.isclose(before, after, rel_tol=0.1, abs_tol=1e-6):
        return []
    message = f"The number of masked-out elements moves the loss from {before:.6g} to {after:.6g}."
    fix = (
        "Divide by the count of valid elements, and take medians and quantiles over those alone: "
        "an element set to 0 still counts."
    )
    where = f"the given inputs, padded along axis {axis} with masked-out elements"
    return [finding(CODE, "warning", message, fix, case.last_line, where)]


def _sum(outcome: Outcome) -> float:
    return sum(float(term.sum()) for term in outcome.terms.values())


def _poisons(case: Case, mask: Mask, inputs: Inputs) -> Iterator[tuple[str, str, Any, Severity]]:
    """What to put under the mask, in which input, and how bad it is if that shows."""
    targets = {role.target for role in case.roles}
    masks = {other.name for other in case.masks}
    covered = [n for n in inputs if n not in masks and mask.over(inputs, n) is not None]
    for name in covered:
        central = name in targets or name in case.subject.predictions
        yield name, "other values", _other_values(inputs[name]), "error" if central else "warning"
    for name in sorted(covered, key=lambda name: name not in targets):
        if inputs[name].is_floating_point():
            # Real targets have holes. NaN among labels or predictions is rarer.
            holes = name in targets and not torch.equal(inputs[name], inputs[name].round())
            for what, value in (("NaN", torch.nan), ("0", 0.0), ("inf", torch.inf)):
                yield name, what, value, "error" if holes else "warning"


def _other_values(tensor: Tensor) -> Tensor:
    """Different values of the same kind."""
    low, high = bounds(tensor)
    if tensor.dtype == torch.bool:
        return ~tensor
    if is_binary(tensor) and low < high:
        return 1 - tensor
    if not tensor.is_floating_point() or torch.equal(tensor, tensor.round()):
        return torch.where(tensor == high, tensor.flatten().roll(1).view_as(tensor), tensor.max())
    if low >= 0 and high <= 1:
        return 0.999 - 0.05 * noise(tensor)
    return high + (high - low) * noise(tensor) if high > 0 else low * (1 + noise(tensor))


def _effect(base: Outcome, outcome: Outcome) -> str | None:
    if outcome.defect:
        return outcome.defect
    if distance(base.terms, outcome.terms) > 1e-4:
        return f"the loss moves from {_sum(base):.6g} to {_sum(outcome):.6g}"
    return "the gradient changes" if distance(base.gradients, outcome.gradients) > 1e-3 else None


def _where(case: Case, mask: Mask, inputs: Inputs, probe: Inputs, outcome: Outcome) -> Place | None:
    """Where masked-out elements are first pooled with others, or spread NaN."""
    if outcome.defect:
        call = origin(case, probe, outcome)
        return call.place if call else None
    results: list[dict[Call, Inputs]] = []

    def keep(call: Call, result: Any) -> Any:
        tensors = named_tensors(result).items()
        results[-1][call] = {name: tensor.detach().clone() for name, tensor in tensors}
        return result

    for variant in (inputs, probe):
        results.append({})
        case.run(variant, trace=Trace(keep), backward=False)
    for (call, before), after in zip(results[0].items(), results[1].values(), strict=False):
        pooled = all(tensor.numel() < inputs[mask.name].numel() / 4 for tensor in before.values())
        if pooled and distance(before, after) > 1e-6:
            return call.place
    return None

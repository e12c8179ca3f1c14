"""`mask-leak`: a masked-out element, or one whose label is ignored, changes the result."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import SEVERITIES, Finding, Severity, finding
from setpoint.checks.inputs._masks import Mask, is_silenced, selections, spread
from setpoint.checks.inputs._resize import tile
from setpoint.checks.inputs._values import is_whole, other_values
from setpoint.checks.running._origin import origin
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._tensors import Inputs, distance, named_tensors
from setpoint.checks.running._trace import Call, Trace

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
_WINDOWS = ("conv", "pool", "unfold", "interpolate", "stft", "fft", "roll")


def probe_mask_leak(case: Case) -> Iterator[Finding]:
    if isinstance(case.repair, Mask):
        call = origin(case.subject, case.given.inputs, case.given.outcome)
        message = f"Masked-out elements reach the result: {case.given.outcome.defect}."
        yield finding(CODE, "error", message, _MASK_FIRST, call.place if call else None)
    elif case.roles.masks:
        inputs = case.comparable().inputs
        found = [fault for mask in case.roles.masks for fault in _faults(case, mask, inputs)]
        yield from sorted(found, key=lambda fault: SEVERITIES.index(fault.severity))[:1]
    elif case.roles.unused:
        name, inputs = case.roles.unused[0], case.given.inputs
        # A batch can hold masks for other losses, and zeros and ones can be anything.
        is_mask = inputs[name].dtype == torch.bool or Mask(name).is_padding(inputs)
        severity: Severity = "error" if is_mask and name in case.subject.arguments else "warning"
        message = f"`{name}` looks like a mask, and has no effect on the loss."
        yield finding(CODE, severity, message, _MASK_ALL, case.last_line)
    else:
        raise CannotProbe("no input is a mask")


def _faults(case: Case, mask: Mask, inputs: Inputs) -> Iterator[Finding]:
    share = mask.valid(case.given.inputs).float().mean()
    if not mask.keeps and not mask.certain and share < 0.4 and inputs[mask.name].ndim > 1:
        message = f"The loss counts only the {share:.0%} of elements where `{mask.name}` is False."
        fix = "Invert the mask. If True marks padding, pass `sp.checks.as_mask(x, keeps=False)`."
        yield finding(CODE, "warning", message, fix, case.subject.place)
    if mask.valid(inputs).all():
        inputs = mask.thinned(inputs)
    base, off = case.run(inputs), ~mask.valid(inputs)
    if not base.healthy:
        return
    # What another mask keeps may be that mask's business.
    for other in (other.valid(inputs) for other in case.roles.masks):
        if other.shape == off.shape and (other & off).any() and (~other & ~off).any():
            off = off & ~other
    masks = {other.name for other in case.roles.masks if other.ignored is None} | {mask.name}
    for name in case.subject.originals:
        if (
            name not in masks
            and mask.over(inputs, name) is not None
            and not _is_context(case, name)
        ):
            yield from _leaks(case, mask, inputs, base, name, off)
    yield from _counted(case, mask, inputs)


def _is_context(case: Case, name: str) -> bool:
    """Whether the input is sampled from, or fed to a model, so that all of it matters."""
    return any(
        name in call.operands[0].sources
        if call.name == "grid_sampler" or call.name == "grid_sample"
        else name in call.sources and any(v.name in case.subject.parameters for v in call.operands)
        for call in case.small.trace.calls
    )


def _poisoned(inputs: Inputs, name: str, off: Tensor, values: Any = None) -> Inputs:
    tensor, where = inputs[name], spread(off, inputs[name].shape)
    assert where is not None
    return {
        **inputs,
        name: tensor.where(~where, other_values(tensor) if values is None else values),
    }


def _effect(base: Outcome, outcome: Outcome) -> str | None:
    if outcome.error is not None or outcome.defect:
        return None if outcome.error else outcome.defect
    if distance(base.terms, outcome.terms) > 1e-4:
        return f"the loss moves from {base.value:.6g} to {outcome.value:.6g}"
    return "the gradient changes" if distance(base.gradients, outcome.gradients) > 1e-3 else None


def _leaks(
    case: Case, mask: Mask, inputs: Inputs, base: Outcome, name: str, off: Tensor
) -> Iterator[Finding]:
    tries: list[tuple[str, float | None, Severity | None]] = [("other values", None, None)]
    # Real targets have holes. NaN in a prediction, or among labels, is rare.
    if name in case.roles.targets and not is_whole(inputs[name]):
        tries += [("0", 0.0, "error"), ("NaN", math.nan, "warning"), ("inf", math.inf, "warning")]
    elif inputs[name].is_floating_point() and mask.ignored is None:
        tries += [("NaN", math.nan, "note")]
    for what, value, severity in tries:
        probe = _poisoned(inputs, name, off, value)
        if effect := _effect(base, outcome := case.run(probe)):
            changed = _changed_calls(case, inputs, probe)
            if value is None or not outcome.defect:
                severity = _severity(case, mask, inputs, name, changed)
            call = origin(case.subject, probe, outcome) if outcome.defect else None
            few = inputs[mask.name].numel() / 4
            pooled = (c for c in changed[1] if all(math.prod(v.shape) < few for v in c.outputs))
            call = call or next(pooled, None)
            if severity is not None:
                yield finding(
                    CODE,
                    severity,
                    f"Masked-out elements of `{name}` reach the result: {effect}.",
                    _MASK_FIRST if outcome.defect else _MASK_ALL,
                    call.place if call else case.subject.place,
                    f"{what} in `{name}` where {mask.off}",
                )
            return


def _changed_calls(case: Case, inputs: Inputs, probe: Inputs) -> tuple[Trace, list[Call]]:
    """The trace on `inputs`, and those of its calls whose results differ on `probe`."""
    results: list[list[Inputs]] = []

    def keep(_: Call, result: Any) -> Any:
        results[-1].append({n: t.detach().clone() for n, t in named_tensors(result).items()})
        return result

    for variant in (probe, inputs):
        results.append([])
        case.run(variant, trace=(trace := Trace(keep)), backward=False)
    steps = zip(trace.calls, *results, strict=False)
    return trace, [call for call, after, before in steps if distance(before, after) > 1e-6]


def _severity(
    case: Case, mask: Mask, inputs: Inputs, name: str, changed: tuple[Trace, list[Call]]
) -> Severity | None:
    """How bad it is that finite values of the input `name` reach the result, if it is at all."""
    (trace, calls), valid = changed, mask.valid(inputs)
    predictions, padding = set(case.subject.predictions), mask.is_padding(case.given.inputs)
    is_target = name in case.roles.targets
    if valid.ndim == 2 and valid.shape[1] > 3 and not _leaks_from_far(case, mask, inputs, name):
        # The logits at a masked position predict the next token, which is valid.
        return None if name in predictions else "warning"
    if mask.certain:
        supervised = (v.call for v in trace.summands(scalars=True) if v.sources - predictions)
        if name in predictions and not set(supervised).intersection(calls):
            return "note"
        if mask.ignored is None or any(
            r.name == name and r.target == mask.name for r in case.roles.predictions
        ):
            return "error" if valid.ndim > 1 or is_target or _is_separate(case) else "warning"
    holes = mask.has_holes(case.given.inputs, name)
    silenced = name in mask.governs or is_silenced(case.subject, mask, inputs, name)
    own = {
        name,
        *(role.target for role in case.roles.predictions if role.name == name and role.pull),
    }
    if not silenced and not own & selections(trace, mask.name)[0]:
        return None
    if valid.ndim < 2:  # Samples may interact on purpose.
        return "warning" if silenced and is_target else "note"
    if not silenced:  # One term is masked and another is not, as with a regulariser.
        if name in predictions:
            return "warning" if padding else "note"
        return "error" if is_target and (holes or padding) else "warning"
    # A window may look past the mask on purpose, unless there is nothing there to see.
    windowed = any(word in call.name for call in calls for word in _WINDOWS)
    return (
        "error" if (is_target and holes) or ((is_target or padding) and not windowed) else "warning"
    )


def _is_separate(case: Case) -> bool:
    """Whether the labels are of classes, rather than of groups whose members are compared."""
    return any(role.class_axis and role.pull for role in case.roles.predictions)


def _leaks_from_far(case: Case, mask: Mask, inputs: Inputs, name: str) -> bool:
    """Whether the end of a masked-out tail matters, which no shift of a sequence explains."""
    valid = mask.valid(inputs)
    start = valid.shape[1] // 2
    off = torch.zeros_like(valid)
    row = int(valid[:, :start].sum(1).argmax())
    valid[row, start:], off[row, start + 1 :] = False, True
    shorter = mask.replaced(inputs, valid)
    base = case.run(shorter)
    return base.healthy and bool(_effect(base, case.run(_poisoned(shorter, name, off))))


def _counted(case: Case, mask: Mask, inputs: Inputs) -> Iterator[Finding]:
    """Masked-out elements that are zeroed still count in a mean or a median."""
    shape, valid = inputs[case.lead].shape, mask.valid(inputs)
    tiled = (
        tile(inputs, case.lead, axis, 3) for axis in reversed(range(len(shape))) if shape[axis] > 1
    )
    padded = next((each for each in tiled if each[mask.name].shape != valid.shape), None)
    connected = case.small.outcome.connected
    if padded is None or not all(
        n in mask.governs or is_silenced(case.subject, mask, inputs, n) for n in connected
    ):
        return
    # With the border off, a loss that pads the image sees the same windows at both sizes.
    sizes = zip(valid.shape, padded[mask.name].shape, strict=True)
    inner, sums = tuple(slice(size - (size != full)) for size, full in sizes), []
    for variant in (inputs, padded):
        kept = torch.zeros_like(mask.valid(variant))
        kept[inner] = valid[inner]
        outcome = case.run(mask.replaced(variant, kept), backward=False)
        if not outcome.healthy:
            return
        sums.append(sum(float(term.sum()) for term in outcome.terms.values()))
    before, after = sums
    if not math.isclose(before, after, rel_tol=0.1, abs_tol=1e-6):
        # A mean over all pixels is a convention in flow and in rendering.
        usual = (
            valid.ndim > 2 and not mask.certain and math.isclose(before, 3 * after, rel_tol=0.15)
        )
        yield finding(
            CODE,
            "note" if usual else "warning",
            f"The number of masked-out elements moves the loss from {before:.6g} to {after:.6g}.",
            "Divide by the count of valid elements, and take medians and quantiles over those "
            "alone: an element set to 0 still counts.",
            case.last_line,
            f"the given inputs, with more elements where {mask.off}",
        )

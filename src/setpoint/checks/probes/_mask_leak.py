"""`mask-leak`: a masked-out element, or one whose label is ignored, changes the result."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Finding, Findings, Severity, Skipped, finding, rank
from setpoint.checks.inputs._masks import Holes, Mask
from setpoint.checks.inputs._resize import tile
from setpoint.checks.inputs._values import is_whole
from setpoint.checks.inputs._variations import poisoned
from setpoint.checks.probes._cuts import summands
from setpoint.checks.running._origin import origin
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._tensors import Inputs, distance, named_tensors
from setpoint.checks.running._trace import Call, Trace

MASK_FIRST = (
    "Mask each input before any arithmetic, with `torch.where(mask, x, 1)`: 0 * NaN is NaN."
)
_ALL = (
    "Mask every term and every statistic, and count a pair only where all of it is valid. "
    "If the input marks no missing data, pass it through `sp.checks.as_data`."
)
_COUNT = "Divide by the count of valid elements, and take medians and quantiles over those alone."
_NO_MASK = (
    "no input is a mask. If one is, pass it through `sp.checks.as_mask`, or labels through "
    "`sp.checks.as_target(x, ignore_index=...)`"
)
# With these, a loss may look past its mask on purpose: windows, tables of pairs and running sums.
_MIXING = ("conv", "pool", "unfold", "interpolate", "fft", "mm", "matmul", "einsum", "cdist", "cum")


def probe(case: Case) -> Iterator[Finding | Skipped]:
    if not case.roles.masks:
        raise CannotProbe(_NO_MASK)
    case.comparable()
    faults: list[Finding] = []
    for mask in case.roles.masks:
        inputs = case.small.inputs
        inputs = mask.thinned(inputs) if mask.valid(inputs).all() else inputs
        faults += _faults(case, mask, inputs) if mask.governs else _idle(case, mask, inputs)
        if not (mask.governs or faults):
            reason = "it switches no term off. If it marks missing data, pass it through "
            yield Skipped("", f"`{mask.name}`", f"{reason}`sp.checks.as_mask`")
    # Only one is shown, and a leak of ordinary values matters more than one of NaN.
    yield from sorted(faults, key=lambda fault: (rank(fault), fault.fix is MASK_FIRST))[:1]


def _idle(case: Case, mask: Mask, inputs: Inputs) -> Findings:
    """A mask that switches nothing off is used as an index, is only counted, or is not read."""
    name, reads = mask.name, case.small.trace.reading(mask.name)
    fits = [n for n in case.small.outcome.connected if mask.over(inputs, n) is not None]
    if isinstance(mask, Holes) or not fits:
        return
    for call in (call for call in reads if call.name == "getitem" and call.live):
        index = call.operands[-1]
        if index.unshaped().name == name and index.dtype in (torch.int32, torch.int64):
            message = f"`{name}` holds integers, so indexing with it picks rows 0 and 1."
            yield finding("error", message, "Convert it with `.bool()` first.", call.place)
    # Labels or another mask may do its work, and a batch can hold masks for other losses.
    if any(m.certain or (m.governs and not isinstance(m, Holes)) for m in case.roles.masks):
        return
    moved = inputs | {name: inputs[name].roll(1, -1)}
    if not _effect(case.run(inputs), case.run(moved)) and (
        reads == [] or moved[name].ne(inputs[name]).any()
    ):
        is_mask = inputs[name].dtype == torch.bool or mask.is_padding(case.given.inputs)
        severity: Severity = "error" if is_mask and name in case.subject.arguments else "warning"
        yield finding(severity, f"`{name}` is a mask, and masks nothing.", _ALL, case.last_line)


def _faults(case: Case, mask: Mask, inputs: Inputs) -> Findings:
    if not (base := case.run(inputs)).healthy:
        return  # `nonfinite` has tried these inputs.
    counted = list(_counted(case, mask, inputs))
    yield from (*_inverted(case, mask), *counted)
    off, masks = ~mask.valid(inputs), case.roles.masks
    # What another mask keeps may be that mask's business.
    for other in (other.valid(inputs) for other in masks):
        crosses = other.shape == off.shape and (other & off).any() and (~other & ~off).any()
        off = off & ~other if crosses else off
    spared = {*(m.name for m in masks if not isinstance(m, Holes)), *_read_whole(case)}
    for name in case.subject.originals:
        if name not in mask.governs or name in spared or mask.over(inputs, name) is None:
            continue
        for value in _poisons(case, mask, name):
            dirty = poisoned(inputs, name, _unneeded(case, off, name), value)
            if effect := _effect(base, outcome := case.run(dirty)):
                what = "other values" if value is None else str(value).replace("nan", "NaN")
                message = f"Masked-out elements of `{name}` reach the result: {effect}."
                where = f"{what} in `{name}` where {mask.off}"
                if outcome.defect:
                    call = origin(case.subject, dirty, outcome)
                    severity: Severity = "warning" if _is_open(case, mask, name) else "note"
                    yield finding(severity, message, MASK_FIRST, call and call.place, where)
                    break
                trace, changed = _changed_calls(case, inputs, dirty)
                severity = _severity(case, mask, name, trace, changed)
                if name == mask.name and not counted:
                    severity = "warning"  # It may only rely on the filler being what it is.
                pooled = (c for c in changed if math.prod(c.outputs[0].shape) < off.numel() / 4)
                yield finding(severity, message, _ALL, next((c.place for c in pooled), None), where)
                break


def _poisons(case: Case, mask: Mask, name: str) -> list[float | None]:
    """What to write under the mask in the input `name`. `None` stands for values like its own."""
    if isinstance(mask, Holes) and name == mask.name:
        is_signed = case.small.inputs[name].dtype.is_signed
        return [*mask.fillers[1:][-1:]] if is_signed else []
    return [None, math.nan] if _is_open(case, mask, name) else [None]


def _is_open(case: Case, mask: Mask, name: str) -> bool:
    """Whether real data may hold NaN there. That of a prediction would reach the model anyway."""
    given = case.given.inputs
    if isinstance(mask, Holes) or name in case.subject.predictions or is_whole(given[name]):
        return False
    is_per_element = given[mask.name].shape[-1] == given[name].shape[-1]
    return is_per_element and not mask.has_filler(given, name)


def _unneeded(case: Case, off: Tensor, name: str) -> Tensor:
    """`off`, but for the scores before a valid token, which a language model predicts it from."""
    is_score = any(role.name == name and not role.is_plain for role in case.roles.predictions)
    if is_score and off.ndim == 2 and off.shape != case.small.inputs[name].shape:
        return off & off.roll(-1, 1)
    return off


def _read_whole(case: Case) -> Iterator[str]:
    """The inputs that are sampled from, or fed to a model, so that all their elements matter."""
    for call in case.small.trace.calls:
        if call.name == "grid_sample":
            yield from call.operands[0].sources
        elif any(value.name in case.subject.parameters for value in call.operands):
            yield from call.sources


def _effect(base: Outcome, outcome: Outcome) -> str | None:
    if outcome.error or outcome.defect:
        return None if outcome.error else outcome.defect
    if distance(base.terms, outcome.terms) > 1e-4:
        return f"the loss moves from {base.value:.6g} to {outcome.value:.6g}"
    return "the gradient changes" if distance(base.gradients, outcome.gradients) > 1e-3 else None


def _changed_calls(case: Case, inputs: Inputs, dirty: Inputs) -> tuple[Trace, list[Call]]:
    """The trace on `inputs`, and those of its calls whose results differ on `dirty`."""
    results: list[Inputs] = []

    def keep(_: Call, result: Any) -> Any:
        results.append({key: t.detach().clone() for key, t in named_tensors(result).items()})
        return result

    case.run(inputs, trace=(trace := Trace(keep)), backward=False)
    case.run(dirty, trace=Trace(keep), backward=False)
    steps = zip(trace.calls, results, results[len(trace.calls) :], strict=False)
    return trace, [call for call, before, after in steps if distance(before, after) > 1e-6]


def _severity(case: Case, mask: Mask, name: str, trace: Trace, changed: list[Call]) -> Severity:
    """How sure it is that a leak of ordinary values from the input `name` is not meant."""
    given, targets = case.given.inputs, case.roles.targets
    is_guess = isinstance(mask, Holes) and not mask.certain and mask.name not in targets
    mixes = any(word in call.name for call in changed for word in _MIXING)
    if name not in case.subject.predictions:
        if name not in targets or is_guess:
            return "error" if mask.certain and not isinstance(mask, Holes) else "warning"
        # The mask of a sequence may mark the positions that predict, and not their labels.
        is_token = given[name].ndim == 2 and is_whole(given[name])
        is_sure = mask.certain or mask.has_filler(given, name) or not (mixes or is_token)
        return "error" if is_sure else "warning"
    terms = (term for term in summands(trace, scalars=True) if term.call in changed)
    if not (mask.silences or any(term.sources & targets for term in terms)):
        return "warning" if mask.is_padding(given) else "note"  # A regulariser needs no mask.
    # A mask of single scores leaves the others in their softmax, and may well be the labels.
    is_per_score = given[mask.name].shape == given[name].shape
    mixes |= is_per_score and any("softmax" in call.name for call in changed)
    is_guess |= not targets and given[mask.name].dtype != torch.bool
    return "warning" if (mixes or is_guess) and not mask.certain else "error"


def _inverted(case: Case, mask: Mask) -> Findings:
    """The loss keeps the side where the target holds nothing but a filler."""
    given, meant = case.given.inputs, Mask(mask.name)
    if not (mask.keeps or mask.certain) and mask.silences:
        for name in (name for name in case.roles.targets if meant.has_filler(given, name)):
            message = f"The loss counts only where {meant.off}, and there `{name}` holds one value."
            yield finding("error", message, "Invert the mask.", case.last_line)


def _counted(case: Case, mask: Mask, inputs: Inputs) -> Findings:
    """Masked-out elements that are zeroed still count in a mean or a median."""
    axes, valid = [d for d, n in enumerate(inputs[case.lead].shape) if n > 1], mask.valid(inputs)
    tiled = (tile(inputs, case.lead, axis, 3) for axis in reversed(axes) if case.has_batch)
    padded = next((each for each in tiled if mask.valid(each).shape != valid.shape), None)
    if padded is None or not mask.silences:
        return
    # With the border off, a loss that pads the image sees the same windows at both sizes.
    sizes = zip(valid.shape, mask.valid(padded).shape, strict=True)
    inner, sums = tuple(slice(size - (size != full)) for size, full in sizes), []
    for variant in (inputs, padded):
        kept = torch.zeros_like(mask.valid(variant))
        kept[inner] = valid[inner]
        terms = case.run(mask.replaced(variant, kept), backward=False).terms
        sums.append(sum(float(term.sum()) for term in terms.values()) if terms else math.nan)
    before, after = sums
    if math.isfinite(before + after) and not math.isclose(before, after, rel_tol=0.1, abs_tol=1e-6):
        # A mean over all pixels is a convention in flow and in rendering.
        is_map = valid.ndim > 2 and not mask.certain
        usual = is_map and math.isclose(before, 3 * after, rel_tol=0.15)
        message = f"More masked-out elements move the loss from {before:.6g} to {after:.6g}."
        where = f"more elements where {mask.off}"
        yield finding("note" if usual else "warning", message, _COUNT, case.last_line, where)

"""`mask-leak`: a masked-out element, or one whose label is ignored, changes the result."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Finding, Findings, Severity, Skipped, finding, rank
from setpoint.checks.inputs._masks import Holes, Mask
from setpoint.checks.inputs._values import in_unit_range, is_whole, other_values, spread, tile
from setpoint.checks.running._subject import Outcome
from setpoint.checks.running._tensors import Inputs, distance, named_tensors
from setpoint.checks.running._trace import Call, Trace

MASK_FIRST = "Mask each input before any arithmetic, with `torch.where(mask, x, 1)`."
_ALL = "Mask every term and statistic, and both ends of a pair. If it is no mask, use `as_data`."
_COUNT = "Divide by the count of valid elements, and take medians and quantiles over those alone."
_REGULARISER = "Nothing, if the term is a regulariser. Otherwise mask it."
_SUMS = ("add", "sub", "stack")
# With these, a loss may look past its mask on purpose: windows, tables of pairs and running sums.
_MIXING = re.compile("conv|pool|unfold|interpolate|grid_sample|fft|mm|matmul|einsum|cdist|cum")


def probe(case: Case) -> Findings:
    if not case.masks:
        raise CannotProbe("no input is a mask. If one is, pass it through `sp.checks.as_mask`")
    small, faults = case.comparable().inputs, list[Finding]()
    for mask in case.masks:
        inputs = mask.thinned(small) if mask.valid(small).all() else small
        if (base := case.run(inputs)).healthy:  # If not, `nonfinite` has said so.
            faults += (_leaks if mask.governs else _idle)(case, mask, inputs, base)
        if not (mask.governs or faults or isinstance(mask, Holes)):
            reason = "it switches no term off. If it should, pass it through `sp.checks.as_mask`"
            yield Skipped("", f"`{mask.name}`", reason)
    # Only one is shown, and a leak of ordinary values matters more than one of NaN.
    yield from sorted(faults, key=lambda fault: (rank(fault), fault.fix is MASK_FIRST))[:1]


def _idle(case: Case, mask: Mask, inputs: Inputs, base: Outcome) -> Iterator[Finding]:
    """A mask that switches nothing off is used as an index, is only counted, or is not read."""
    name, tensor = mask.name, inputs[mask.name]
    if isinstance(mask, Holes) or all(mask.over(inputs, n) is None for n in base.connected):
        return
    for call in (c for c in case.small.trace.reading(name) if c.name == "getitem" and c.live):
        if (index := call.operands[-1]).unshaped().name == name and index.dtype != torch.bool:
            message = f"`{name}` holds integers, so indexing with it picks rows 0 and 1."
            yield finding("error", message, "Convert it with `.bool()` first.", call.place)
    # Labels or another mask may do its work, and a batch can hold masks for other losses.
    is_spare = any(m.certain or (m.governs and not isinstance(m, Holes)) for m in case.masks)
    moved = (inputs | {name: tensor.roll(1, axis)} for axis in (-1, min(1, tensor.ndim - 1)))
    if not is_spare and not any(_effect(base, case.run(each)) for each in moved):
        is_mask = tensor.dtype == torch.bool or (tensor.ndim == 2 and tensor[:, 0].all())
        severity: Severity = "error" if is_mask and name in case.subject.arguments else "warning"
        yield finding(severity, f"`{name}` is a mask, and masks nothing.", _ALL)


def _leaks(case: Case, mask: Mask, inputs: Inputs, base: Outcome) -> list[Finding]:
    found = list(_counted(case, mask, inputs))
    # Each element of a model's input may matter, and other masks have their own turn.
    spared = {other.name for other in case.masks if not isinstance(other, Holes)}
    for call in case.small.trace.calls:
        if any(value.name in case.subject.parameters for value in call.inputs):
            spared |= call.sources
    for name in (name for name in case.subject.originals if name in mask.governs - spared):
        for value, dirty in _poisoned(case, mask, inputs, name):
            if not (effect := _effect(base, outcome := case.run(dirty))):
                continue
            message = f"Masked-out elements of `{name}` reach the result: {effect}."
            where = f"{'other values' if value is None else value} in `{name}` where {mask.off}"
            if outcome.defect:
                at = getattr(case.subject.origin(dirty, outcome), "place", None)
                severity: Severity = "warning" if value is math.nan else "note"
                found.append(finding(severity, message, MASK_FIRST, at, where))
                break
            changed, few = _changed_calls(case, inputs, dirty), inputs[mask.name].numel() / 4
            pools = [call for call in changed if math.prod(call.outputs[0].shape) < max(2, few)]
            # A loss may rely on its holes being 0, as long as they have no other effect.
            relies = name == mask.name and not found
            severity = "warning" if relies else _severity(case, mask, name, changed, pools)
            fix = _REGULARISER if severity == "note" else _ALL
            found.append(finding(severity, message, fix, pools[0].place if pools else None, where))
            break
    return found


def _poisoned(case: Case, mask: Mask, inputs: Inputs, name: str) -> Iterator[tuple[Any, Inputs]]:
    """Inputs with a value, or else values like its own, under the mask in the input `name`."""
    off, tensor, given = ~mask.valid(inputs), inputs[name], case.given.inputs
    for valid in (other.valid(inputs) for other in case.masks if not mask.silences):
        if valid.shape == off.shape and (~valid & off).any() and (~valid & ~off).any():
            off &= ~valid  # What another mask keeps may be its term's business.
    is_score = any(role.name == name and not role.is_plain for role in case.roles)
    if is_score and off.ndim == 2 and off.shape != tensor.shape:
        off &= off.roll(-1, 1)  # A language model predicts each token from the scores before it.
    if (where := spread(off, tensor.shape)) is None:
        return
    values: list[Any] = [None]
    if isinstance(mask, Holes) and name == mask.name:
        values = mask.fillers[1:][-1:] if name in case.targets and tensor.dtype.is_signed else []
    elif not (isinstance(mask, Holes) or name in case.subject.predictions or is_whole(tensor)):
        # Real data has NaN in its holes, unless the user's shows another filler.
        is_open = off.shape[-1:] == tensor.shape[-1:] and not mask.has_filler(given, name)
        values += [math.nan] * is_open
    for value in values:
        poison = other_values(tensor) if value is None else torch.full_like(tensor, value)
        yield value, inputs | {name: poison.where(where, tensor)}


def _effect(base: Outcome, outcome: Outcome) -> str | None:
    if outcome.error or outcome.defect:
        return None if outcome.error else outcome.defect
    if distance(base.terms, outcome.terms) > 1e-4:
        return f"the loss moves from {base.value:.6g} to {outcome.value:.6g}"
    return "the gradient changes" if distance(base.gradients, outcome.gradients) > 1e-3 else None


def _changed_calls(case: Case, inputs: Inputs, dirty: Inputs) -> list[Call]:
    results: list[Inputs] = []

    def keep(_: Call, result: Any) -> Any:
        results.append({key: t.detach().clone() for key, t in named_tensors(result).items()})
        return result

    case.run(inputs, trace=(trace := Trace(keep)), backward=False)
    case.run(dirty, trace=Trace(keep), backward=False)
    steps = zip(trace.calls, results, results[len(trace.calls) :], strict=False)
    return [call for call, before, after in steps if distance(before, after) > 1e-6]


def _severity(case: Case, mask: Mask, name: str, changed: list[Call], pools: Any) -> Severity:
    """How sure it is that a leak of ordinary values from the input `name` is not meant."""
    given, targets, steps = case.given.inputs, case.targets, " ".join(c.name for c in changed)
    if isinstance(mask, Holes):
        # A test of labels or of probabilities may only pick a class, or guard a logarithm.
        is_guard = in_unit_range(tested := given[mask.name]) and not mask.silences
        may_be_meant = mask.name not in targets or tested.dtype == torch.int64 or is_guard
    else:
        may_be_meant = not targets and given[mask.name].dtype != torch.bool
    if name in case.subject.predictions:
        # A term is supervised if the target takes part in reducing or combining it.
        terms = (c for c in pools if c.operands[1:] or c.operands[0].call not in pools)
        is_supervised = any(c.sources & targets and c.name not in _SUMS for c in terms)
        rest = case.run(mask.replaced(case.small.inputs, False)).gradients.get(name)
        if not (mask.silences or is_supervised) and (rest is None or rest.any()):
            return "note"  # A regulariser needs no mask.
        # A mask of single scores leaves the others in their softmax.
        may_be_meant |= given[mask.name].shape == given[name].shape and "softmax" in steps
    elif name in targets and mask.has_filler(given, name) and not may_be_meant:
        return "error"
    else:
        may_be_meant |= bool(targets) and name not in targets
        # The mask of a sequence may mark the positions that predict, and not their labels.
        may_be_meant |= given[name].ndim == 2 and is_whole(given[name])
    return "warning" if (may_be_meant or _MIXING.search(steps)) and not mask.certain else "error"


def _counted(case: Case, mask: Mask, inputs: Inputs) -> Iterator[Finding]:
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
    if terms and math.isfinite(before) and not abs(after - before) <= 0.1 * abs(before) + 1e-6:
        # A mean over all pixels is a convention in flow and in rendering.
        usual = valid.ndim > 2 and math.isclose(before, 3 * after, rel_tol=0.15)
        message = f"More masked-out elements move the loss from {before:.6g} to {after:.6g}."
        severity: Severity = "note" if usual and not mask.certain else "warning"
        yield finding(severity, message, _COUNT, input=f"more elements where {mask.off}")

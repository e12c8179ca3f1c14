"""`mask-leak`: a masked-out element, or one whose label is ignored, changes the result."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Finding, Findings, Severity, Skipped, finding, rank
from setpoint.checks.inputs._masks import Holes, Mask
from setpoint.checks.inputs._values import is_whole, other_values, spread, tile
from setpoint.checks.running._origin import origin
from setpoint.checks.running._subject import Outcome
from setpoint.checks.running._tensors import Inputs, distance, named_tensors
from setpoint.checks.running._trace import Call, Trace

MASK_FIRST = (
    "Mask each input before any arithmetic, with `torch.where(mask, x, 1)`: 0 * NaN is NaN."
)
_ALL = "Mask every term and statistic, and both ends of a pair. If it is no mask, use `as_data`."
_COUNT = "Divide by the count of valid elements, and take medians and quantiles over those alone."
# With these, a loss may look past its mask on purpose: windows, tables of pairs and running sums.
_MIXING = (
    "conv",
    "pool",
    "unfold",
    "interpolate",
    "grid_sample",
    "fft",
    "mm",
    "matmul",
    "einsum",
    "cdist",
    "cum",
)


def probe(case: Case) -> Findings:
    if not case.masks:
        raise CannotProbe("no input is a mask. If one is, pass it through `sp.checks.as_mask`")
    small, faults = case.comparable().inputs, list[Finding]()
    for mask in case.masks:
        inputs = mask.thinned(small) if mask.valid(small).all() else small
        if (base := case.run(inputs)).healthy:  # If not, `nonfinite` has said so.
            faults += (_leaks if mask.governs else _idle)(case, mask, inputs, base)
        if not (mask.governs or faults):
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
        is_mask = tensor.dtype == torch.bool or mask.is_padding(case.given.inputs)
        severity: Severity = "error" if is_mask and name in case.subject.arguments else "warning"
        yield finding(severity, f"`{name}` is a mask, and masks nothing.", _ALL)


def _leaks(case: Case, mask: Mask, inputs: Inputs, base: Outcome) -> Iterator[Finding]:
    yield from (counted := list(_counted(case, mask, inputs)))
    switches = {other.name for other in case.masks if not isinstance(other, Holes)}
    # All of a model's input matters, and which of its parameters are predictions is not at issue.
    names = [
        n
        for n in case.subject.originals
        if n in mask.governs - switches and not case.subject.parameters
    ]
    for name in (name for name in names if mask.over(inputs, name) is not None):
        off, tensor = ~mask.valid(inputs), inputs[name]
        if (
            off.ndim == 2
            and off.shape != tensor.shape
            and any(r.name == name and not r.is_plain for r in case.roles)
        ):
            off &= off.roll(
                -1, 1
            )  # A language model predicts each token from the scores before it.
        for value in _poisons(case, mask, name):
            poison = other_values(tensor) if value is None else torch.full_like(tensor, value)
            dirty = inputs | {name: poison.where(spread(off, tensor.shape), tensor)}  # type: ignore[arg-type]
            if not (effect := _effect(base, outcome := case.run(dirty))):
                continue
            message = f"Masked-out elements of `{name}` reach the result: {effect}."
            where = f"{'other values' if value is None else value} in `{name}` where {mask.off}"
            if outcome.defect:
                call = origin(case.subject, dirty, outcome)
                is_likely = value is not None and not isinstance(mask, Holes)
                yield finding(
                    "warning" if is_likely else "note",
                    message,
                    MASK_FIRST,
                    call and call.place,
                    where,
                )
                break
            changed = _changed_calls(case, inputs, dirty)
            pools = [c for c in changed if math.prod(c.outputs[0].shape) < max(2, off.numel() / 4)]
            # A loss may rely on its holes being 0, as long as more of them change nothing.
            severity = (
                "warning"
                if name == mask.name and not counted
                else _severity(case, mask, name, changed, pools)
            )
            yield finding(severity, message, _ALL, pools[0].place if pools else None, where)
            break


def _poisons(case: Case, mask: Mask, name: str) -> list[float | None]:
    """What to write under the mask in the input `name`. `None` stands for values like its own."""
    given = case.given.inputs
    if isinstance(mask, Holes):
        is_open = name in case.targets and given[name].dtype.is_signed
        return [None] if name != mask.name else [*mask.fillers[1:][-1:]] if is_open else []
    # Real data has NaN in its holes, unless the user's shows another filler.
    is_data = name not in case.subject.predictions and not is_whole(given[name])
    is_open = given[mask.name].shape[-1] == given[name].shape[-1] and not mask.has_filler(
        given, name
    )
    return [None, math.nan] if is_data and is_open else [None]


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


def _severity(
    case: Case, mask: Mask, name: str, changed: list[Call], pools: list[Call]
) -> Severity:
    """How sure it is that a leak of ordinary values from the input `name` is not meant."""
    given, targets = case.given.inputs, case.targets
    may_mix = any(word in call.name for call in changed for word in _MIXING)
    is_guess = (
        mask.name not in targets
        if isinstance(mask, Holes)
        else not targets and given[mask.name].dtype != torch.bool
    )
    if name in case.subject.predictions:
        joins = (
            c
            for c in pools
            if c.name not in ("add", "sub", "stack") and (c.operands[1:] or c.operands[0].shape[1:])
        )
        if not (mask.silences or any(call.sources & targets for call in joins)):
            return "warning" if mask.is_padding(given) else "note"  # A regulariser needs no mask.
        # A mask of single scores leaves the others in their softmax.
        may_mix |= given[mask.name].shape == given[name].shape and any(
            "softmax" in c.name for c in changed
        )
    elif mask.has_filler(given, name) and name in targets:
        return "error"
    else:
        # The mask of a sequence may mark the positions that predict, and not their labels.
        is_guess |= name not in targets or (given[name].ndim == 2 and is_whole(given[name]))
    return "warning" if (may_mix or is_guess) and not mask.certain else "error"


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
    if math.isfinite(before + after) and not math.isclose(before, after, rel_tol=0.1, abs_tol=1e-6):
        # A mean over all pixels is a convention in flow and in rendering.
        usual = (
            valid.ndim != 2 and not mask.certain and math.isclose(before, 3 * after, rel_tol=0.15)
        )
        message = f"More masked-out elements move the loss from {before:.6g} to {after:.6g}."
        yield finding(
            "note" if usual else "warning", message, _COUNT, input=f"more elements where {mask.off}"
        )

"""`mask-leak`: a masked-out element, or one whose label is ignored, changes the result."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Findings, Severity, finding, rank
from setpoint.checks.inputs._masks import Mask, is_silenced, scores_ignored, selections
from setpoint.checks.inputs._resize import tile
from setpoint.checks.inputs._values import is_whole, other_values, spread
from setpoint.checks.running._origin import origin
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._subject import Sample
from setpoint.checks.running._tensors import Inputs, distance, named_tensors
from setpoint.checks.running._trace import Call, Trace

_FIRST = "Mask each input before any arithmetic, with `torch.where(mask, x, 1)`: 0 * NaN is NaN."
_ALL = "Mask every term and every statistic, and count a pair only where all of it is valid."
_COUNT = "Divide by the count of valid elements, and take medians and quantiles over those alone."
_INVERT = "Invert the mask. If True marks padding, pass `sp.checks.as_mask(x, keeps=False)`."
_WINDOWS = ("conv", "pool", "unfold", "interpolate", "fft", "roll", "mm", "matmul", "einsum")


def probe(case: Case) -> Findings:
    given, outcome, _ = case.given
    if isinstance(case.repair, Mask):
        call = origin(case.subject, given, outcome)
        message = f"Masked-out elements reach the result: {outcome.defect}."
        yield finding("error", message, _FIRST, call.place if call else None)
        return
    masks, unused = case.roles.masks, case.roles.unused
    faults = [fault for mask in masks for fault in _faults(case, mask)]
    # Labels or another mask may do its work, but the zeros in a weight are no mask of their own.
    if unused and all(mask.ignored == 0 and not is_whole(given[mask.name]) for mask in masks):
        # A batch can hold masks for other losses, and zeros and ones can be anything.
        name = (mask := unused[0]).name
        is_mask = given[name].dtype == torch.bool or mask.is_padding(given)
        is_padded = not mask.cuts or any(mask.has_holes(given, n) for n in case.roles.targets)
        is_sure = is_mask and is_padded and name in case.subject.arguments and not masks
        message = f"`{name}` looks like {'lengths' if mask.cuts else 'a mask'} and masks nothing."
        faults.append(finding("error" if is_sure else "warning", message, _ALL, case.last_line))
    # Only one is shown, and a leak of ordinary values matters more than one of NaN.
    yield from sorted(faults, key=lambda f: (rank(f), f.fix is _FIRST))[:1]
    if not (masks or unused):
        raise CannotProbe("no input is a mask")


def _faults(case: Case, mask: Mask) -> Findings:
    (inputs, usual, _), given = case.comparable(), case.given.inputs
    if not mask.keeps and not mask.certain and inputs[mask.name].ndim > 1:
        share, meant = mask.valid(given).float().mean(), Mask(mask.name)
        fillers = (meant.has_holes(given, name) for name in case.roles.targets)
        # It explodes with nothing masked out if it sums over one side and counts the other.
        full = case.total(mask.replaced(mask.filled(inputs, [case.lead]), True))
        explodes = mask.governs >= usual.connected and abs(full) > 1e4 * (1 + abs(usual.total))
        if (is_sure := explodes or (meant.is_tail(given) and any(fillers))) or share < 0.4:
            message = f"The loss counts only the {share:.0%} where `{mask.name}` is False."
            yield finding("error" if is_sure else "warning", message, _INVERT)
    base = case.sample(inputs := mask.thinned(inputs) if mask.valid(inputs).all() else inputs)
    off, masks = ~mask.valid(inputs), case.roles.masks
    # What another mask keeps may be that mask's business.
    for other in (other.valid(inputs) for other in masks):
        crosses = other.shape == off.shape and (other & off).any() and (~other & ~off).any()
        off = off & ~other if crosses else off
    barred = {mask.name, *(other.name for other in masks if other.ignored is None), *_context(case)}
    for name in case.subject.originals if base.outcome.healthy else ():
        if name not in barred and mask.over(inputs, name) is not None:
            yield from _leaks(case, mask, base, name, off)
    yield from _counted(case, mask, inputs)


def _context(case: Case) -> Iterator[str]:
    """The inputs that are sampled from, or fed to a model, so that all their elements matter."""
    for call in case.small.trace.calls:
        if call.name == "grid_sample":
            yield from call.operands[0].sources
        elif any(value.name in case.subject.parameters for value in call.operands):
            yield from call.sources


def _poisoned(inputs: Inputs, name: str, off: Tensor, value: float | None = None) -> Inputs:
    tensor, where = inputs[name], spread(off, inputs[name].shape)
    assert where is not None
    return {**inputs, name: tensor.where(~where, other_values(tensor) if value is None else value)}


def _effect(base: Outcome, outcome: Outcome) -> str | None:
    if outcome.error or outcome.defect:
        return None if outcome.error else outcome.defect
    if distance(base.terms, outcome.terms) > 1e-4:
        return f"the loss moves from {base.value:.6g} to {outcome.value:.6g}"
    return "the gradient changes" if distance(base.gradients, outcome.gradients) > 1e-3 else None


def _leaks(case: Case, mask: Mask, base: Sample, name: str, off: Tensor) -> Findings:
    tensor, tries = base.inputs[name], dict[float | None, Severity | None]({None: None})
    # Real data has holes, element by element, and the user's may show what fills them. NaN in a
    # prediction reaches the model's weights whatever the loss does.
    is_fine = mask.ignored is None and off.shape[-1] == tensor.shape[-1]
    is_open = is_fine and not mask.has_holes(case.given.inputs, name)
    is_predicted = name in case.subject.predictions
    dirty: Severity = "warning" if is_open and not is_predicted else "note"
    if name in case.roles.targets and not is_whole(tensor):
        tries |= {0: "error", math.nan: dirty, math.inf: dirty}
    elif tensor.is_floating_point() and mask.ignored is None:
        tries[math.nan] = "note" if is_whole(tensor) else dirty
    for value, severity in tries.items():
        poisoned = _poisoned(base.inputs, name, off, value)
        if effect := _effect(base.outcome, outcome := case.run(poisoned)):
            is_sequence = off.ndim == 2 and off.shape[1] > 3 and not outcome.defect
            tail = _leak_from_tail(case, mask, base.inputs, name) if is_sequence else None
            trace, changed = _changed_calls(case, *(tail or (base.inputs, poisoned)))
            if is_sequence and not tail:
                # Only a neighbour of a valid token leaks. Logits there predict the next token, and
                # a mask may mark positions rather than labels, but no loss should learn a filler.
                is_filler = name in case.roles.targets and mask.has_holes(case.given.inputs, name)
                severity = None if is_predicted else "error" if is_filler else "warning"
            elif value is None or not outcome.defect:
                severity = _severity(case, mask, base.inputs, name, trace, changed)
            few = off.numel() / 4
            pooled = (c for c in changed if all(math.prod(v.shape) < few for v in c.outputs))
            call = origin(case.subject, poisoned, outcome) if outcome.defect else next(pooled, None)
            message = f"Masked-out elements of `{name}` reach the result: {effect}."
            what = "other values" if value is None else str(value).replace("nan", "NaN")
            fix, where = _FIRST if outcome.defect else _ALL, f"{what} in `{name}` where {mask.off}"
            if severity:
                yield finding(severity, message, fix, call.place if call else None, where)
            return


def _changed_calls(case: Case, inputs: Inputs, poisoned: Inputs) -> tuple[Trace, list[Call]]:
    """The trace on `inputs`, and those of its calls whose results differ on `poisoned`."""
    traces = case.record(inputs), case.record(poisoned)
    results = ([named_tensors([v.data for v in c.outputs]) for c in t.calls] for t in traces)
    steps = zip(traces[0].calls, *results, strict=False)
    return traces[0], [call for call, before, after in steps if distance(before, after) > 1e-6]


def _severity(
    case: Case, mask: Mask, inputs: Inputs, name: str, trace: Trace, changed: list[Call]
) -> Severity | None:
    """How bad it is that finite values of the input `name` reach the result, if it is at all."""
    shape, predictions = mask.valid(inputs).shape, set(case.subject.predictions)
    padding, holes = mask.is_padding(case.given.inputs), mask.has_holes(case.given.inputs, name)
    is_target = name in case.roles.targets
    paired = [role for role in case.roles.predictions if role.name == name]
    if scores_ignored(trace, mask):
        return None
    terms = (v for v in trace.summands(scalars=True) if v.call in changed)
    supervision = {source for term in terms for source in term.sources - predictions}
    if mask.certain:
        if name in predictions and not supervision:
            return "warning" if padding else "note"
        if mask.ignored is None or any(role.target == mask.name for role in paired):
            is_sure = len(shape) > 1 or is_target or mask.name in case.roles.targets
            return "error" if is_sure else "warning"
    silenced = is_silenced(case.subject, mask, inputs, name)
    own = {name, *(role.target for role in paired if role.pull)}
    if not silenced and not own & selections(trace, mask.name)[0]:
        return None
    if len(shape) < 2:  # Samples may interact on purpose.
        return "warning" if silenced and is_target else "note"
    if not silenced and name in predictions:  # A regulariser needs no mask.
        is_taught = supervision and mask.name not in supervision and not holes
        is_sure = bool(is_taught) and mask.is_tail(case.given.inputs)
        return "error" if is_sure else "warning" if padding else "note"
    scored = (role.name for role in case.roles.predictions if role.target == name)
    if not silenced and any(mask.has_holes(case.given.inputs, other) for other in scored):
        return "warning"  # The model has padded its output like the target.
    # A window or a table of pairs may look past the mask on purpose, unless it finds holes.
    windowed = any(word in call.name for call in changed for word in _WINDOWS)
    is_plain = (is_target or padding) and not windowed if silenced else is_target and padding
    return "error" if is_plain or (is_target and holes) else "warning"


def _leak_from_tail(case: Case, mask: Mask, inputs: Inputs, name: str) -> list[Inputs]:
    """Two inputs that show a leak from the end of a sequence, which no shift explains."""
    valid, start = mask.valid(inputs), mask.valid(inputs).shape[1] // 2
    off, row = torch.zeros_like(valid), int(valid[:, :start].sum(1).argmax())
    valid[row, start:], off[row, start + 1 :] = False, True
    base = case.run(shorter := mask.replaced(inputs, valid))
    poisoned = _poisoned(shorter, name, off)
    return [shorter, poisoned] if base.healthy and _effect(base, case.run(poisoned)) else []


def _counted(case: Case, mask: Mask, inputs: Inputs) -> Findings:
    """Masked-out elements that are zeroed still count in a mean or a median."""
    axes, valid = [d for d, n in enumerate(inputs[case.lead].shape) if n > 1], mask.valid(inputs)
    tiled = (tile(inputs, case.lead, axis, 3) for axis in reversed(axes) if case.has_batch)
    padded = next((each for each in tiled if mask.valid(each).shape != valid.shape), None)
    silenced = (is_silenced(case.subject, mask, inputs, n) for n in case.small.outcome.connected)
    if padded is None or not all(silenced):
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

"""`batch-dependence`: the loss of a batch is not the mean over its parts."""

import math

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import NO_FIX, Findings, Severity, finding
from setpoint.checks.inputs._resize import narrow, tile
from setpoint.checks.inputs._values import is_whole, noise
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._tensors import Inputs, distance, exact

_NOTICEABLE = 1.15  # A sample's weight may move by this factor.
_BY_COUNT = "Divide once, by the count over all micro-batches and ranks. Or weigh samples alike."


def probe(case: Case) -> Findings:
    if not case.has_batch:
        raise CannotProbe("no prediction has a batch axis")
    if is_single := len((inputs := case.comparable().inputs)[case.lead]) == 1:
        inputs = _changed(case, tile(inputs, case.lead, 0, 2), slice(1))
    for mask in case.roles.masks:
        counts = mask.valid(inputs).reshape(len(inputs[mask.name]), -1).sum(1)
        inputs = mask.thinned(inputs) if (counts == counts[0]).all() else inputs
    size, whole = len(inputs[case.lead]), case.run(inputs)
    if case.subject.random.advanced():
        raise CannotProbe("the loss is random")
    for at in dict.fromkeys((size // 2, 1)):  # The halves can be alike though the samples are not.
        parts = [case.run(narrow(inputs, case.lead, 0, *cut)) for cut in ((0, at), (at, size - at))]
        if not all(outcome.healthy for outcome in (whole, *parts)):
            raise CannotProbe("the loss is not finite on another batch size")
        mean = (at * parts[0].value + (size - at) * parts[1].value) / size
        if not math.isclose(whole.value, mean, rel_tol=2e-5, abs_tol=1e-7):
            severity, cause, fix = _judge(case, inputs, whole, parts)
            message = f"The batch gives {whole.value:.6g} and its parts average {mean:.6g}, so "
            message += f"accumulation and DDP train on another loss than one batch does. {cause}"
            where = f"a batch of {size}, split into {at} and {size - at}"
            yield finding("note" if is_single else severity, message, fix, case.last_line, where)
            return


def _judge(
    case: Case, inputs: Inputs, whole: Outcome, parts: list[Outcome]
) -> tuple[Severity, str, str]:
    values = [part.value for part in parts]
    if all(values) and math.isclose(whole.value, sum(values), rel_tol=2e-5):
        # It may be a penalty on weights, or be divided by a count that the caller passes.
        counts = [1, *(a for a in case.subject.arguments.values() if isinstance(a, int | float))]
        ratios = (c for c in case.small.trace.calls if c.name == "div" and not c.outputs[0].shape)
        is_divided = any(call.arguments.get(1, 1) in counts for call in ratios)
        fix = "Divide by the batch size, or scale the learning rate with it."
        return "warning" if case.roles.targets and not is_divided else "note", "It is a sum.", fix
    gradient, pieces = whole.gradients[case.lead], [part.gradients[case.lead] for part in parts]
    accumulated = torch.cat([piece * len(piece) / len(gradient) for piece in pieces])
    before, after = (exact(g).reshape(len(g), -1).norm(dim=1) for g in (gradient, accumulated))
    low, high = map(float, torch.where(before > 0, after / before, 1).aminmax())
    # A maximum or a top-k over the batch chooses other elements in its parts.
    interact = max(high - 1, 1 - low) < 1e-6 or not torch.equal(gradient != 0, accumulated != 0)
    interact |= gradient.shape == (len(gradient),) * 2 and len(inputs) == 1  # A table of pairs.
    halves = slice(len(pieces[0])), slice(len(pieces[0]), None)
    for changed, kept in (halves, halves[::-1]):
        other = case.run(_changed(case, inputs, changed)).gradients.get(case.lead, gradient)
        if interact or distance({"": gradient[kept]}, {"": other[kept]}) > 1e-5:
            return "note", "Its samples interact.", NO_FIX
    if low > _NOTICEABLE:
        return "warning", "It shrinks as the batch grows.", "`mean()` has divided by it already."
    # A mean over valid elements or weighted labels is the convention, whatever the split.
    by_count = case.roles.masks or any(map(is_whole, inputs.values()))
    cause = f"A mean of means multiplies the samples' weights by {low:.3g} to {high:.3g}."
    return "note" if by_count or max(high, 1 / low) < _NOTICEABLE else "warning", cause, _BY_COUNT


def _changed(case: Case, inputs: Inputs, samples: slice) -> Inputs:
    """Other values in `samples`, under the same labels and masks."""
    changed, batch = dict(inputs), inputs[case.lead].shape[:1]
    for seed, (name, tensor) in enumerate(inputs.items()):
        if tensor.shape[:1] == batch and (name in case.subject.predictions or not is_whole(tensor)):
            changed[name] = tensor.clone()
            changed[name][samples] *= 1 - 0.5 * noise(tensor[samples], seed)
    return changed

"""`batch-dependence`: the loss of a batch is not the mean over its parts.

Samples that interact are a property of the loss. Samples that do not, and whose weight still
depends on how the batch is split, are a fault of its reduction.
"""

import math
from collections.abc import Iterator

import torch

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Finding, Severity, finding
from setpoint.checks.inputs._resize import narrow, tile
from setpoint.checks.inputs._values import is_whole, noise
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._tensors import Inputs, distance, exact

CODE = "batch-dependence"
# A sample's weight may move by this factor.
_NOTICEABLE = 1.15
_BY_COUNT = (
    "Sum over the elements, and divide once by their count in the whole batch, over all "
    'micro-batches and ranks. Or give every sample one weight, as `reduction="sample_mean"` does.'
)


def probe_batch_dependence(case: Case) -> Iterator[Finding]:
    if not case.has_batch:
        raise CannotProbe("no prediction has a batch axis")
    inputs = case.comparable().inputs
    if is_single := len(inputs[case.lead]) == 1:
        inputs = _changed(case, tile(inputs, case.lead, 0, 2), slice(1))
    for mask in case.roles.masks:
        counts = mask.valid(inputs).reshape(len(inputs[mask.name]), -1).sum(1)
        inputs = mask.thinned(inputs) if (counts == counts[0]).all() else inputs
    size, whole = len(inputs[case.lead]), _run(case, inputs)
    if case.subject.random.advanced():
        raise CannotProbe("the loss is random")
    # The halves can be alike though the samples are not.
    for at in dict.fromkeys((size // 2, 1)):
        cuts = (0, at), (at, size - at)
        parts = [_run(case, narrow(inputs, case.lead, 0, *cut)) for cut in cuts]
        mean = (at * parts[0].value + (size - at) * parts[1].value) / size
        if not math.isclose(whole.value, mean, rel_tol=2e-5, abs_tol=1e-7):
            severity, cause, fix = _judge(case, inputs, whole, parts)
            message = (
                f"The batch gives {whole.value:.6g} and its parts average {mean:.6g}, so "
                f"accumulation and DDP train on another loss than one large batch does. {cause}"
            )
            where = f"a batch of {size}, split into {at} and {size - at}"
            yield finding(
                CODE, "note" if is_single else severity, message, fix, case.last_line, where
            )
            return


def _judge(
    case: Case, inputs: Inputs, whole: Outcome, parts: list[Outcome]
) -> tuple[Severity, str, str]:
    values = [part.value for part in parts]
    if all(values) and math.isclose(whole.value, sum(values), rel_tol=2e-5):
        # It may be a penalty on weights, or be divided by a count that the caller passes.
        counts = [a for a in case.subject.arguments.values() if isinstance(a, int | float)]
        is_divided = any(
            call.name == "div" and (call.arguments.get(1) in counts or call.operands[-1].name)
            for call in case.small.trace.feeding()
            if not call.outputs[0].shape
        )
        severity: Severity = "warning" if case.roles.targets and not is_divided else "note"
        fix = "Divide by the batch size, or scale the learning rate with it."
        return severity, "It is a sum, so its gradient grows with the batch.", fix
    gradient, pieces = whole.gradients[case.lead], [part.gradients[case.lead] for part in parts]
    accumulated = torch.cat([piece * len(piece) / len(gradient) for piece in pieces])
    before, after = (exact(g).reshape(len(g), -1).norm(dim=1) for g in (gradient, accumulated))
    low, high = map(float, torch.where(before > 0, after / before, 1).aminmax())
    # A maximum or a top-k over the batch chooses other elements in its parts.
    chooses = not torch.equal(gradient != 0, accumulated != 0)
    if max(high - 1, 1 - low) < 1e-6 or chooses or _interact(case, inputs, whole, len(pieces[0])):
        return "note", "Its samples interact.", "Nothing, if they are meant to."
    if low > _NOTICEABLE:
        fix = "Divide by the batch size once. `mean()` has done so already."
        return "warning", "It shrinks as the batch grows.", fix
    # A mean over valid elements or weighted labels is the convention, whatever the split.
    by_count = case.roles.masks or any(map(is_whole, inputs.values()))
    noticeable = not by_count and (high > _NOTICEABLE or low < 1 / _NOTICEABLE)
    cause = f"A mean of means multiplies the samples' weights by {low:.3g} to {high:.3g}."
    return "warning" if noticeable else "note", cause, _BY_COUNT


def _interact(case: Case, inputs: Inputs, whole: Outcome, at: int) -> bool:
    """Whether the values in one part decide the gradient in the other."""
    for changed, watched in ((slice(at), slice(at, None)), (slice(at, None), slice(at))):
        outcome = case.run(_changed(case, inputs, changed))
        if not outcome.healthy:
            return True
        if distance(*({"": o.gradients[case.lead][watched]} for o in (whole, outcome))) > 1e-5:
            return True
    return False


def _changed(case: Case, inputs: Inputs, samples: slice) -> Inputs:
    """Other values in `samples`, under the same labels and masks."""
    changed, batch = dict(inputs), inputs[case.lead].shape[:1]
    for seed, (name, tensor) in enumerate(inputs.items()):
        if tensor.shape[:1] == batch and (name in case.subject.predictions or not is_whole(tensor)):
            changed[name] = tensor.clone()
            changed[name][samples] *= 1 - 0.5 * noise(tensor[samples], seed)
    return changed


def _run(case: Case, inputs: Inputs) -> Outcome:
    outcome = case.run(inputs)
    if not outcome.healthy:
        raise CannotProbe("the loss is not finite on another batch size")
    return outcome

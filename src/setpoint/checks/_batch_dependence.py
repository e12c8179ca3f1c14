"""`batch-dependence`: the loss of a batch is not the mean over its parts.

Samples that interact are a property of the loss. Samples that do not, and whose weight still
depends on how the batch is split, are a fault of its reduction.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._dtypes import exact
from setpoint.checks._outcome import Inputs, Outcome, distance
from setpoint.checks._report import Finding, Severity, finding
from setpoint.checks._resize import narrow, tile
from setpoint.checks._roles import noise

CODE = "batch-dependence"
# A sample's weight may move by this factor. Masks of one density stay within it.
_NOTICEABLE = 1.15
_BY_COUNT = (
    "Sum over the elements, and divide once by their count in the whole batch, over all "
    'micro-batches and ranks. Or give every sample one weight, as `reduction="sample_mean"` does.'
)


@dataclass
class _Split:
    """The loss of a batch, and of the parts before and after sample `at`."""

    at: int
    size: int
    whole: Outcome
    parts: tuple[Outcome, Outcome]

    @property
    def mean(self) -> float:
        first, second = map(_value, self.parts)
        return (self.at * first + (self.size - self.at) * second) / self.size

    @property
    def differs(self) -> bool:
        return not math.isclose(_value(self.whole), self.mean, rel_tol=2e-5, abs_tol=1e-7)

    @property
    def is_sum(self) -> bool:
        return math.isclose(_value(self.whole), sum(map(_value, self.parts)), rel_tol=2e-5)

    def accumulated(self, name: str) -> Tensor:
        """The gradient of `mean`."""
        gradients = [part.gradients[name] for part in self.parts]
        return torch.cat([gradient * len(gradient) / self.size for gradient in gradients])

    def reweighting(self, name: str) -> Tensor:
        """The factor by which the split multiplies each sample's gradient, where it has one."""
        before, after = (
            exact(gradient).reshape(self.size, -1).norm(dim=1)
            for gradient in (self.whole.gradients[name], self.accumulated(name))
        )
        return torch.where(before > 0, after / before, 1)


def probe_batch_dependence(case: Case) -> Iterator[Finding]:
    case.batched()
    inputs = case.comparable().inputs
    if len(inputs[case.lead]) == 1:
        inputs = _changed(case, tile(inputs, case.lead, 0, 2), slice(1))
    if case.small is not case.working:
        inputs = _as_uneven_as_given(case, case.without_masked_values(inputs))
    if fault := _compare(case, inputs):
        yield fault
    elif case.masks:
        for mask in case.masks:
            inputs = mask.thinned(inputs)
        # It takes masks more uneven than the user's, whose data may never have those.
        if fault := _compare(case, inputs):
            yield replace(fault, severity="note", input=f"{fault.input}, under an uneven mask")


def _as_uneven_as_given(case: Case, inputs: Inputs) -> Inputs:
    """Give the crop's samples the shares of valid elements that the user's samples have."""
    size = len(inputs[case.lead])
    for mask in case.masks:
        given, valid = mask.valid(case.working.inputs), mask.valid(inputs)
        if len(valid) == size and valid.ndim > 1:
            shares = (given.flatten(1).count_nonzero(1) / given[0].numel()).sort().values
            step = (len(shares) - 1) / max(size - 1, 1)
            shares = shares[[round(i * step) for i in range(size)]]
            ramp = torch.arange(valid[0].numel(), device=valid.device) / valid[0].numel()
            inputs = mask.replaced(inputs, (ramp < shares[:, None]).view(valid.shape))
    return inputs


def _compare(case: Case, inputs: Inputs) -> Finding | None:
    size, whole = len(inputs[case.lead]), _run(case, inputs)
    if case.subject.random.advanced():
        raise CannotProbe("the loss is random")
    splits = [_split(case, inputs, whole, size // 2)]
    if size > 3:
        # The halves can be alike though the samples are not.
        with contextlib.suppress(CannotProbe):
            splits.append(_split(case, inputs, whole, 1))
    verdicts = [(_judge(case, inputs, split), split) for split in splits if split.differs]
    if not verdicts:
        return None
    (severity, cause, fix), split = min(verdicts, key=lambda pair: pair[0][0] != "warning")
    message = (
        f"The batch gives {_value(whole):.6g} and its parts average {split.mean:.6g}, so "
        f"accumulation and DDP train on another loss than one large batch does. {cause}"
    )
    where = f"a batch of {size}, split into {split.at} and {size - split.at}"
    return finding(CODE, severity, message, fix, case.last_line, where)


def _judge(case: Case, inputs: Inputs, split: _Split) -> tuple[Severity, str, str]:
    if split.is_sum:
        # Without a target it may be a penalty on weights, which have no batch.
        return (
            "warning" if case.roles[0].target else "note",
            "It is a sum, so its gradient grows with the batch.",
            "Divide by the batch size, or scale the learning rate with it.",
        )
    low, high = map(float, split.reweighting(case.lead).aminmax())
    if max(high - 1, 1 - low) < 1e-6 or _interact(case, inputs, split):
        return "note", "Its samples interact.", "Nothing, if they are meant to."
    if low > _NOTICEABLE:
        fix = "Divide by the batch size once. `mean()` has done so already."
        return "warning", "It shrinks as the batch grows.", fix
    noticeable = high > _NOTICEABLE or low < 1 / _NOTICEABLE
    cause = f"A mean of means multiplies the samples' weights by {low:.3g} to {high:.3g}."
    return "warning" if noticeable else "note", cause, _BY_COUNT


def _interact(case: Case, inputs: Inputs, split: _Split) -> bool:
    """Whether the values in one part decide the gradient in the other."""
    gradient = split.whole.gradients[case.lead]
    # A maximum or a top-k over the batch chooses other elements in its parts.
    if not torch.equal(gradient != 0, split.accumulated(case.lead) != 0):
        return True
    first, second = slice(split.at), slice(split.at, None)
    for changed, watched in ((first, second), (second, first)):
        outcome = case.run(_changed(case, inputs, changed))
        if not outcome.healthy:
            return True
        if distance({"": gradient[watched]}, {"": outcome.gradients[case.lead][watched]}) > 1e-5:
            return True
    return False


def _changed(case: Case, inputs: Inputs, samples: slice) -> Inputs:
    """Other values in `samples`, under the same labels and masks."""
    changed, batch = dict(inputs), inputs[case.lead].shape[:1]
    for seed, (name, tensor) in enumerate(inputs.items()):
        if not tensor.is_floating_point() or tensor.shape[:1] != batch:
            continue
        if name in case.subject.predictions or not torch.equal(tensor, tensor.round()):
            changed[name] = tensor.clone()
            changed[name][samples] *= 1 - 0.5 * noise(tensor[samples], seed)
    return changed


def _split(case: Case, inputs: Inputs, whole: Outcome, at: int) -> _Split:
    size = len(inputs[case.lead])
    first = _run(case, narrow(inputs, case.lead, 0, 0, at))
    second = _run(case, narrow(inputs, case.lead, 0, at, size - at))
    return _Split(at, size, whole, (first, second))


def _run(case: Case, inputs: Inputs) -> Outcome:
    outcome = case.run(inputs)
    if not outcome.healthy:
        raise CannotProbe("the loss is not finite on another batch size")
    return outcome


def _value(outcome: Outcome) -> float:
    return sum(float(exact(term).mean()) for term in outcome.terms.values())

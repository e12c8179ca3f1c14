"""What the probes share: the loss, its inputs at full and at small size, and their roles."""

from functools import cached_property

from setpoint.checks._report import GIVEN
from setpoint.checks.inputs._masks import Mask, possible_masks
from setpoint.checks.inputs._resize import crop
from setpoint.checks.inputs._roles import Roles, find_roles
from setpoint.checks.inputs._targets import Prediction
from setpoint.checks.inputs._values import class_axes, is_whole
from setpoint.checks.running._blame import Place
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._precision import HALF
from setpoint.checks.running._subject import Sample, Subject
from setpoint.checks.running._tensors import Inputs, distance
from setpoint.checks.running._trace import TooManyCalls, Trace

_FEW_ELEMENTS, _FEW_CALLS = 16_384, 1_500


class CannotProbe(Exception):
    """A family of probes does not apply. The message says why."""


class Case:
    """One check in progress.

    Attributes:
        lead: The largest prediction. Inputs are cropped and tiled along its axes.
        given: The run on the user's inputs, cropped only if the loss loops too long on them.
        working: `given` in float32 or, if it is not finite, with other values under a mask.
        repair: What made `working` finite where `given` is not: `"float32"` or that mask.
        small: A crop of `working` on which the loss behaves alike. Most probes run on it.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject, self.run, self.sample = subject, subject.run, subject.sample
        names = [name for name in subject.predictions if name not in subject.parameters]
        self.lead = max(names or subject.predictions, key=lambda n: subject.inputs[n].numel())
        self.repair: Mask | str | None = None
        try:
            self.given, self.too_long = self.sample(subject.inputs), False
        except TooManyCalls:
            shorter = self._shrink(subject.inputs, [(4, 8), (2, 4), (2, 16), (2, 32)], None)
            self.given = shorter or self.sample(subject.inputs, limit=10**9)
            self.too_long = shorter is not None
        if self.given.outcome.error is not None:
            # A loss that fails only while it is watched is not at fault.
            outcome = self.run(self.given.inputs)
            if outcome.error is None:
                subject.watchable, self.given = False, Sample(self.given.inputs, outcome, Trace())
        self.working = self.small = self.given
        self.roles = Roles()
        if self.given.outcome.error is None and self.given.outcome.terms:
            self._find_working()
            self.small = self._find_small()
            self.roles = find_roles(subject, self.working, self.small)
        masks = [(mask.name, mask.keeps) for mask in self.roles.masks]
        if isinstance(self.repair, Mask) and (self.repair.name, self.repair.keeps) not in masks:
            self.working, self.small, self.repair = self.given, self.given, None

    def _find_working(self) -> None:
        inputs, broken = self.given.inputs, not self.given.outcome.healthy
        tensors = self.subject.originals
        halves = {n: inputs[n].float() for n in tensors if inputs[n].dtype in HALF}
        if halves and (wide := self.sample(inputs | halves)).outcome.healthy:
            self.working, self.repair = wide, "float32" if broken else None
        elif broken:
            masks = possible_masks(self.subject, self.given)
            everything = inputs
            for mask in (mask for mask in masks if mask.ignored is None or mask.certain):
                if mask.keeps:
                    everything = mask.filled(everything, self.subject.predictions)
                for filled in (mask.filled(inputs, self.subject.predictions), everything):
                    if (clean := self.sample(filled)).outcome.healthy:
                        self.working, self.repair = clean, mask
                        return

    def _find_small(self) -> Sample:
        inputs = self.working.inputs
        sizes = [(4, 8), (2, 4)] if len(self.working.trace.calls) > _FEW_CALLS else []
        if inputs[self.lead].numel() > _FEW_ELEMENTS:
            batch = 4 if inputs[self.lead].ndim > 2 else 256
            sizes += [(batch, 32), (2, 64), (2, 176), (2, 10**9)]
        return self._shrink(inputs, sizes, self.working.outcome) or self.working

    def _shrink(
        self, inputs: Inputs, sizes: list[tuple[int, int]], like: Outcome | None
    ) -> Sample | None:
        for batch, side in () if self.subject.parameters else sizes:
            try:
                sample = self.sample(self.crop(inputs, batch, side))
            except TooManyCalls:
                continue
            outcome = sample.outcome
            if outcome.healthy and (like is None or outcome.has_gradient == like.has_gradient):
                return sample
        return None

    @cached_property
    def fixed_axes(self) -> set[int | None]:
        """The axes of `lead` that hold classes or channels."""
        pred, inputs = self.subject.inputs[self.lead], self.subject.inputs.values()
        axes = {axis for t in inputs for axis in class_axes(pred, t) if is_whole(t)}
        return {*axes, Prediction.of("", pred).simplex, 1 if pred.ndim > 3 else None}

    def crop(self, inputs: Inputs, batch: int, side: int) -> Inputs:
        return crop(inputs, self.lead, batch, side, keep=self.fixed_axes)

    def describe(self, inputs: Inputs, what: str = GIVEN) -> str:
        shape = tuple(inputs[self.lead].shape)
        resized = shape != self.subject.inputs[self.lead].shape
        return f"{what}, resized to {shape}" if resized else what

    @property
    def last_line(self) -> Place | None:
        """Where the result is computed, which is where a loss reduces."""
        calls = (value.call for value in self.small.trace.terms if value.call)
        return next((call.place for call in calls if call.place), self.subject.place)

    @property
    def has_batch(self) -> bool:
        """Whether the first axis of `lead` can be taken for a batch."""
        return not self.subject.parameters and self.given.inputs[self.lead].ndim > 0

    @cached_property
    def repeatable(self) -> bool:
        """Whether the same inputs, state and seed give the same result."""
        again = self.run(self.small.inputs, backward=False)
        return distance(self.small.outcome.terms, again.terms) < 1e-5

    def finite(self) -> Sample:
        """`small`, for probes that need a finite result to start from."""
        if not self.working.outcome.healthy:
            raise CannotProbe("the loss or its gradient is not finite as given")
        return self.small

    def comparable(self) -> Sample:
        """`small`, for probes that compare the results of several runs."""
        if self.finite() and not self.repeatable:
            raise CannotProbe("equal calls give different results, even from the same seed")
        return self.small

    def traced(self) -> Trace:
        """The trace of `given`, for probes that read nothing else."""
        if self.given.trace.hides_result or not self.subject.watchable:
            raise CannotProbe("the loss's operations cannot be watched, as in TorchScript")
        return self.given.trace

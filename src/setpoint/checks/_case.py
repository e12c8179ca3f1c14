"""What the probes share: the loss, its inputs at full and at small size, and their roles."""

import contextlib
from functools import cached_property

from setpoint.checks._report import GIVEN
from setpoint.checks.inputs._masks import Mask, possible_masks
from setpoint.checks.inputs._resize import crop, fixed_axes
from setpoint.checks.inputs._roles import Roles, find_roles
from setpoint.checks.running._blame import Place
from setpoint.checks.running._precision import HALF
from setpoint.checks.running._subject import Sample, Subject
from setpoint.checks.running._tensors import Inputs, distance
from setpoint.checks.running._trace import TooManyCalls, Trace

_FEW_ELEMENTS, _FEW_CALLS = 16_384, 1_500


class CannotProbe(Exception):
    """A probe does not apply. The message says why."""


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
        self.has_batch = not subject.parameters and subject.inputs[self.lead].ndim > 0
        self.repair: Mask | str | None = None
        try:
            self.given, self.too_long = self.sample(subject.inputs), False
        except TooManyCalls:
            shorter = self._shrink(subject.inputs, [(4, 8), (2, 4), (2, 16), (2, 32)])
            self.given = shorter or self.sample(subject.inputs, limit=10**9)
            self.too_long = shorter is not None
        # A loss that fails only while it is watched is not at fault.
        if self.given.outcome.error and not (plain := self.run(self.given.inputs)).error:
            subject.watchable, self.given = False, Sample(self.given.inputs, plain, Trace())
        self.working = self.small = self.given
        self.roles = Roles([], [], [])
        if self.given.outcome.error is None and self.given.outcome.terms:
            self._find_working()
            self._find_small()
            self.roles = find_roles(subject, self.working, self.small)
        masks = [(mask.name, mask.keeps) for mask in self.roles.masks]
        if isinstance(self.repair, Mask) and (self.repair.name, self.repair.keeps) not in masks:
            self.working, self.small, self.repair = self.given, self.given, None

    def _find_working(self) -> None:
        subject, inputs, broken = self.subject, self.given.inputs, not self.given.outcome.healthy
        halves = {n: inputs[n].float() for n in subject.originals if inputs[n].dtype in HALF}
        if halves and (wide := self.sample(inputs | halves)).outcome.healthy:
            self.working, self.repair = wide, "float32" if broken else None
            return
        for mask in possible_masks(subject, self.given) if broken else ():
            if mask.ignored is None or mask.certain:
                filled = mask.filled(inputs, subject.predictions)
                if (clean := self.sample(filled)).outcome.healthy:
                    self.working, self.repair = clean, mask
                    return

    def _find_small(self) -> None:
        inputs, learns = self.working.inputs, self.working.outcome.has_gradient
        sizes = [(4, 8), (2, 4)] if len(self.working.trace.calls) > _FEW_CALLS else []
        if inputs[self.lead].numel() > _FEW_ELEMENTS:
            sizes += [(4 if inputs[self.lead].ndim > 2 else 256, 32), (2, 64), (2, 176), (2, 10**9)]
        self.small = self._shrink(inputs, sizes, learns) or self.working

    def _shrink(
        self, inputs: Inputs, sizes: list[tuple[int, int]], learns: bool | None = None
    ) -> Sample | None:
        for size in sizes if self.has_batch else ():
            with contextlib.suppress(TooManyCalls):
                sample = self.sample(crop(inputs, self.lead, *size, fixed_axes(inputs, self.lead)))
                if sample.outcome.healthy and learns in (None, sample.outcome.has_gradient):
                    return sample
        return None

    def describe(self, inputs: Inputs, what: str = GIVEN) -> str:
        shape = tuple(inputs[self.lead].shape)
        resized = shape != self.subject.inputs[self.lead].shape
        return f"{what}, resized to {shape}" if resized else what

    @property
    def last_line(self) -> Place | None:
        """Where the result is computed, which is where a loss reduces."""
        return next((value.call.place for value in self.small.trace.terms if value.call), None)

    def record(self, inputs: Inputs | None = None) -> Trace:
        """A trace with the elements and slope of each value. A model's own would strain memory."""
        self.run(inputs or self.small.inputs, trace=(trace := Trace(keep=self.subject.originals)))
        return trace

    @cached_property
    def repeatable(self) -> bool:
        """Whether the same inputs, state and seed give the same result."""
        return distance(self.small.outcome.terms, self.run(self.small.inputs).terms) < 1e-5

    def total(self, changes: Inputs) -> float:
        return self.run(self.small.inputs | changes, backward=False).total

    def comparable(self) -> Sample:
        """`small`, for probes that compare the results of several runs."""
        if not self.working.outcome.healthy:
            raise CannotProbe("the loss or its gradient is not finite as given")
        if not self.repeatable:
            raise CannotProbe("equal calls give different results, even from the same seed")
        return self.small

    def traced(self) -> Trace:
        """The trace of `given`, for probes that read nothing else."""
        trace = self.given.trace
        if not self.subject.watchable or any(v.is_unseen for v in trace.results.values()):
            raise CannotProbe("the loss's operations cannot be watched, as in TorchScript")
        return trace

"""What the probes share: the loss, its inputs at full and at small size, and their roles."""

from dataclasses import dataclass
from functools import cached_property

from setpoint.checks._dtypes import HALF
from setpoint.checks._masks import Mask, find_masks
from setpoint.checks._outcome import Inputs, Outcome, distance
from setpoint.checks._place import Place
from setpoint.checks._report import GIVEN
from setpoint.checks._resize import crop
from setpoint.checks._roles import Role, bounds, find_roles
from setpoint.checks._subject import Subject
from setpoint.checks._trace import TooManyCalls, Trace

_FEW_ELEMENTS, _FEW_CALLS = 16_384, 1_500


class CannotProbe(Exception):
    """A family of probes does not apply. The message says why."""


@dataclass
class Sample:
    """Inputs, and a recorded run on them."""

    inputs: Inputs
    outcome: Outcome
    trace: Trace


class Case:
    """One check in progress.

    Attributes:
        given: The run on the user's inputs, cropped only if the loss loops too long on them.
        working: `given`, unless that is not finite and `repair` makes it so.
        repair: `"float32"` or `"mask"`.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject, self.run, self.lead = subject, subject.run, subject.predictions[0]
        self.masks: list[Mask] = []
        self.roles: list[Role] = find_roles(subject.inputs, subject.predictions, set())
        self.repair: str | None = None
        try:
            self.given, self.too_long = self.sample(subject.inputs), False
        except TooManyCalls:
            shorter = self._shrink(subject.inputs, [(4, 8), (2, 4), (2, 16), (2, 32)], None)
            self.given = shorter or self.sample(subject.inputs, limit=10**9)
            self.too_long = shorter is not None
        if self.given.outcome.error is not None and not self.too_long:
            self._retry_unwatched()
        self.working = self.given
        if self.given.outcome.error is None:
            self.masks = find_masks(
                subject, self.given.inputs, self.given.outcome, self.given.trace
            )
            masks = {mask.name for mask in self.masks}
            self.roles = find_roles(self.given.inputs, subject.predictions, masks)
            self._find_working()

    def sample(self, inputs: Inputs, *, backward: bool = True, limit: int = 10_000) -> Sample:
        trace = Trace(limit=limit)
        return Sample(inputs, self.run(inputs, trace=trace, backward=backward), trace)

    def _retry_unwatched(self) -> None:
        """A loss that fails only while it is watched is not at fault."""
        outcome = self.run(self.given.inputs)
        if outcome.error is None:
            self.subject.watchable = False
            self.given = Sample(self.given.inputs, outcome, Trace())

    def _find_working(self) -> None:
        inputs, broken = self.given.inputs, not self.given.outcome.healthy
        if any(tensor.dtype in HALF for tensor in inputs.values()):
            wide = self.sample({n: t.float() if t.dtype in HALF else t for n, t in inputs.items()})
            if wide.outcome.healthy:
                self.working, self.repair = wide, "float32" if broken else None
                return
        if broken and self.masks:
            clean = self.sample(self.without_masked_values(inputs))
            if clean.outcome.healthy:
                self.working, self.repair = clean, "mask"

    def without_masked_values(self, inputs: Inputs) -> Inputs:
        clean = dict(inputs)
        for mask in self.masks:
            for name, tensor in clean.items():
                valid = mask.over(inputs, name)
                if name != mask.name and tensor.is_floating_point() and valid is not None:
                    low, high = bounds(tensor[valid])
                    share = 0.4 if name in self.subject.predictions else 0.6
                    clean[name] = tensor.where(valid, low + share * (high - low))
        return clean

    @cached_property
    def small(self) -> Sample:
        """A crop of `working` on which the loss behaves alike. Most probes run on it."""
        inputs, calls = self.working.inputs, len(self.working.trace.calls)
        sizes = [(4, 8), (2, 4)] if calls > _FEW_CALLS else []
        if inputs[self.lead].numel() > _FEW_ELEMENTS:
            batch = 4 if inputs[self.lead].ndim > 2 else 256
            sizes += [(batch, 32), (2, 64), (2, 176), (2, 10**9)]
        return self._shrink(inputs, sizes, self.working.outcome) or self.working

    def _shrink(
        self, inputs: Inputs, sizes: list[tuple[int, int]], like: Outcome | None
    ) -> Sample | None:
        for batch, side in sizes if self.subject.model is None else ():
            try:
                sample = self.sample(self.crop(inputs, batch, side))
            except TooManyCalls:
                continue
            outcome = sample.outcome
            if outcome.healthy and (like is None or outcome.has_gradient == like.has_gradient):
                return sample
        return None

    def crop(self, inputs: Inputs, batch: int, side: int) -> Inputs:
        role, channels = self.roles[0], 1 if inputs[self.lead].ndim > 3 else None
        return crop(inputs, self.lead, batch, side, keep=(role.class_axis, role.simplex, channels))

    def describe(self, inputs: Inputs, what: str = GIVEN) -> str:
        shape = tuple(inputs[self.lead].shape)
        resized = shape != self.subject.inputs[self.lead].shape
        return f"{what}, resized to {shape}" if resized else what

    @property
    def last_line(self) -> Place | None:
        """Where the result is computed, which is where a loss reduces."""
        calls = (value.call for value in self.small.trace.results.values() if value.call)
        return next((call.place for call in calls if call.place), self.subject.place)

    @cached_property
    def repeatable(self) -> bool:
        """Whether the same inputs, state and seed give the same result."""
        return distance(self.small.outcome.terms, self.run(self.small.inputs).terms) < 1e-5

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
        trace = self.given.trace
        unseen = any(v.call is None and not v.name and v.sources for v in trace.results.values())
        if unseen or not self.subject.watchable:
            raise CannotProbe("the loss's operations cannot be watched, as in TorchScript")
        return trace

    def batched(self) -> None:
        """Require a prediction whose first axis can be taken for a batch."""
        if self.subject.model is not None or not self.given.inputs[self.lead].ndim:
            raise CannotProbe("the first input has no batch axis")

"""What `check` and `compare` share: a loss, its inputs at two sizes, and their roles."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch

from setpoint import _torch
from setpoint.checks._report import GIVEN
from setpoint.checks.inputs._resize import crop
from setpoint.checks.inputs._roles import Roles, find_roles
from setpoint.checks.running._blame import Place
from setpoint.checks.running._device_asserts import guard_against_asserts
from setpoint.checks.running._precision import HALF
from setpoint.checks.running._subject import Sample, Subject, named_arguments
from setpoint.checks.running._tensors import Inputs, distance, graph_leaves, graph_nodes
from setpoint.checks.running._trace import TooManyCalls, Trace

_FEW_ELEMENTS, _FEW_CALLS, _MOST_CALLS = 16_384, 1_500, 10_000
# Crops, as a number of samples and a side, in the order in which they are tried.
_FOR_LOOPS = [(3, 8), (2, 4), (2, 16), (2, 32)]
_FOR_LARGE = [(4, 32), (2, 64), (2, 176), (2, 10**9)]


class CannotProbe(Exception):
    """A probe does not apply. The message says why, and what to pass so that it does."""


class Refused(ValueError):
    """The inputs cannot be used."""


@contextlib.contextmanager
def subjects(losses: dict[str, Any], args: Any, kwargs: Any) -> Iterator[list[Subject]]:
    """Each loss with the example inputs. On exit, all is as it was before their calls.

    Meanwhile gradients are on, compiled code runs eagerly, and the losses print nothing.
    """
    for role, loss in losses.items():
        if isinstance(loss, type):
            name = loss.__name__
            raise TypeError(f"`{role}` is the class {name}. Pass an instance: {name}().")
        if not callable(loss):
            kind = type(loss).__name__
            raise TypeError(f"`{role}` is a {kind}. Pass the loss itself, and then its inputs.")
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if _torch.is_compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        arguments = named_arguments(losses["loss"], args, kwargs)
        found = [Subject(loss, arguments, len(args)) for loss in losses.values()]
        _validate(found[0])
        for subject in found:
            stack.callback(subject.random.restore)
            stack.callback(subject.state.restore, thorough=True)
        stack.enter_context(guard_against_asserts(found[0].inputs.values()))
        yield found


def _validate(subject: Subject) -> None:
    if not subject.inputs:
        raise TypeError("There are no example tensors. Pass some after the loss, as in training.")
    if (names := subject.predictions) and not any(subject.inputs[n].numel() for n in names):
        raise Refused(f"`{names[0]}` is empty. Pass a prediction that has elements.")
    if meta := [name for name, tensor in subject.inputs.items() if tensor.is_meta]:
        raise Refused(f"`{meta[0]}` is on the meta device. Pass a tensor that has values.")


def _character(sample: Sample) -> tuple[bool, bool]:
    return sample.outcome.healthy, sample.outcome.has_gradient


class Case:
    """One loss on one example.

    Attributes:
        lead: The largest prediction. Inputs are cropped and tiled along its axes.
        given: The run on the user's inputs, cropped only if the loss loops too long on them.
        small: A crop of `given`, in float32 or wider, on which the loss behaves alike.
    """

    def __init__(self, subject: Subject) -> None:
        self.subject, self.run, self.sample = subject, subject.run, subject.sample
        names = [name for name in subject.predictions if name not in subject.parameters]
        self.lead = max(names or subject.predictions, key=lambda n: subject.inputs[n].numel())
        self.has_batch = not subject.parameters and subject.inputs[self.lead].ndim > 0
        try:
            self.given, self.too_long = self.sample(subject.inputs, _MOST_CALLS), False
        except TooManyCalls:
            shorter = self._shrink(subject.inputs, _FOR_LOOPS)
            self.given, self.too_long = shorter or self.sample(subject.inputs), bool(shorter)
        self._refuse_shared_graph()
        # A loss that fails only while it is watched is not at fault.
        if self.given.outcome.error and not (plain := self.run(self.given.inputs)).error:
            subject.watchable, self.given = False, Sample(self.given.inputs, plain, Trace())
        self.small, self.roles = self.given, Roles([], [])
        if self.given.outcome.error is None and self.given.outcome.terms:
            self._find_small()
            self.roles = find_roles(subject, self.given, self.small)

    def _refuse_shared_graph(self) -> None:
        """The loss runs on copies, so it cannot differentiate one input with respect to another."""
        if not self.given.trace.differentiates:
            return
        originals = self.subject.originals
        for name, tensor in ((n, t) for n, t in originals.items() if t.grad_fn):
            before = graph_nodes([tensor]) - {tensor.grad_fn}
            leaves = graph_leaves([tensor])
            is_shared = any(t.grad_fn in before or id(t) in leaves for t in originals.values())
            if is_shared or "used in the graph" in str(self.given.outcome.error):
                raise Refused(
                    f"The loss takes a derivative through the graph that made `{name}`, which a "
                    f"copy lacks. Pass the model and its input, and compute `{name}` in the loss."
                )

    def _find_small(self) -> None:
        inputs = self.given.inputs
        halves = {n: inputs[n].float() for n in self.subject.originals if inputs[n].dtype in HALF}
        if halves and (wide := self.sample(inputs | halves)).outcome.healthy:
            self.small = wide
        sizes = _FOR_LOOPS[:2] if len(self.small.trace.calls) > _FEW_CALLS else []
        if inputs[self.lead].numel() > _FEW_ELEMENTS:
            sizes += _FOR_LARGE if inputs[self.lead].ndim > 2 else [(256, 32), (32, 10**9)]
        self.small = self._shrink(self.small.inputs, sizes, self.small) or self.small

    def _shrink(
        self, inputs: Inputs, sizes: list[tuple[int, int]], like: Sample | None = None
    ) -> Sample | None:
        """The run on the first crop that the loss takes, and on which it behaves as on `like`."""
        for size in sizes if self.has_batch else ():
            with contextlib.suppress(TooManyCalls):
                sample = self.sample(crop(inputs, self.lead, *size), _MOST_CALLS)
                if _character(sample) == _character(like or sample) and not sample.outcome.error:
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

    @cached_property
    def repeatable(self) -> bool:
        """Whether the same inputs, state and seed give the same result."""
        return distance(self.small.outcome.terms, self.run(self.small.inputs).terms) < 1e-5

    def total(self, inputs: Inputs) -> float:
        return self.run(inputs, backward=False).total

    def comparable(self) -> Sample:
        """`small`, for probes that compare the results of several runs."""
        if not self.small.outcome.healthy:
            raise CannotProbe("the loss or its gradient is not finite as given. Fix that first")
        if not self.repeatable:
            raise CannotProbe("equal calls differ. Draw random numbers from torch's generator")
        return self.small

    def traced(self) -> Trace:
        """The trace of `given`, for probes that read nothing else."""
        trace = self.given.trace
        if not self.subject.watchable or any(v.is_unseen for v in trace.results.values()):
            raise CannotProbe("its operations cannot be watched. Pass the loss in plain Python")
        return trace

"""What `check` and `compare` share: a loss, its inputs at two sizes, and their roles."""

import contextlib
import inspect
import io
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from setpoint import _torch
from setpoint.checks.inputs._masks import Holes, Mask
from setpoint.checks.inputs._roles import Prediction, find_masks, find_predictions
from setpoint.checks.inputs._values import crop
from setpoint.checks.running._kernels import HALF, Rehearsal
from setpoint.checks.running._subject import Sample, Subject
from setpoint.checks.running._tensors import Inputs, distance, graph_leaves, norm
from setpoint.checks.running._trace import TooManyCalls, Trace

_FEW_ELEMENTS, _FEW_CALLS, _MOST_CALLS = 16_384, 1_500, 10_000
# Crops, as a number of samples and a side, in the order in which they are tried.
_FOR_LOOPS = [(3, 8), (2, 4), (2, 16), (2, 32)]
_FOR_MAPS, _FOR_ROWS = [(4, 32), (2, 64), (2, 176), (2, 10**9)], [(256, 32), (32, 10**9)]
NOT_FINITE = "the loss or its gradient is not finite as given. Fix that first"


class CannotProbe(Exception):
    """A probe does not apply. The message says why, and what to pass so that it does."""


@contextlib.contextmanager
def subjects(losses: dict[str, Any], args: Any, kwargs: Any) -> Iterator[list[Subject]]:
    """Each loss with the example inputs. On exit, all is as it was before their calls."""
    for role, loss in losses.items():
        if isinstance(loss, type):
            raise TypeError(f"`{role}` is a class. Pass an instance: {loss.__name__}().")
        if not callable(loss):
            raise TypeError(f"`{role}` is a {type(loss).__name__}. Pass the loss itself first.")
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if _torch.is_compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        arguments = _named(losses["loss"], args, kwargs)
        found = [Subject(loss, arguments, len(args)) for loss in losses.values()]
        for subject in found:
            stack.callback(subject.state.restore)
        inputs, names = found[0].inputs, found[0].predictions
        if not inputs:
            raise TypeError("There are no example tensors. Pass some after the loss.")
        if names and not any(inputs[name].numel() for name in names):
            raise ValueError(f"`{names[0]}` is empty. Pass a prediction that has elements.")
        for name, tensor in inputs.items():
            if tensor.is_meta:
                raise ValueError(f"`{name}` is on the meta device. Pass a tensor that has values.")
            if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):  # Few kernels take them.
                raise ValueError(f"`{name}` is of {tensor.dtype}. Convert it with `.float()`.")
        on_gpu = not all(tensor.is_cpu for tensor in inputs.values())
        if on_gpu or torch.cuda.is_available():  # A loss may move them itself.
            stack.enter_context(Rehearsal())
        yield found


def _named(loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [f"args[{i}]" for i in range(len(args))]
    with contextlib.suppress(TypeError, ValueError):  # Built-in functions have no signature.
        own = inspect.signature(getattr(loss, "forward", loss)).parameters.values()
        for i, parameter in enumerate(list(own)[: len(args)]):
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and parameter.name not in kwargs:
                names[i] = parameter.name
    arguments = dict(zip(names, args, strict=True)) | kwargs
    # A generator such as `model.parameters()` would be spent after one run.
    return {name: list(a) if inspect.isgenerator(a) else a for name, a in arguments.items()}


class Case:
    """One loss on one example.

    Attributes:
        lead: The largest prediction. Inputs are cropped and tiled along its axes.
        given: The run on the user's inputs, cropped only if the loss loops too long on them.
        small: A crop of `given`, in float32 or wider, on which the loss behaves alike.
        roles: The predictions, but for a model's parameters, with their targets.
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
        # A loss that fails only while it is watched is not at fault.
        if self.given.outcome.error and not (plain := self.run(self.given.inputs)).error:
            subject.watchable, self.given = False, Sample(self.given.inputs, plain, Trace())
        self._refuse_shared_graph()
        self.small, self.roles, self.masks = self.given, list[Prediction](), list[Mask]()
        self.targets: set[str] = set()

    def _refuse_shared_graph(self) -> None:
        """The loss runs on copies, so it cannot differentiate one input with respect to another."""
        tensors, (_, outcome, trace) = self.subject.originals, self.given
        for name in (name for name, tensor in tensors.items() if tensor.grad_fn):
            is_shared = graph_leaves([tensors[name]]) & set(map(id, tensors.values()))
            derives = any(call.name == "grad" for call in trace.calls)
            if (is_shared and derives) or "used in the graph" in str(outcome.error):
                fix = f"Pass the model and its input, and compute `{name}` inside the loss."
                raise ValueError(f"The loss needs the graph behind `{name}`, which is lost. {fix}")

    def find_roles(self, least_batch: int = 0) -> None:
        """Set `small`, `roles`, `masks` and `targets`, once the loss is known to run."""
        inputs, subject = self.given.inputs, self.subject
        halves = {n: inputs[n].float() for n in subject.originals if inputs[n].dtype in HALF}
        if halves and (wide := self.sample(inputs | halves)).outcome.healthy:
            self.small = wide
        sizes = _FOR_LOOPS[:2] if len(self.small.trace.calls) > _FEW_CALLS else []
        if inputs[self.lead].numel() > _FEW_ELEMENTS:
            crops = _FOR_MAPS if inputs[self.lead].ndim > 2 else _FOR_ROWS
            sizes += [(max(batch, least_batch), side) for batch, side in crops]
        self.small = self._shrink(self.small.inputs, sizes, self.small) or self.small
        masks = find_masks(subject, self.given, self.small.inputs)
        self.roles = find_predictions(subject, self.small, masks)
        self.targets = {role.target for role in self.roles if role.target}
        self.masks = [m for m in masks if isinstance(m, Holes) or m.name not in self.targets]

    def _shrink(self, inputs: Inputs, sizes: Any, like: Sample | None = None) -> Sample | None:
        """The run on the first crop that the loss takes, and on which it behaves as on `like`."""
        for size in sizes if self.has_batch else ():
            with contextlib.suppress(TooManyCalls):
                sample = self.sample(crop(inputs, self.lead, *size), _MOST_CALLS)
                outcomes = sample.outcome, (like or sample).outcome
                kinds = {(outcome.healthy, norm(outcome.gradients) > 0) for outcome in outcomes}
                if len(kinds) == 1 and not sample.outcome.error:
                    return sample
        return None

    def comparable(self) -> Sample:
        """`small`, for probes that compare several runs."""
        if not self.small.outcome.healthy:
            raise CannotProbe(NOT_FINITE)
        if distance(self.small.outcome.terms, self.run(self.small.inputs).terms) > 1e-5:
            raise CannotProbe("equal calls differ. Draw random numbers from torch's generator")
        return self.small

    def traced(self) -> Trace:
        """The trace of `given`, for probes that read nothing else."""
        trace = self.given.trace
        if not (self.subject.watchable and all(v.call or v.name for v in trace.terms if v.sources)):
            raise CannotProbe("its operations cannot be watched. Pass the loss in plain Python")
        return trace

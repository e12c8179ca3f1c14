"""Running the loss on copies of its inputs, from the same state every time."""

import contextlib
import inspect
import sys
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from setpoint._torch import find, version_counter
from setpoint.checks.running import _tensors as tensors
from setpoint.checks.running._blame import MACHINERY, author, where_defined
from setpoint.checks.running._outcome import Outcome, choose_terms
from setpoint.checks.running._precision import PRIVATE_NAMES
from setpoint.checks.running._snapshot import RandomState, Snapshot
from setpoint.checks.running._tensors import Inputs, map_tensors, named_tensors
from setpoint.checks.running._trace import Trace

# A run may take this many times as long as the first, and some seconds more for imports.
_SLOWDOWN, _GRACE = 50, 3.0


class Stopped(BaseException):
    """Raised inside a call that is out of time. The loss's own `except` lets it through."""


class Sample(NamedTuple):
    inputs: Inputs
    outcome: Outcome
    trace: Trace


class _Models(nn.ModuleList):
    """Lets `functional_call` swap the parameters of the models that are passed to the loss."""

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class Subject:
    """A loss with its example arguments.

    Attributes:
        originals: Every dense tensor among the arguments, by name.
        parameters: For each trainable parameter of a model argument, its path in `_Models`.
        inputs: Both of those, detached. Probes see a complex input as pairs of real numbers.
        predictions: The inputs to differentiate. Those in `declared` require grad as given.
        terms: The results that make up the loss. Those in `unsure` could be metrics.
    """

    def __init__(self, loss: Any, arguments: dict[str, Any], positional: int) -> None:
        self.loss, self.place, self._count = loss, where_defined(loss), positional
        self.name = getattr(getattr(loss, "func", loss), "__name__", type(loss).__name__)
        self.arguments = arguments
        groups = {name: _dense_tensors({name: item}) for name, item in self.arguments.items()}
        # Containers of tensors are rebuilt for each run, so only the other arguments hold state.
        others = {name: item for name, item in self.arguments.items() if not groups[name]}
        self.state = Snapshot({"self": loss, **others})
        self.originals = _dense_tensors(self.arguments)
        self.declared = [name for name, t in self.originals.items() if t.requires_grad]
        models: dict[str, Any] = {name: item for name, item in others.items() if _trains(item)}
        first = next((group for name, group in groups.items() if group or name in models), {})
        assumed = [name for name, t in first.items() if t.is_floating_point() or t.is_complex()]
        if not (models or self.declared or assumed):
            models = {name: item for name, item in self.state.modules.items() if _trains(item)}
        self._models, self.parameters, given = _Models(models.values()), {}, dict(self.originals)
        for path, parameter in self._models.named_parameters():
            if parameter.requires_grad:
                index, _, rest = path.partition(".")
                name = f"{list(models)[int(index)]}.{rest}"
                self.parameters[name], given[name] = path, parameter
        self.predictions = [*(self.declared or assumed), *self.parameters]
        # Copies of its parameters in other precisions would strain the memory.
        self.has_large_model = sum(given[name].numel() for name in self.parameters) > 10**5
        self._complex = {name for name, tensor in given.items() if tensor.is_complex()}
        given |= {name: torch.view_as_real(given[name].resolve_conj()) for name in self._complex}
        self.inputs: Inputs = {name: tensor.detach() for name, tensor in given.items()}
        self.random = RandomState({torch.get_default_device(), *(t.device for t in given.values())})
        self.terms: list[str] = []
        self.unsure: list[str] = []
        self.watchable, self.stops, self._seconds = True, 0, 0.0
        self._leaves: list[weakref.ref[Tensor]] = []

    @property
    def runs_in_float64(self) -> bool:
        # MPS and some XPUs have no such type.
        has_type = all(tensor.is_cpu or tensor.is_cuda for tensor in self.inputs.values())
        return has_type and not self.has_large_model and all(map(find, PRIVATE_NAMES))

    def sample(self, inputs: Inputs, limit: int = 10**9) -> Sample:
        trace = Trace(limit=limit)
        return Sample(inputs, self.run(inputs, trace=trace), trace)

    def run(
        self,
        inputs: Inputs,
        *,
        trace: Trace | None = None,
        backward: bool = True,
        fresh: bool = True,  # Whether to undo what earlier calls did to the loss.
        also: Collection[str] = (),  # Further inputs, or tensors that it holds, to differentiate.
        context: Any = None,  # Surrounds the forward pass.
    ) -> Outcome:
        """Call the loss on `inputs` in place of the example's tensors, and catch what it raises."""
        if fresh:
            self.state.restore()
        self.state.rewind()
        self.random.restore()
        wanted, outcome, start = {*self.predictions, *also}, Outcome(), time.perf_counter()
        leaves = {n: t.clone() if t.is_inference() else t.detach() for n, t in inputs.items()}
        for name, leaf in leaves.items():
            leaf.requires_grad_(leaf.is_floating_point() and name in wanted)
        earlier = [] if fresh else [leaf() for leaf in self._leaves]
        self._leaves = [weakref.ref(leaves[name]) for name in self.predictions]
        limit = _SLOWDOWN * self._seconds + _GRACE / (10 if self.stops else 1)
        try:
            with _time_limit(limit) if self._seconds else contextlib.nullcontext():
                with context or contextlib.nullcontext():
                    total = self._forward(leaves, trace, outcome)
                outcome.leaves = tensors.graph_leaves([total])
                outcome.reuses_graph = any(id(leaf) in outcome.leaves for leaf in earlier)
                outcome.total = total.item()
                if backward:
                    known = self.state.tensors | leaves
                    outcome.differentiate(total, {n: t for n, t in known.items() if n in wanted})
        except (Exception, SystemExit, Stopped) as error:
            outcome.error, self.stops = error, self.stops + isinstance(error, Stopped)
        self._seconds = self._seconds or time.perf_counter() - start
        return outcome

    def _forward(self, leaves: Inputs, trace: Trace | None, outcome: Outcome) -> Tensor:
        # Like a network's output, the copies are not leaves, so writing to them is no error.
        copies = {name: _copy(leaves[name]) for name in self.originals}
        versions, inputs = {n: version_counter(t) for n, t in copies.items()}, leaves | copies
        inputs |= {name: torch.view_as_complex(inputs[name]) for name in self._complex}
        arguments = {n: map_tensors(inputs.get, item, n) for n, item in self.arguments.items()}
        args = [*arguments.values()][: self._count]
        kwargs = dict([*arguments.items()][self._count :])

        def call() -> Any:
            with trace if trace and self.watchable else contextlib.nullcontext():
                return self.loss(*args, **kwargs)

        if trace is not None:
            trace.start(inputs, self.predictions, self.state.tensors, call.__code__)
        swapped = {path: inputs[name] for name, path in self.parameters.items()}
        result = torch.func.functional_call(self._models, swapped, (call,)) if swapped else call()
        after = _dense_tensors(arguments)
        outcome.displaced = [name for name in copies if after.get(name) is not inputs[name]]
        for name, copy in copies.items():
            changed = not tensors.same_values(copy.detach(), leaves[name].detach())
            if changed or version_counter(copy) != versions[name]:
                outcome.written[name] = changed
        outcome.returned = type(result)
        # A loop with nothing to score often returns the plain 0 that it started from.
        result = torch.tensor(float(result)) if isinstance(result, Real) else result
        results = named_tensors(result, "result")
        if not self.terms:
            self.terms, self.unsure = choose_terms(results, (leaves[n] for n in self.predictions))
        terms = {name: results[name] for name in self.terms if name in results} or results
        if trace is not None:
            trace.finish(results, terms)
        return outcome.add_up(terms)


def _copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides, since `clone` would make a slice contiguous."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _dense_tensors(arguments: dict[str, Any]) -> Inputs:
    """Sparse and nested tensors are passed on as they are, and never probed."""
    found = (pair for name, item in arguments.items() for pair in named_tensors(item, name).items())
    return {name: t for name, t in found if t.layout == torch.strided and not t.is_nested}


def _trains(item: Any) -> bool:
    return isinstance(item, nn.Module) and any(p.requires_grad for p in item.parameters())


def named_arguments(loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by the names of the loss's parameters, the positional ones first."""
    names = []
    with contextlib.suppress(TypeError, ValueError):  # Built-in functions have no signature.
        parameters = inspect.signature(getattr(loss, "forward", loss)).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    known = {i: name for i, name in enumerate(names) if name not in kwargs}
    arguments = {known.get(i, f"args[{i}]"): item for i, item in enumerate(args)} | kwargs
    # A generator such as `model.parameters()` would be spent after one run.
    return {name: list(a) if inspect.isgenerator(a) else a for name, a in arguments.items()}


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise `Stopped` at the first line of the loss that starts too late."""
    deadline, previous = time.perf_counter() + seconds, sys.gettrace()

    def watch(frame: FrameType, event: str, argument: Any) -> Any:
        if author(frame.f_code.co_filename) == MACHINERY:
            return None
        if time.perf_counter() > deadline:
            raise Stopped
        return watch

    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(previous)

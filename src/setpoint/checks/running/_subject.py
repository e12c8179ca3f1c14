"""Running the loss on copies of its inputs, from the same state every time."""

import contextlib
import inspect
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from setpoint._torch import version_counter
from setpoint.checks.running._blame import where_defined
from setpoint.checks.running._outcome import Outcome, slope
from setpoint.checks.running._randomness import RandomState
from setpoint.checks.running._snapshot import Snapshot
from setpoint.checks.running._tensors import (
    Inputs,
    graph_leaves,
    map_tensors,
    named_tensors,
    same_values,
)
from setpoint.checks.running._terms import choose_terms
from setpoint.checks.running._time_limit import Stopped, time_limit
from setpoint.checks.running._trace import Trace

# A run may take this many times as long as the first, and some seconds more for imports.
_SLOWDOWN, _GRACE = 50, 3.0


@dataclass
class Sample:
    """Inputs, and a recorded run on them."""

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
        declared: The names of the `originals` that require grad.
        predictions: The names of the inputs to differentiate.
        terms: The names of the results that make up the loss.
        unsure: Those of `terms` that could be metrics.
        watchable: Whether the loss works while a `Trace` is active.
        stops: How many runs were out of time.
    """

    def __init__(self, loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.loss, self.place = loss, where_defined(loss)
        self._positional, self._keywords = _positional_names(loss, len(args), kwargs), list(kwargs)
        arguments = {**dict(zip(self._positional, args, strict=True)), **kwargs}
        # A generator such as `model.parameters()` would be spent after one run.
        self.arguments = {n: list(a) if inspect.isgenerator(a) else a for n, a in arguments.items()}
        groups = {name: _dense_tensors(item, name) for name, item in self.arguments.items()}
        # Containers of tensors are rebuilt for each run, so only the other arguments hold state.
        others = {name: item for name, item in self.arguments.items() if not groups[name]}
        self.state = Snapshot({"self": loss, **others})
        self.originals = {name: t for group in groups.values() for name, t in group.items()}
        self.declared = [name for name, t in self.originals.items() if t.requires_grad]
        models = {n: m for n, m in others.items() if isinstance(m, nn.Module) and _trains(m)}
        first = next((group for name, group in groups.items() if group or name in models), {})
        assumed = [name for name, t in first.items() if t.is_floating_point() or t.is_complex()]
        if not (models or self.declared or assumed):
            models = {name: m for name, m in self.state.modules.items() if _trains(m)}
        self._models, self.parameters = _Models(models.values()), {}
        given = dict(self.originals)
        for path, parameter in self._models.named_parameters():
            index, _, rest = path.partition(".")
            if parameter.requires_grad:
                name = f"{list(models)[int(index)]}.{rest}"
                self.parameters[name], given[name] = path, parameter
        self.predictions = [*(self.declared or assumed), *self.parameters]
        self._complex = {name for name, tensor in given.items() if tensor.is_complex()}
        given |= {name: torch.view_as_real(given[name].resolve_conj()) for name in self._complex}
        self.inputs: Inputs = {name: tensor.detach() for name, tensor in given.items()}
        devices = {torch.get_default_device(), *(tensor.device for tensor in given.values())}
        self.random = RandomState(device for device in devices if device.type != "meta")
        self.terms: list[str] = []
        self.unsure: list[str] = []
        self.watchable, self.stops = True, 0
        self._seconds: float | None = None
        self._last_leaves: Inputs = {}

    @property
    def is_large_model(self) -> bool:
        """Whether copies of the parameters would strain the memory."""
        return sum(self.inputs[name].numel() for name in self.parameters) > 1_000_000

    def sample(self, inputs: Inputs, *, backward: bool = True, limit: int = 10_000) -> Sample:
        trace = Trace(limit=limit)
        return Sample(inputs, self.run(inputs, trace=trace, backward=backward), trace)

    def run(
        self,
        inputs: Inputs,
        *,
        trace: Trace | None = None,
        backward: bool = True,
        fresh: bool = True,
        also: Collection[str] = (),
        along: Inputs | None = None,
        context: contextlib.AbstractContextManager[Any] | None = None,
    ) -> Outcome:
        """Call the loss, and catch what it raises.

        Args:
            inputs: Replaces the example's tensors.
            trace: Records the forward pass.
            backward: Whether to compute gradients.
            fresh: Whether to undo what earlier calls did to the loss.
            also: Further inputs, or tensors held by the loss, to differentiate.
            along: Puts the slope of the loss along this direction in place of its total.
            context: Surrounds the forward pass.
        """
        if fresh:
            self.state.restore()
        self.state.rewind_generators()
        self.random.restore()
        wanted, outcome, start = {*self.predictions, *also}, Outcome(), time.perf_counter()
        leaves = {
            name: (tensor.clone() if tensor.is_inference() else tensor.detach()).requires_grad_(
                tensor.is_floating_point() and name in wanted
            )
            for name, tensor in inputs.items()
        }
        earlier, self._last_leaves = self._last_leaves, {n: leaves[n] for n in self.predictions}
        grace = _GRACE / (1 + 9 * bool(self.stops))
        limit = time_limit(_SLOWDOWN * self._seconds + grace) if self._seconds else None
        try:
            with limit or contextlib.nullcontext():
                with context or contextlib.nullcontext():
                    total = self._forward(leaves, trace, outcome)
                outcome.leaves = graph_leaves([total])
                outcome.reuses_graph = any(id(t) in outcome.leaves for t in earlier.values())
                outcome.failed_in_backward = True
                total = total if along is None else slope(total, leaves, along)
                outcome.total = total.item()
                if backward:
                    known = {**dict(self.state.tensors.values()), **leaves}
                    outcome.differentiate(total, {n: t for n, t in known.items() if n in wanted})
                outcome.failed_in_backward = False
        except (Exception, SystemExit, Stopped) as error:
            outcome.error = error
            self.stops += isinstance(error, Stopped)
        self._seconds = self._seconds or time.perf_counter() - start
        return outcome

    def _forward(self, leaves: Inputs, trace: Trace | None, outcome: Outcome) -> Tensor:
        # Like a network's output, the copies are not leaves, so writing to them is no error.
        copies = {name: _copy(leaves[name]) for name in self.originals}
        versions = {name: version_counter(copy) for name, copy in copies.items()}
        inputs = leaves | copies
        inputs |= {name: torch.view_as_complex(inputs[name]) for name in self._complex}
        arguments = {n: map_tensors(inputs.get, item, n) for n, item in self.arguments.items()}
        args = [arguments[name] for name in self._positional]
        kwargs = {name: arguments[name] for name in self._keywords}

        def call() -> Any:
            with trace if trace and self.watchable else contextlib.nullcontext():
                return self.loss(*args, **kwargs)

        if trace is not None:
            trace.start(inputs, self.predictions, self.state.tensors.values(), call.__code__)
        swapped = {path: inputs[name] for name, path in self.parameters.items()}
        result = torch.func.functional_call(self._models, swapped, (call,)) if swapped else call()
        after = {p: t for n, item in arguments.items() for p, t in named_tensors(item, n).items()}
        outcome.displaced = [name for name in copies if after.get(name) is not inputs[name]]
        for name, copy in copies.items():
            changed = not same_values(copy.detach(), leaves[name].detach())
            if changed or version_counter(copy) != versions[name]:
                outcome.written[name] = changed
        outcome.returned, results = type(result), named_tensors(result, "result")
        if not self.terms:
            sure, self.unsure = choose_terms(results, self._last_leaves.values())
            self.terms = sure + self.unsure
        terms = {name: results[name] for name in self.terms if name in results} or results
        if trace is not None:
            trace.finish(results, terms)
        return outcome.add_up(terms)


def _copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides, since `clone` would make a slice contiguous."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _dense_tensors(tree: Any, path: str) -> Inputs:
    """Sparse and nested tensors are passed on as they are, and never probed."""
    tensors = named_tensors(tree, path).items()
    return {name: t for name, t in tensors if t.layout == torch.strided and not t.is_nested}


def _trains(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def _positional_names(loss: Any, count: int, taken: Collection[str]) -> list[str]:
    try:
        parameters = inspect.signature(getattr(loss, "forward", loss)).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):  # Built-in functions have no signature.
        names = []
    known = {i: name for i, name in enumerate(names) if name not in taken}
    return [known.get(i, f"args[{i}]") for i in range(count)]

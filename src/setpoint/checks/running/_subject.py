"""Running the loss on copies of its inputs, from the same state every time."""

import contextlib
import re
import sys
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from setpoint.checks.running import _tensors as tensors
from setpoint.checks.running._blame import MACHINERY, author, where_defined
from setpoint.checks.running._snapshot import Snapshot
from setpoint.checks.running._tensors import Inputs, graph_leaves, map_tensors, named_tensors
from setpoint.checks.running._trace import Call, Trace, Value

# A run may take this many times as long as the first, and some seconds more for imports.
_SLOWDOWN, _GRACE = 50, 3.0
TOTAL = re.compile(r"^result\W+(_?(loss|total))+\W*$", re.IGNORECASE)  # The name of a whole loss.


class Stopped(BaseException):
    """Raised inside a call that is out of time. The loss's own `except` lets it through."""


@dataclass
class Outcome:
    """What one call of the loss gave."""

    terms: Inputs = field(default_factory=dict)  # The results, less those that are only logged.
    total: float = float("nan")  # A weighted sum of `terms`, which is what is differentiated.
    gradients: Inputs = field(default_factory=dict)  # Zeros where the graph does not reach.
    connected: set[str] = field(default_factory=set)  # The inputs that it does reach.
    reuses_graph: bool = False  # Whether it reaches a prediction of the call before.
    changed: list[str] = field(default_factory=list)  # The inputs that hold other values now.
    returned: type = object
    error: BaseException | None = None

    @cached_property
    def defect(self) -> str | None:
        """What is not finite, in words."""
        for what, group in (("loss", self.terms), ("gradient", self.gradients)):
            for tensor in (tensor for tensor in group.values() if not tensors.is_finite(tensor)):
                return f"the {what} is {'NaN' if tensor.isnan().any() else 'infinite'}"
        return None

    @property
    def healthy(self) -> bool:
        return self.error is None and bool(self.terms) and self.defect is None

    @property
    def value(self) -> float:
        return sum(float(tensors.exact(term).mean()) for term in self.terms.values())


class Sample(NamedTuple):
    inputs: Inputs
    outcome: Outcome
    trace: Trace


class _Models(nn.ModuleDict):
    """Lets `functional_call` swap the parameters of the models that are passed to the loss."""

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class Subject:
    """A loss with its example arguments, of which the first `count` are positional.

    Attributes:
        originals: Every dense tensor among the arguments, by name.
        parameters: For each trainable parameter of a model argument, its path in `_Models`.
        inputs: Both of those, detached. Probes see a complex input as pairs of real numbers.
        predictions: The inputs to differentiate.
        terms: The results that make up the loss.
    """

    def __init__(self, loss: Any, arguments: dict[str, Any], count: int) -> None:
        self.loss, self.arguments, self._count = loss, arguments, count
        self.name = getattr(getattr(loss, "func", loss), "__name__", type(loss).__name__)
        self.place = where_defined(loss)
        groups = {name: named_tensors(item, name) for name, item in arguments.items()}
        every = [pair for group in groups.values() for pair in group.items()]
        self.originals = {n: t for n, t in every if t.layout == torch.strided and not t.is_nested}
        # Containers of tensors are rebuilt for each run, so only the other arguments hold state.
        others = {n: a for n, a in arguments.items() if not groups[n].keys() & self.originals}
        self.state = Snapshot({"self": loss, **others}, self.originals.values())
        models = [(name, item) for name, item in others.items() if _trains(item)]
        first = next((group for name, group in groups.items() if group or name in dict(models)), {})
        reals = [n for n, t in self.originals.items() if t.is_floating_point() or t.is_complex()]
        own = [name for name in reals if self.originals[name].requires_grad]
        own = own or [name for name in first if name in reals]
        if not (models or own):
            models = [(name, item) for name, item in self.state.modules.items() if _trains(item)]
        self._models = _Models({str(i): model for i, (_, model) in enumerate(models)})
        self.parameters, given = {}, dict(self.originals)
        for path, parameter in self._models.named_parameters():
            if parameter.requires_grad:
                index, _, rest = path.partition(".")
                name = f"{models[int(index)][0]}.{rest}"
                self.parameters[name], given[name] = path, parameter
        self.predictions = [*own, *self.parameters]
        self._complex = {name for name, tensor in given.items() if tensor.is_complex()}
        given |= {name: torch.view_as_real(given[name].resolve_conj()) for name in self._complex}
        self.inputs: Inputs = {name: tensor.detach() for name, tensor in given.items()}
        # Copies of a large model would strain the memory, and MPS has no float64.
        self.can_cast = sum(given[name].numel() for name in self.parameters) <= 10**5
        self.has_float64 = self.can_cast and all(t.is_cpu or t.is_cuda for t in given.values())
        self.terms: list[str] = []
        self.watchable, self._seconds, self._grace = True, 0.0, _GRACE
        self._leaves: list[weakref.ref[Tensor]] = []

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
        self.state.restore(generators_only=not fresh)
        wanted, outcome, start = {*self.predictions, *also}, Outcome(), time.perf_counter()
        leaves = {n: t.clone() if t.is_inference() else t.detach() for n, t in inputs.items()}
        for name, leaf in leaves.items():
            leaf.requires_grad_(leaf.is_floating_point() and name in wanted)
        earlier = set() if fresh else {id(leaf()) for leaf in self._leaves}
        self._leaves = [weakref.ref(leaves[name]) for name in self.predictions]
        try:
            with _time_limit(self._seconds and _SLOWDOWN * self._seconds + self._grace):
                with context or contextlib.nullcontext():
                    total = self._forward(leaves, trace, outcome)
                outcome.total = total.item()
                outcome.reuses_graph = bool(earlier and earlier & graph_leaves([total]))
                known = (self.state.tensors | leaves).items() if backward else ()
                _differentiate(total, {n: t for n, t in known if n in wanted}, outcome)
        except (Exception, SystemExit, Stopped) as error:
            outcome.error = error
            self._grace = _GRACE / 10 if isinstance(error, Stopped) else self._grace
        self._seconds = self._seconds or time.perf_counter() - start
        return outcome

    def origin(self, inputs: Inputs, seen: Outcome) -> Call | None:
        """The call that first makes NaN or inf, forwards or backwards, when run on `inputs`."""
        forward: set[Call] = set()
        backward: list[Call] = []
        handles: dict[Any, Any] = {}

        def watch(call: Call, result: Any) -> Any:
            def hook(outgoing: Any, incoming: Any) -> None:
                if tensors.is_finite(incoming) and not tensors.is_finite(outgoing):
                    backward.append(call)

            if not tensors.is_finite(result):
                forward.add(call)
            # One call can add several nodes to the graph.
            pending = [t.grad_fn for t in named_tensors(result).values()] if call.live else []
            while pending:
                node = pending.pop()
                if node and node not in handles and not hasattr(node, "variable"):
                    handles[node] = node.register_hook(hook)
                    pending += [parent for parent, _ in node.next_functions]
            return result

        def earliest(values: list[Value]) -> Call | None:
            first = None
            while call := next((value.call for value in values if value.call in forward), None):
                first, values = call, call.operands
            return first

        self.run(inputs, trace=(trace := Trace(watch)), backward=tensors.is_finite(seen.terms))
        for handle in handles.values():
            handle.remove()
        # An infinite value that the loss went on to hide is the cause, rather than its consumer.
        in_backward = (earliest(call.operands) or call for call in backward)
        return earliest(trace.terms) or next(in_backward, None)

    def _forward(self, leaves: Inputs, trace: Trace | None, outcome: Outcome) -> Tensor:
        # Like a network's output, the copies are not leaves, so writing to them is no error.
        copies = {name: leaves[name].clone() for name in self.originals}
        inputs = leaves | copies
        inputs |= {name: torch.view_as_complex(inputs[name]) for name in self._complex}
        given = self.arguments.items()
        named = [(n, map_tensors(lambda key, t: inputs.get(key, t), item, n)) for n, item in given]
        args, kwargs = [item for _, item in named[: self._count]], dict(named[self._count :])

        def call() -> Any:
            with trace if trace and self.watchable else contextlib.nullcontext():
                return self.loss(*args, **kwargs)

        if trace is not None:
            trace.start(inputs, self.predictions, self.state.tensors, call.__code__)
        swapped = {path: inputs[name] for name, path in self.parameters.items()}
        result = torch.func.functional_call(self._models, swapped, (call,)) if swapped else call()
        outcome.changed = [n for n, t in copies.items() if not tensors.same_values(t, leaves[n])]
        outcome.returned = type(result)
        # A loop with nothing to score often returns the plain 0 that it started from.
        result = torch.tensor(float(result)) if isinstance(result, Real) else result
        results = named_tensors(result, "result")
        self.terms = self.terms or _choose_terms(results)
        terms = {name: results[name] for name in self.terms if name in results} or results
        if trace is not None:
            trace.finish(results, terms)
        # Copies, because the loss may return a tensor that it keeps and changes.
        outcome.terms = {name: tensor.detach().clone() for name, tensor in terms.items()}
        total = torch.zeros((), dtype=torch.float64, device="cpu")
        for tensor in terms.values():
            # Weights other than 1 expose a backward that ignores its incoming gradient.
            weights = torch.linspace(1.25, 1.75, tensor.numel(), dtype=torch.float64, device="cpu")
            total = total + (tensor.flatten().cpu() * weights).sum()
        return total


def _differentiate(total: Tensor, leaves: Inputs, outcome: Outcome) -> None:
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    found: Any = [None] * len(wanted := list(leaves.values()))
    try:
        if total.requires_grad and wanted:
            found = torch.autograd.grad(total, wanted, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        if "reentrant" not in str(error):
            raise
        total.backward()  # Reentrant checkpointing supports nothing else.
        found = [leaf.grad for leaf in wanted]
    for (name, leaf), slope in zip(leaves.items(), found, strict=True):
        outcome.connected |= set() if slope is None else {name}
        outcome.gradients[name] = torch.zeros_like(leaf) if slope is None else slope.to_dense()


def _choose_terms(results: Inputs) -> list[str]:
    """The results that make up the loss. The others are only logged."""
    attached = [name for name, tensor in results.items() if tensor.requires_grad] or list(results)
    # Beside a loss, a tensor with several axes is an output or a map.
    names = [name for name in attached if results[name].ndim < 2] or attached
    named = [*filter(TOTAL.search, names)][:1] or [name for name in names if "loss" in name.lower()]
    # The rest count if they train something further, and are no function of the first, as PSNR is.
    reached = graph_leaves(results[name] for name in named)
    further = (name for name in names if graph_leaves([results[name]]) - reached)
    return named + [n for n in further if not _follows(results[n], results[names[0]])] or names


def _follows(tensor: Tensor, first: Tensor) -> bool:
    node = tensor.grad_fn
    while node and len(parents := [parent for parent, _ in node.next_functions if parent]) == 1:
        if (node := parents[0]) is first.grad_fn:
            return True
    return False


def _trains(item: Any) -> bool:
    return isinstance(item, nn.Module) and any(p.requires_grad for p in item.parameters())


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise `Stopped` at the first line of the loss that starts too late. 0 sets no limit."""
    deadline, previous = time.perf_counter() + seconds, sys.gettrace()

    def watch(frame: Any, event: str, argument: Any) -> Any:
        is_watched = author(frame.f_code.co_filename) != MACHINERY
        if is_watched and time.perf_counter() > deadline:
            raise Stopped
        return watch if is_watched else None

    sys.settrace(watch if seconds else previous)
    try:
        yield
    finally:
        sys.settrace(previous)

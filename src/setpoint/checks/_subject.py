"""Running the loss on copies of its inputs, from the same state every time."""

import contextlib
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from setpoint.checks._place import where_defined
from setpoint.checks._state import RandomState, Snapshot, same_values
from setpoint.checks._trace import Trace
from setpoint.checks._tree import map_tensors, named_tensors

Inputs = dict[str, Tensor]


@dataclass
class Outcome:
    """What one call of the loss gave.

    Attributes:
        terms: The tensors returned, without those that are returned only for logging.
        detached: The tensors returned without a gradient beside others that have one.
        total: A weighted sum of `terms`, which is what `gradients` differentiate.
        gradients: By input. Zeros where the graph does not reach.
        connected: Whether the graph reaches a prediction.
        reuses_graph: Whether it also reaches the prediction of the call before.
        written: The inputs written to in place, and whether their values changed.
    """

    terms: dict[str, Tensor] = field(default_factory=dict)
    detached: dict[str, Tensor] = field(default_factory=dict)
    total: float = float("nan")
    gradients: dict[str, Tensor] = field(default_factory=dict)
    connected: bool = False
    reuses_graph: bool = False
    written: dict[str, bool] = field(default_factory=dict)
    returned: str = ""
    error: Exception | None = None
    failed_in_backward: bool = False

    @property
    def defect(self) -> str | None:
        """What is not finite, in words."""
        for what, tensors in (("loss", self.terms), ("gradient", self.gradients)):
            for tensor in tensors.values():
                if not tensor.isfinite().all():
                    return f"the {what} is {'NaN' if tensor.isnan().any() else 'infinite'}"
        return None

    @property
    def healthy(self) -> bool:
        return self.error is None and bool(self.terms) and self.defect is None

    @property
    def has_gradient(self) -> bool:
        return any(gradient.any() for gradient in self.gradients.values())


class _Caller(nn.Module):
    """Lets `functional_call` swap the parameters of a model that is passed to the loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class Subject:
    """A loss with its example arguments.

    Attributes:
        inputs: Every tensor among the arguments, by name.
        predictions: The names of the inputs to differentiate.
        keywords: The names of the arguments passed by keyword.
        model: The first argument, if it is a module. Its parameters are then the predictions.
    """

    def __init__(self, loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.loss, self.keywords, self.place = loss, set(kwargs), where_defined(loss)
        self._positional = _positional_names(loss, len(args))
        self._arguments = {**dict(zip(self._positional, args, strict=True)), **kwargs}
        groups = [named_tensors(item, name) for name, item in self._arguments.items()]
        first = next(iter(self._arguments.values()), None)
        self.model = first if isinstance(first, nn.Module) else None
        if self.model is not None:
            parameters = self.model.named_parameters("model")
            groups[0] = {name: tensor for name, tensor in parameters if tensor.requires_grad}
        leading = next((group for group in groups if group), {})
        self.predictions = [name for name, tensor in leading.items() if tensor.is_floating_point()]
        given = {name: tensor for group in groups for name, tensor in group.items()}
        self.trainable = {name for name, tensor in given.items() if tensor.requires_grad}
        self.inputs: Inputs = {name: tensor.detach() for name, tensor in given.items()}
        # Containers among the arguments are rebuilt for each run, so only other objects count.
        others = {n: a for n, a in self._arguments.items() if not named_tensors(a)}
        self.state = Snapshot({"self": loss, **others})
        self._last_leaf: Tensor | None = None
        self.random = RandomState({tensor.device for tensor in given.values()})

    def run(
        self,
        inputs: Inputs,
        *,
        trace: Trace | None = None,
        backward: bool = True,
        fresh: bool = True,
        also: Collection[str] = (),
        context: contextlib.AbstractContextManager[Any] | None = None,
    ) -> Outcome:
        """Call the loss, and catch what it raises.

        Args:
            inputs: Replaces the example's tensors.
            trace: Records the forward pass.
            backward: Whether to compute gradients.
            fresh: Whether to undo what earlier calls did to the loss.
            also: Further inputs, or tensors held by the loss, to differentiate.
            context: Surrounds the forward pass.
        """
        if fresh:
            self.state.restore()
        self.state.rewind_generators()
        self.random.restore()
        wanted = {*self.predictions, *also}
        leaves = {
            name: (tensor.clone() if tensor.is_inference() else tensor.detach()).requires_grad_(
                tensor.is_floating_point() and (name in wanted or name in self.trainable)
            )
            for name, tensor in inputs.items()
        }
        # Like a network's output, the copies are not leaves, so writing to them is no error.
        copies = {name: leaf.clone() for name, leaf in leaves.items()}
        versions = {name: copy._version for name, copy in copies.items()}
        outcome = Outcome()
        try:
            with context or contextlib.nullcontext():
                result = self._call(copies, trace)
            for name, copy in copies.items():
                changed = not same_values(copy.detach(), inputs[name])
                if changed or copy._version != versions[name]:
                    outcome.written[name] = changed
            total = _read_result(result, outcome, trace)
            earlier, self._last_leaf = self._last_leaf, leaves[self.predictions[0]]
            outcome.reuses_graph = not fresh and _reaches(total, earlier)
            outcome.failed_in_backward = True
            if backward:
                known = {**dict(self.state.tensors.values()), **leaves}
                _differentiate(total, {n: t for n, t in known.items() if n in wanted}, outcome)
            outcome.failed_in_backward = False
        except Exception as error:
            outcome.error = error
        return outcome

    def _call(self, inputs: Inputs, trace: Trace | None) -> Any:
        arguments = {
            name: map_tensors(lambda path, _: inputs[path], item, name)
            for name, item in self._arguments.items()
        }
        args = [arguments.pop(name) for name in self._positional]

        def call() -> Any:
            with trace or contextlib.nullcontext():
                return self.loss(*args, **arguments)

        if trace is not None:
            trace.start(inputs, self.predictions, self.state.tensors.values(), call.__code__)
        if self.model is None:
            return call()
        parameters = {name: inputs[name] for name in self.predictions if name.startswith("model.")}
        return torch.func.functional_call(_Caller(self.model), parameters, (call,))


def _read_result(result: Any, outcome: Outcome, trace: Trace | None) -> Tensor:
    outcome.returned = type(result).__name__
    tensors = named_tensors(result, "result")
    if trace is not None:
        trace.results = {name: trace.value_of(tensor) for name, tensor in tensors.items()}
    any_attached = any(tensor.requires_grad for tensor in tensors.values())
    total = torch.zeros((), dtype=torch.float64)
    for name, tensor in tensors.items():
        if any_attached and not tensor.requires_grad:
            outcome.detached[name] = tensor
            continue
        # A copy, because the loss may return a tensor that it keeps and changes.
        outcome.terms[name] = tensor.detach().clone()
        # Weights other than 1 expose a backward that ignores its incoming gradient.
        weights = torch.linspace(1.25, 1.75, tensor.numel(), dtype=torch.float64)
        total = total + (tensor.flatten().cpu().double() * weights).sum()
    outcome.total = total.item()
    return total


def _differentiate(total: Tensor, leaves: Inputs, outcome: Outcome) -> None:
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    found: Collection[Tensor | None] = [None] * len(leaves)
    if total.requires_grad:
        try:
            found = torch.autograd.grad(
                total, list(leaves.values()), retain_graph=True, allow_unused=True
            )
        except RuntimeError as error:
            if "reentrant" not in str(error):
                raise
            # Reentrant checkpointing supports nothing but a plain `backward`.
            total.backward()
            found = [leaf.grad for leaf in leaves.values()]
    outcome.connected = any(gradient is not None for gradient in found)
    for (name, leaf), gradient in zip(leaves.items(), found, strict=True):
        outcome.gradients[name] = (
            torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
        )


def _reaches(total: Tensor, leaf: Tensor | None) -> bool:
    seen, pending = set(), [total.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return any(getattr(node, "variable", total) is leaf for node in seen)


def _positional_names(loss: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(loss, "forward", loss)).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):  # Built-in functions have no signature.
        names = []
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]


def distance(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    """The relative distance between two sets of tensors; inf if they are not comparable."""
    worst = 0.0
    for name, a in first.items():
        b = second.get(name)
        if b is None or a.shape != b.shape:
            return float("inf")
        a, b = a.cpu().double(), b.cpu().double()
        if not same_values(a, b):
            ratio = (a - b).norm() / torch.maximum(a.norm(), b.norm())
            worst = max(worst, ratio.nan_to_num(float("inf"), float("inf")).item())
    return worst

"""Running the loss on copies of its inputs, from the same state every time."""

import contextlib
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from setpoint._torch import version_counter
from setpoint.checks._outcome import Inputs, Outcome, differentiate, reaches, read_result
from setpoint.checks._place import where_defined
from setpoint.checks._randomness import RandomState
from setpoint.checks._state import Snapshot
from setpoint.checks._trace import Trace
from setpoint.checks._tree import map_tensors, named_tensors, same_values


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
        watchable: Whether the loss works while a `Trace` is active.
        keywords: The names of the arguments passed by keyword.
        model: The module whose parameters are the predictions: the first argument or, for a
            penalty that takes no tensor, the model that it holds.
    """

    def __init__(self, loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.loss, self.keywords, self.place = loss, set(kwargs), where_defined(loss)
        self._positional = _positional_names(loss, len(args))
        arguments = {**dict(zip(self._positional, args, strict=True)), **kwargs}
        # A generator such as `model.parameters()` would be spent after one run.
        self._arguments = {
            n: list(a) if inspect.isgenerator(a) else a for n, a in arguments.items()
        }
        groups = {name: _dense_tensors(item, name) for name, item in self._arguments.items()}
        # Containers of tensors are rebuilt for each run, so only the other arguments hold state.
        others = {name: item for name, item in self._arguments.items() if not groups[name]}
        self.state = Snapshot({"self": loss, **others})
        first = next(iter(self._arguments.values()), None)
        models = [first] if any(groups.values()) else self.state.modules.values()
        self.model: Any = next((model for model in models if _parameters(model)), None)
        ordered = [group for group in (_parameters(self.model), *groups.values()) if group] or [{}]
        given = {name: tensor for group in ordered for name, tensor in group.items()}
        # Probes see a complex input as pairs of real numbers.
        self._complex = {name for name, tensor in given.items() if tensor.is_complex()}
        given |= {name: torch.view_as_real(given[name].resolve_conj()) for name in self._complex}
        self.predictions = [name for name in ordered[0] if given[name].is_floating_point()]
        self.trainable = {name for name, tensor in given.items() if tensor.requires_grad}
        self.inputs: Inputs = {name: tensor.detach() for name, tensor in given.items()}
        devices = {torch.get_default_device(), *(tensor.device for tensor in given.values())}
        self.random = RandomState(device for device in devices if device.type != "meta")
        self.watchable = True
        self._last_leaf: Tensor | None = None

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
        versions = {name: version_counter(copy) for name, copy in copies.items()}
        outcome = Outcome()
        try:
            with context or contextlib.nullcontext():
                result = self._call(copies, trace, outcome)
            for name, copy in copies.items():
                changed = not same_values(copy.detach(), inputs[name])
                if changed or version_counter(copy) != versions[name]:
                    outcome.written[name] = changed
            total = read_result(result, outcome, trace)
            earlier, self._last_leaf = self._last_leaf, leaves[self.predictions[0]]
            outcome.reuses_graph = not fresh and reaches(total, earlier)
            outcome.failed_in_backward = True
            if backward:
                known = {**dict(self.state.tensors.values()), **leaves}
                differentiate(total, {n: t for n, t in known.items() if n in wanted}, outcome)
            outcome.failed_in_backward = False
        except Exception as error:
            outcome.error = error
        return outcome

    def _call(self, inputs: Inputs, trace: Trace | None, outcome: Outcome) -> Any:
        inputs = inputs | {name: torch.view_as_complex(inputs[name]) for name in self._complex}
        arguments = {n: map_tensors(inputs.get, item, n) for n, item in self._arguments.items()}
        args = [arguments[name] for name in self._positional]
        kwargs = {name: arguments[name] for name in arguments if name in self.keywords}

        def call() -> Any:
            before = _by_path(arguments)
            with trace if trace and self.watchable else contextlib.nullcontext():
                result = self.loss(*args, **kwargs)
            after = _by_path(arguments)
            outcome.displaced = [name for name in before if after.get(name) is not before[name]]
            return result

        if trace is not None:
            trace.start(inputs, self.predictions, self.state.tensors.values(), call.__code__)
        if self.model is None:
            return call()
        parameters = {name: inputs[name] for name in self.predictions}
        return torch.func.functional_call(_Caller(self.model), parameters, (call,))


def _by_path(arguments: dict[str, Any]) -> Inputs:
    return {p: t for name, item in arguments.items() for p, t in named_tensors(item, name).items()}


def _dense_tensors(tree: Any, path: str) -> Inputs:
    """Sparse and nested tensors are passed on as they are, and never probed."""
    tensors = named_tensors(tree, path).items()
    return {name: t for name, t in tensors if t.layout == torch.strided and not t.is_nested}


def _parameters(model: Any) -> Inputs:
    found = model.named_parameters("model") if isinstance(model, nn.Module) else ()
    return {name: parameter for name, parameter in found if parameter.requires_grad}


def _positional_names(loss: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(loss, "forward", loss)).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):  # Built-in functions have no signature.
        names = []
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]

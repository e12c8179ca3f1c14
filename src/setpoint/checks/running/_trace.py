"""A record of the torch calls that a loss makes, and of how tensors flow between them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from setpoint._torch import view_base
from setpoint.checks.running._blame import Place, blame
from setpoint.checks.running._custom_functions import applied_arguments, functions_of, is_forward
from setpoint.checks.running._tensors import graph_nodes, map_tensors, named_tensors

HOST_READS = {"item", "tolist", "numpy", "array", "to_float", "to_int", "to_bool", "index"}
_DEVICE_READS = {"device", "is_cuda"}
_COMPARISONS = {"equal", "allclose", "is_nonzero"}
_RECORDED_WITHOUT_RESULT = {*HOST_READS, *_DEVICE_READS, *_COMPARISONS, "setitem", "repr", "format"}
# These take only a shape, dtype or device from their last tensor.
_TEMPLATED = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
# Each output of these is one of their inputs, reshaped.
_ONE_TO_ONE = {"broadcast_tensors", "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d"}
SUMS = {"add", "sub", "rsub", "stack", "cat"}
# These move or convert elements, and compute nothing.
RESHAPES = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "getitem", "expand"),
    *("t", "T", "mT", "transpose", "permute", "movedim", "contiguous", "clone", "float", "double"),
    *_TEMPLATED,
}
_LINEAR = RESHAPES | {"mul", "div", "neg", "mean", "sum"}
_ALIASES = {
    **{f"__{name}__": f"to_{name}" for name in ("float", "int", "bool")},
    **{f"__r{name}__": name for name in ("add", "mul", "pow", "matmul")},
    **{f"__i{name}__": name for name in ("add", "sub", "mul", "pow", "and", "or")},
    **dict.fromkeys(("__rdiv__", "__truediv__", "__rtruediv__", "__idiv__", "divide"), "div"),
}


class TooManyCalls(BaseException):
    """Stops a loss that loops over a large input. The loss's own `except` lets it through."""


@dataclass(eq=False)
class Value:
    """A tensor as the loss saw it, without its data.

    Attributes:
        sources: The inputs that it was computed from.
        call: The call that made it. `None` for an input, a constant or a tensor made unseen.
        name: What the user calls it, if it is an input or held by the loss.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    sources: frozenset[str] = frozenset()
    call: Call | None = None
    name: str | None = None


@dataclass(eq=False)
class Call:
    """One call of a torch function, method or property.

    Attributes:
        inputs: Its tensors, in order.
        operands: Those of `inputs` whose values it reads.
        live: Those of `operands` that carry the prediction's gradient.
        arguments: Its other arguments.
        sources: The inputs that its operands were computed from.
        device: What it returned, if it is a read of `.device`.
        in_function: Whether it ran inside a custom `autograd.Function`.
    """

    name: str
    place: Place | None
    inputs: list[Value]
    operands: list[Value]
    live: list[Value]
    arguments: dict[int | str, Any]
    in_place: bool
    in_function: bool
    sources: frozenset[str]
    device: torch.device | None = None
    outputs: list[Value] = field(default_factory=list)


class Trace(TorchFunctionMode):
    """Records calls while it is active.

    Args:
        observe: Called with each call and its result; what it returns replaces the result.
        limit: How many calls to allow before raising `TooManyCalls`.

    Attributes:
        functions: The arguments of the first use of each custom `autograd.Function`.
        results: The tensors that the loss returned.
        terms: Those of them that make up the loss.
        writes: Where each input, or a view of it, is first written to.
    """

    def __init__(
        self, observe: Callable[[Call, Any], Any] | None = None, limit: int = 30_000
    ) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.functions: dict[Any, tuple[Any, ...]] = {}
        self.results: dict[str, Value] = {}
        self.terms: list[Value] = []
        self.writes: dict[str, Place | None] = {}
        self._forwards: dict[CodeType, tuple[Any, ...]] = {}
        self._memory: dict[int | None, str] = {}
        self._observe, self._limit = observe, limit
        self._values = WeakIdKeyDictionary()
        self._predictions: frozenset[str] = frozenset()
        self._boundary: CodeType | None = None

    def start(
        self,
        inputs: dict[str, Tensor],
        predictions: Iterable[str],
        held: Iterable[tuple[str, Tensor]],
        boundary: CodeType,
    ) -> None:
        """Name the tensors that exist already. Frames outside `boundary` are not the loss's."""
        self._predictions, self._boundary = frozenset(predictions), boundary
        for name, tensor in held:
            if not torch.nn.parameter.is_lazy(tensor):
                self._remember(tensor, frozenset()).name = name
        for name, tensor in inputs.items():
            self._remember(tensor, frozenset([name])).name = name
            self._memory[_address(tensor)] = name

    def finish(self, results: dict[str, Tensor], terms: Iterable[str]) -> None:
        """Name the tensors that the loss returned."""
        self.results = {name: self.value_of(tensor) for name, tensor in results.items()}
        self.terms = [self.results[name] for name in terms]
        node_classes = set(map(type, graph_nodes(results.values()))) if self._forwards else set()
        for code, arguments in self._forwards.items():
            self.functions |= dict.fromkeys(functions_of(code, node_classes), arguments)

    def value_of(self, tensor: Tensor) -> Value:
        if (value := self._values.get(tensor)) is not None:
            return value
        if (base := view_base(tensor)) is not None and base in self._values:
            return self._remember(tensor, self._values[base].sources)
        # TorchScript, C++ extensions and the wrappers of `torch.func` compute unseen.
        is_computed = tensor.grad_fn is not None or _address(tensor) is None
        return self._remember(tensor, self._predictions if is_computed else frozenset())

    def descendants(self, call: Call) -> Iterator[Call]:
        """The later calls that read what `call` produced, directly or not."""
        reached = set(call.outputs)
        for later in self.calls[self.calls.index(call) + 1 :]:
            if reached.intersection(later.operands):
                reached.update(later.outputs)
                yield later

    @property
    def hides_result(self) -> bool:
        """Whether a result was computed unseen."""
        return any(v.call is None and v.sources and not v.name for v in self.results.values())

    @property
    def is_complete(self) -> bool:
        """Whether everything that the loss computed from its inputs was seen."""
        values = [*self.terms, *(value for call in self.calls for value in call.operands)]
        return bool(self.calls) and all(v.call or v.name or not v.sources for v in values)

    def feeding(self) -> list[Call]:
        """The calls that the loss was computed from, in order."""
        calls = {value.call for term in self.terms for value in ancestors(term)}
        return [call for call in self.calls if call in calls]

    def summands(self, *, scalars: bool = False) -> set[Value]:
        """What the loss adds up, found through sums and constant factors, or only `scalars`."""
        found, seen, pending = set(), set(), list(self.terms)
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            name, operands = (value.call.name, value.call.operands) if value.call else ("", [])
            parts = [
                v for v in operands if (v.sources if scalars else v.sources & self._predictions)
            ]
            divides = name == "div" and parts != operands[:1]
            linear = name in SUMS or (name in _LINEAR and len(parts) == 1 and not divides)
            if linear and value.requires_grad and not (scalars and any(v.shape for v in parts)):
                pending += parts
            else:
                found.add(value)
        return found

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, in_place = _name(func)
        result = func(*args, **kwargs)
        # `torch.device(...)` has the name of `tensor.device`, but takes no tensor.
        if not _holds_tensor(args if name in _RECORDED_WITHOUT_RESULT else result):
            return result
        if len(self.calls) >= self._limit:
            raise TooManyCalls
        in_place = in_place or bool(kwargs.get("inplace"))
        if args and result is args[0] and not in_place:
            # `.to(device)` does nothing on the CPU, yet its result must be told from its input.
            result = result.view_as(result)
        call = self._record(name, in_place, args, kwargs)
        if name == "device":
            call.device = result
        if in_place and args and (written := self._memory.get(_address(args[0]))):
            self.writes.setdefault(written, call.place)
        if self._observe is not None:
            result = self._observe(call, result)
        for i, tensor in enumerate(
            named_tensors(args[0] if name == "setitem" else result).values()
        ):
            own = call.operands[i].sources if name in _ONE_TO_ONE else call.sources
            call.outputs.append(self._remember(tensor, own, call))
            if in_place and (base := view_base(tensor)) is not None:
                self.value_of(base).sources |= call.sources
        return result

    def _record(self, name: str, in_place: bool, args: Any, kwargs: dict[str, Any]) -> Call:
        tensors = list(named_tensors([args, kwargs]).values())
        inputs = [self.value_of(tensor) for tensor in tensors]
        if name.endswith("_like") or name.startswith("new") or name in _DEVICE_READS:
            used = slice(1, None)
        else:
            used = slice(1 if name in _TEMPLATED else None)
        live = [
            value
            for value, tensor in zip(inputs[used], tensors[used], strict=True)
            if tensor.requires_grad and value.sources & self._predictions
        ]
        arguments: dict[Any, Any] = {
            key: item
            for key, item in (*enumerate(args), *kwargs.items())
            if not _holds_tensor(item)
        }
        place, in_function = self._inspect_stack()
        operands = inputs[used]
        sources = frozenset().union(*(value.sources for value in operands))
        call = Call(name, place, inputs, operands, live, arguments, in_place, in_function, sources)
        self.calls.append(call)
        return call

    def _inspect_stack(self) -> tuple[Place | None, bool]:
        stack, in_function = [], False
        frame: FrameType | None = sys._getframe(3)
        while frame is not None and frame.f_code is not self._boundary:
            stack.append(Place(frame.f_code.co_filename, frame.f_lineno))
            if is_forward(frame.f_code):
                in_function = True
                if frame.f_code not in self._forwards:
                    self._forwards[frame.f_code] = map_tensors(self._copy, applied_arguments(frame))
            frame = frame.f_back
        return blame(stack), in_function

    def _copy(self, _: str, tensor: Tensor) -> Tensor:
        live = tensor.requires_grad and bool(self.value_of(tensor).sources & self._predictions)
        return tensor.detach().clone().requires_grad_(live)

    def _remember(self, tensor: Tensor, sources: frozenset[str], call: Call | None = None) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, sources, call)
        self._values[tensor] = value
        return value


def ancestors(value: Value) -> set[Value]:
    """`value` and everything that it was computed from."""
    found, pending = {value}, [value]
    while pending:
        call = pending.pop().call
        fresh = [parent for parent in (call.operands if call else ()) if parent not in found]
        found.update(fresh)
        pending += fresh
    return found


def _address(item: Any) -> int | None:
    try:
        return item.untyped_storage().data_ptr()
    except (AttributeError, RuntimeError):  # A list, a sparse tensor, or one inside `torch.func`.
        return None


def _holds_tensor(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return any(map(_holds_tensor, item))
    return isinstance(item, Tensor)


@cache
def _name(func: Any) -> tuple[str, bool]:
    """One name for an operation however it is spelt, and whether this spelling is in place."""
    raw = getattr(func, "__name__", "")
    if raw in ("__get__", "__set__"):
        raw = getattr(func.__self__, "__name__", "")
    name = _ALIASES.get(raw, raw.strip("_"))
    return name, raw in (f"{name}_", f"__i{name}__", "__setitem__")

"""A record of the torch calls that a loss makes, and of how tensors flow between them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from setpoint._torch import is_in_custom_forward, node_function, view_base
from setpoint.checks.running._blame import Place, blame
from setpoint.checks.running._tensors import Inputs, named_tensors

HOST_READS = {"item", "tolist", "numpy", "array", "to_float", "to_int", "to_bool", "index"}
_DEVICE_READS = {"device", "is_cuda"}
_WITHOUT_RESULT = {*HOST_READS, *_DEVICE_READS, "setitem"}
# These take only a shape, dtype or device from their last tensor.
_TEMPLATED = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
# Each output of these is one of their inputs, reshaped.
_ONE_TO_ONE = {"broadcast_tensors", "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d"}
# These move or convert elements, and compute nothing.
RESHAPES = _TEMPLATED | {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "getitem", "expand"),
    *("t", "T", "mT", "transpose", "permute", "movedim", "contiguous", "clone", "float", "double"),
    *("long", "detach", "unbind", "split", "chunk", "narrow"),
}
_ALIASES = {
    **{f"__{name}__": f"to_{name}" for name in ("float", "int", "bool")},
    **{f"__r{name}__": name for name in ("add", "mul", "pow", "matmul")},
    **{f"__i{name}__": name for name in ("add", "sub", "mul", "pow", "and", "or")},
    **dict.fromkeys(("__truediv__", "__idiv__", "divide"), "div"),
    **dict.fromkeys(("__rdiv__", "__rtruediv__"), "reciprocal"),
}


class TooManyCalls(BaseException):
    """Stops a loss that loops over a large input. The loss's own `except` lets it through."""


@dataclass(eq=False)
class Value:
    """A tensor as the loss saw it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    sources: frozenset[str]  # The inputs that it was computed from.
    call: Call | None = None  # `None` for an input, a constant or a tensor made unseen.
    name: str | None = None  # What the user calls it, if it is an input or held by the loss.

    def history(self, through: Callable[[Call], bool] = bool) -> set[Call]:
        """The calls that it was computed by, as far back as they satisfy `through`."""
        found, pending = set(), [self]
        while pending:
            if (call := pending.pop().call) and call not in found and through(call):
                found.add(call)
                pending += call.operands
        return found

    def unshaped(self, also: Iterable[str] = ()) -> Value:
        """The value that it is a rearrangement or a part of, or that `also` made it from."""
        value, steps = self, RESHAPES.union(also)
        while value.call and value.call.name in steps and value.call.operands:
            value = (value.call.live or value.call.operands)[0]
        return value


@dataclass(eq=False)
class Call:
    """One call of a torch function, method or property."""

    name: str
    inputs: list[Value]  # Its tensors, in order.
    operands: list[Value]  # Those whose values it reads.
    live: list[Value]  # Those that carry a prediction's gradient.
    arguments: dict[int | str, Any]  # Its other arguments.
    in_place: bool
    sources: frozenset[str]
    place: Place | None
    in_function: bool  # Whether it ran inside a custom `autograd.Function`.
    device: torch.device | None = None  # What a read of `.device` returned.
    writes: str | None = None  # The input whose memory it changes.
    outputs: list[Value] = field(default_factory=list)


class Trace(TorchFunctionMode):
    """Records up to `limit` calls. What `observe(call, result)` returns replaces each result."""

    def __init__(self, observe: Callable[[Call, Any], Any] | None = None, limit: int = 10**9):
        super().__init__()
        self.calls: list[Call] = []
        self.results: dict[str, Value] = {}
        self.terms: list[Value] = []  # The results that make up the loss.
        self.custom: dict[Value, Any] = {}  # Each result of a custom function, with its class.
        self.predictions: frozenset[str] = frozenset()
        self._observe, self._limit, self._values = observe, limit, WeakIdKeyDictionary()

    def start(self, inputs: Inputs, predictions: list[str], held: Inputs, edge: CodeType) -> None:
        """Name the tensors that exist already. Frames outside `edge` are not the loss's."""
        self.predictions, self._edge = frozenset(predictions), edge
        self._inputs = {id(tensor): name for name, tensor in inputs.items()}
        for name, tensor in (*held.items(), *inputs.items()):
            self._remember(tensor, frozenset([name] * (inputs.get(name) is tensor))).name = name

    def finish(self, results: Inputs, terms: Iterable[str]) -> None:
        self.results = {name: self._value_of(tensor) for name, tensor in results.items()}
        self.terms = [self.results[name] for name in terms]

    @property
    def is_complete(self) -> bool:
        """Whether everything that the loss computed from its inputs was seen."""
        values = [*self.terms, *(value for call in self.calls for value in call.operands)]
        return bool(self.calls) and all(v.call or v.name or not v.sources for v in values)

    def reading(self, name: str) -> list[Call]:
        """The calls that depend on the input `name`."""
        return [call for call in self.calls if name in call.sources]

    def descendants(self, call: Call) -> list[Call]:
        """The later calls that read what `call` produced, directly or not."""
        found: dict[Any, None] = {call: None}
        for later in self.calls:
            found |= {later: None} if any(value.call in found for value in later.operands) else {}
        return list(found)[1:]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (name, in_place), kwargs = _name(func), kwargs or {}
        # Iterating over a tensor makes all of its rows in one call.
        rows = len(args[0]) if name == "unbind" and isinstance(args[0], Tensor) else 0
        if len(self.calls) + rows > self._limit:
            raise TooManyCalls("the loss makes too many calls")
        result = func(*args, **kwargs)
        # `torch.device(...)` has the name of `tensor.device`, but takes no tensor.
        if not _holds_tensor(args if name in _WITHOUT_RESULT else result):
            return result
        in_place = in_place or bool(kwargs.get("inplace"))
        if args and result is args[0] and not in_place:
            # `.to(device)` does nothing on the CPU, yet its result must be told from its input.
            result = result.view_as(result)
        call = self._record(name, in_place, args, kwargs)
        call.device = result if name == "device" else None
        if in_place and args and isinstance(args[0], Tensor):
            call.writes = self._inputs.get(id(args[0])) or self._inputs.get(id(view_base(args[0])))
        result = args[0] if name == "setitem" else result
        result = self._observe(call, result) if self._observe else result
        for i, tensor in enumerate(named_tensors(result).values()):
            own = call.operands[i].sources if name in _ONE_TO_ONE else call.sources
            call.outputs.append(self._remember(tensor, own, call))
            if in_place and (base := view_base(tensor)) is not None:
                self._value_of(base).sources |= call.sources
        return result

    def _record(self, name: str, in_place: bool, args: Any, kwargs: dict[str, Any]) -> Call:
        tensors = list(named_tensors([args, kwargs]).values())
        inputs = [self._value_of(tensor) for tensor in tensors]
        makes = name.endswith("_like") or name.startswith("new") or name in _DEVICE_READS
        used = slice(1, None) if makes else slice(1 if name in _TEMPLATED else None)
        read = inputs[used]
        attached = (v for v, t in zip(read, tensors[used], strict=True) if t.requires_grad)
        live = [value for value in attached if value.sources & self.predictions]
        others: Any = {k: v for k, v in (*enumerate(args), *kwargs.items()) if not _holds_tensor(v)}
        sources = frozenset().union(*(value.sources for value in read))
        stack, in_function = [], is_in_custom_forward()
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame.f_code is not self._edge:
            stack.append(Place(frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        call = Call(name, inputs, read, live, others, in_place, sources, blame(stack), in_function)
        self.calls.append(call)
        return call

    def _value_of(self, tensor: Tensor) -> Value:
        if (value := self._values.get(tensor)) is None:
            # TorchScript, C++ extensions and the wrappers of `torch.func` compute unseen.
            value = self._remember(tensor, self.predictions if tensor.grad_fn else frozenset())
        if isinstance(tensor.grad_fn, BackwardCFunction):
            # It was recorded inside `forward`, before it joined the graph.
            self.custom[value] = node_function(tensor.grad_fn)
            value.requires_grad, value.sources = True, value.sources or self.predictions
        return value

    def _remember(self, tensor: Tensor, sources: frozenset[str], call: Call | None = None) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, sources, call)
        self._values[tensor] = value
        return value


def _holds_tensor(x: Any) -> bool:
    return any(map(_holds_tensor, x)) if isinstance(x, list | tuple) else isinstance(x, Tensor)


@cache
def _name(func: Any) -> tuple[str, bool]:
    """One name for an operation however it is spelt, and whether this spelling is in place."""
    raw = getattr(func, "__name__", "")
    raw = getattr(func.__self__, "__name__", "") if raw in ("__get__", "__set__") else raw
    name = _ALIASES.get(raw, raw.strip("_"))
    return name, raw in (f"{name}_", f"__i{name}__", "__setitem__")

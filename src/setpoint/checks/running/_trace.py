"""A record of the torch calls that a loss makes, and of how tensors flow between them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from setpoint._torch import view_base
from setpoint.checks.running._blame import Place, applied_arguments, blame, functions_running
from setpoint.checks.running._tensors import Inputs, map_tensors, named_tensors

HOST_READS = {"item", "tolist", "numpy", "array", "to_float", "to_int", "to_bool", "index"}
_DEVICE_READS = {"device", "is_cuda"}
_WITHOUT_RESULT = {*HOST_READS, *_DEVICE_READS, "equal", "allclose", "setitem", "repr", "format"}
# These take only a shape, dtype or device from their last tensor.
_TEMPLATED = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
# Each output of these is one of their inputs, reshaped.
_ONE_TO_ONE = {"broadcast_tensors", "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d"}
# These move or convert elements, and compute nothing.
RESHAPES = _TEMPLATED | {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "getitem", "expand"),
    *("t", "T", "mT", "transpose", "permute", "movedim", "contiguous", "clone", "float", "double"),
}
_KEEP_PROBABILITIES = RESHAPES | {
    *("cat", "stack", "clamp", "detach", "rsub", "unbind", "split", "chunk", "narrow"),
    *("index_select", "masked_select"),
}
SUMS = {"add", "sub", "rsub", "stack", "cat"}
_LINEAR = RESHAPES | {"mul", "div", "neg", "mean", "sum"}
_ALIASES = {
    **{f"__{name}__": f"to_{name}" for name in ("float", "int", "bool")},
    **{f"__r{name}__": name for name in ("add", "mul", "pow", "matmul")},
    **{f"__i{name}__": name for name in ("add", "sub", "mul", "pow", "and", "or")},
    **dict.fromkeys(("__rdiv__", "__truediv__", "__rtruediv__", "__idiv__", "divide"), "div"),
}
_Observer = Callable[["Call", Any], Any] | None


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
    data: Any = None  # Its elements, if the trace keeps them.
    slope: Any = None  # The loss's gradient with respect to it, likewise.

    @property
    def is_unseen(self) -> bool:
        return bool(self.sources) and not self.call and not self.name

    def history(self) -> set[Call]:
        """The calls that it was computed by."""
        found, pending = set(), [self]
        while pending:
            if (call := pending.pop().call) and call not in found:
                found.add(call)
                pending += call.operands
        return found

    def source(self) -> tuple[Value, bool]:
        """What it is a rearrangement of, and whether a temperature has scaled it."""
        value, scaled = self, False
        while (step := value.call) and step.operands:
            is_scaling = step.name in ("mul", "div") and len(step.operands) == 1
            if not is_scaling and step.name not in _KEEP_PROBABILITIES:
                break
            value, scaled = step.operands[0], scaled or is_scaling
        return value, scaled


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
    in_helper: bool  # Whether its line is in a function that the loss calls.
    in_function: bool  # Whether it ran inside a custom `autograd.Function`.
    device: torch.device | None = None  # What a read of `.device` returned.
    outputs: list[Value] = field(default_factory=list)

    @property
    def axis(self) -> int | None:
        """The axis that a softmax or a reduction runs along."""
        axis = self.arguments.get("dim", self.arguments.get(2 if "norm" in self.name else 1))
        axis = 1 if self.name == "cross_entropy" else axis
        return axis % max(1, len(self.operands[0].shape)) if isinstance(axis, int) else None


class Trace(TorchFunctionMode):
    """Records up to `limit` calls. What `observe(call, result)` returns replaces each result."""

    def __init__(self, observe: _Observer = None, limit: int = 30_000, keep: Iterable[str] = ()):
        super().__init__()
        self.calls: list[Call] = []
        self.forwards: dict[CodeType, tuple[Any, ...]] = {}  # What each custom function was given.
        self.results: dict[str, Value] = {}
        self.terms: list[Value] = []  # The results that make up the loss.
        self.writes: dict[str, Place | None] = {}  # Where each input is first written to.
        self._kept = frozenset(keep)  # What is computed from these inputs keeps its elements.
        self._observe, self._limit, self._values = observe, limit, WeakIdKeyDictionary()

    def start(self, inputs: Inputs, predictions: list[str], held: Inputs, edge: CodeType) -> None:
        """Name the tensors that exist already. Frames outside `edge` are not the loss's."""
        self._predictions, self._edge = frozenset(predictions), edge
        self._memory = {_address(tensor): name for name, tensor in inputs.items()}
        for name, tensor in (*held.items(), *inputs.items()):
            if not torch.nn.parameter.is_lazy(tensor):
                self._remember(tensor, frozenset([name] * (inputs.get(name) is tensor))).name = name

    def finish(self, results: Inputs, terms: Iterable[str]) -> None:
        self.results = {name: self._value_of(tensor) for name, tensor in results.items()}
        self.terms = [self.results[name] for name in terms]

    @property
    def is_complete(self) -> bool:
        """Whether everything that the loss computed from its inputs was seen."""
        values = [*self.terms, *(value for call in self.calls for value in call.operands)]
        return bool(self.calls) and not any(value.is_unseen for value in values)

    def reading(self, name: str) -> list[Call]:
        """The calls that depend on the input `name`."""
        return [call for call in self.calls if name in call.sources]

    def compared(self, name: str) -> list[float]:
        """The numbers that the elements of the input `name` are compared with."""
        tests = (c for c in self.calls if c.name in ("eq", "ne", "gt", "ge", "lt", "le"))
        found = (c.arguments.get(1) for c in tests if c.operands[0].source()[0].name == name)
        return [number for number in found if isinstance(number, int | float)]

    def is_grouped(self, name: str) -> bool:
        """Whether the elements of the input `name` are compared with each other."""
        own = (call for call in self.calls if call.sources == {name})
        return any(call.name in ("eq", "ne") and call.operands[1:] for call in own)

    def descendants(self, call: Call) -> Iterator[Call]:
        """The later calls that read what `call` produced, directly or not."""
        reached = set(call.outputs)
        for later in self.calls[self.calls.index(call) + 1 :]:
            if reached.intersection(later.operands):
                reached.update(later.outputs)
                yield later

    def summands(self, *, scalars: bool = False) -> set[Value]:
        """What the loss adds up, found through sums and constant factors, or only of `scalars`."""
        parts: dict[Value, list[Value]] = {}
        pending, predictions = list(self.terms), self._predictions
        while pending:
            if (value := pending.pop()) not in parts:
                name, operands = (value.call.name, value.call.operands) if value.call else ("", [])
                data = [v for v in operands if v.sources & (v.sources if scalars else predictions)]
                is_first = name != "div" or data == operands[:1]
                scales = name in _LINEAR and len(data) == 1 and is_first
                is_whole = not value.requires_grad or (scalars and any(v.shape for v in data))
                parts[value] = data if (scales or name in SUMS) and not is_whole else []
                pending += parts[value]
        return {value for value, inner in parts.items() if not inner}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (name, in_place), kwargs = _name(func), kwargs or {}
        result = func(*args, **kwargs)
        # `torch.device(...)` has the name of `tensor.device`, but takes no tensor.
        if not _holds_tensor(args if name in _WITHOUT_RESULT else result):
            return result
        if len(self.calls) >= self._limit:
            raise TooManyCalls("the loss makes too many calls")
        in_place = in_place or bool(kwargs.get("inplace"))
        if args and result is args[0] and not in_place:
            # `.to(device)` does nothing on the CPU, yet its result must be told from its input.
            result = result.view_as(result)
        call = self._record(name, in_place, args, kwargs)
        call.device = result if name == "device" else None
        if in_place and args and (written := self._memory.get(_address(args[0]))):
            self.writes.setdefault(written, call.place)
        result = self._observe(call, result) if self._observe else result
        made = named_tensors(args[0] if name == "setitem" else result)
        for i, tensor in enumerate(made.values()):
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
        read, live = inputs[used], [self._value_of(t) for t in tensors[used] if self._is_live(t)]
        others: Any = {k: v for k, v in (*enumerate(args), *kwargs.items()) if not _holds_tensor(v)}
        sources = frozenset().union(*(value.sources for value in read))
        stack = self._inspect_stack()
        self.calls.append(Call(name, inputs, read, live, others, in_place, sources, *stack))
        return self.calls[-1]

    def _inspect_stack(self) -> tuple[Place | None, bool, bool]:
        stack, in_function = [], False
        frame: FrameType | None = sys._getframe(3)
        while frame is not None and frame.f_code is not self._edge:
            stack.append(Place(frame.f_code.co_filename, frame.f_lineno))
            if functions_running(frame.f_code):
                in_function = True
                if frame.f_code not in self.forwards:
                    self.forwards[frame.f_code] = map_tensors(self._copy, applied_arguments(frame))
            frame = frame.f_back
        return blame(stack), blame(stack) != blame(stack[::-1]), in_function

    def _is_live(self, tensor: Tensor) -> bool:
        return tensor.requires_grad and bool(self._value_of(tensor).sources & self._predictions)

    def _copy(self, _: str, tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(self._is_live(tensor))

    def _value_of(self, tensor: Tensor) -> Value:
        if (value := self._values.get(tensor)) is not None:
            return value
        if (base := view_base(tensor)) is not None and base in self._values:
            return self._remember(tensor, self._values[base].sources)
        # TorchScript, C++ extensions and the wrappers of `torch.func` compute unseen.
        is_computed = tensor.grad_fn is not None or _address(tensor) is None
        return self._remember(tensor, self._predictions if is_computed else frozenset())

    def _remember(self, tensor: Tensor, sources: frozenset[str], call: Call | None = None) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, sources, call)
        self._values[tensor] = value
        if sources & self._kept and _address(tensor) is not None:
            value.data = tensor.detach().clone() if call else tensor.detach()
            if call and tensor.grad_fn:
                tensor.register_hook(partial(setattr, value, "slope"))
        return value


def _address(item: Any) -> int | None:
    try:
        return item.untyped_storage().data_ptr()
    except (AttributeError, RuntimeError):  # A list, a sparse tensor, or one inside `torch.func`.
        return None


def _holds_tensor(x: Any) -> bool:
    return any(map(_holds_tensor, x)) if isinstance(x, list | tuple) else isinstance(x, Tensor)


@cache
def _name(func: Any) -> tuple[str, bool]:
    """One name for an operation however it is spelt, and whether this spelling is in place."""
    raw = getattr(func, "__name__", "")
    raw = getattr(func.__self__, "__name__", "") if raw in ("__get__", "__set__") else raw
    name = _ALIASES.get(raw, raw.strip("_"))
    return name, raw in (f"{name}_", f"__i{name}__", "__setitem__")

"""The base of the loss modules, which take their arguments from their function."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from inspect import Parameter, Signature, signature
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from setpoint.losses._core.arguments import NotATensorError, check_reduction, check_weight

_MAY_BE_TENSORS = ("weight", "class_weight", "intrinsics", "data_range", "scale_weights")


class Loss(nn.Module):
    """Holds a function's options as attributes. Tensors among them become buffers.

    `class HuberLoss(Loss, function=huber_loss)` is built with the function's arguments, less its
    inputs and `mask`. `pooled=True` rules out `"sum"`.
    """

    function: Callable[..., Tensor]
    pooled = False
    _input_count: int
    _signature: Signature
    _option_names: tuple[str, ...] = ()

    def __init_subclass__(cls, function: Any = None, pooled: bool = False) -> None:
        super().__init_subclass__()
        # torch.compile allows eight variants of each code object, so losses that inherited one
        # `forward` would use up each other's allowance.
        if "forward" not in vars(cls) and isinstance(cls.forward, FunctionType):
            _give_own_copy(cls, "forward")
        if function is None:
            return
        cls.function, cls.pooled = staticmethod(function), pooled
        arguments = signature(function).parameters.values()
        inputs = [x for x in arguments if x.default is x.empty and x.kind is not x.KEYWORD_ONLY]
        others = [x for x in arguments if x not in inputs]
        cls._input_count = len(inputs)
        cls._signature = Signature([x for x in others if x.name != "mask"])
        # The rest is for `help`, the checker and configuration parsers.
        cls.__doc__ = cls.__doc__ or f"`{function.__name__}` as a module."
        overrides = [x.replace(kind=x.KEYWORD_ONLY, default=None) for x in others]
        _show(vars(cls)["forward"], [*inputs, *overrides])
        _show(_give_own_copy(cls, "__init__"), cls._signature.parameters.values())

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        given = self._signature.bind(*args, **kwargs)
        given.apply_defaults()
        # Each function checks its options before its inputs, so a call with none checks them now.
        with suppress(NotATensorError):
            self.function(*[None] * self._input_count, **given.arguments)
        self._hold(**{name: _as_held(name, value) for name, value in given.arguments.items()})

    def forward(self, *inputs: Any, **given: Any) -> Tensor:
        """Compute the loss. An option given here replaces the module's own, unless it is None."""
        return self.function(*inputs, **self._options(given))

    def extra_repr(self) -> str:
        shown = {
            name: f"<tensor {tuple(value.shape)}>" if isinstance(value, Tensor) else repr(value)
            for name, value in self._options({}).items()
            if value is not None
        }
        return ", ".join(f"{name}={text}" for name, text in shown.items())

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Follow a model's `.to(device)`, but keep the buffers out of half precision."""
        buffers = dict(self.named_buffers(recurse=False))
        super()._apply(fn, *args, **kwargs)
        for name, before in buffers.items():
            after = getattr(self, name)
            if after.dtype != before.dtype and after.dtype.itemsize < 4:
                setattr(self, name, before.to(after.device))
        return self

    def _hold(self, **options: Any) -> None:
        check_weight(options.get("weight"))
        check_reduction(options.get("reduction", "mean"), self.pooled)
        for name in sorted(options, key=lambda name: name not in ("weight", "reduction")):
            value = options[name]
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)
            self._option_names += (name,)

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self._option_names}
        for name, value in given.items():
            if value is not None:
                options[name] = value
        return options


def _as_held(name: str, value: Any) -> Any:
    if name == "class_weight" and value is not None and not isinstance(value, Tensor):
        return torch.tensor([float(x) for x in value], dtype=torch.float32)
    return value.item() if hasattr(value, "item") and name not in _MAY_BE_TENSORS else value


def _give_own_copy(cls: type, name: str) -> Any:
    method = getattr(cls, name)
    code = method.__code__.replace(co_name=f"{cls.__name__}_{name}")
    copy = FunctionType(code, method.__globals__, name, method.__defaults__, method.__closure__)
    for attribute in ("__doc__", "__kwdefaults__", "__annotations__"):
        setattr(copy, attribute, getattr(method, attribute))
    vars(copy).update(vars(method))
    setattr(cls, name, copy)
    return copy


def _show(method: Any, parameters: Iterable[Parameter]) -> None:
    """Let the signature of `method` have `parameters` in place of its `*args` and `**kwargs`."""
    own = signature(method).parameters.values()
    named = {x.name: x for x in own if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    added = [x for x in parameters if x.name not in named]
    method.__signature__ = Signature([*named.values(), *added])

"""Recognising a custom `autograd.Function` by the frame of its `forward`.

`Function.apply` has no Python frame to look for, since newer versions of torch run it in C++.
"""

import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch.autograd.function import Function, FunctionCtx

from setpoint._torch import node_class


def _subclasses(base: type[Function]) -> Iterator[type[Function]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _running(code: CodeType) -> list[type[Function]]:
    """The functions whose `forward` is `code`."""
    return [
        function
        for function in _subclasses(Function)
        if getattr(inspect.unwrap(function.forward), "__code__", None) == code
    ]


@lru_cache(maxsize=4096)
def is_forward(code: CodeType) -> bool:
    return bool(_running(code))


def functions_of(code: CodeType, node_classes: set[type]) -> list[type[Function]]:
    """The functions that ran `code`. Subclasses can share it, and then the graph tells which."""
    functions = _running(code)
    return [f for f in functions if len(functions) == 1 or node_class(f) in node_classes]


def applied_arguments(frame: FrameType) -> tuple[Any, ...]:
    """What `apply` was given, read from the frame of `forward`."""
    code, values = frame.f_code, frame.f_locals
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    arguments += values.get(inspect.getargs(code).varargs or "", ())
    if arguments and isinstance(ctx := arguments[0], FunctionCtx):
        # `backward` returns no gradient for an argument that was left at its default.
        return tuple(arguments[1 : 1 + len(ctx.needs_input_grad)])  # type: ignore[attr-defined]
    return tuple(arguments)

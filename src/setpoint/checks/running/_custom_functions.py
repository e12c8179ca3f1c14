"""Recognising a custom `autograd.Function` by the frame of its `forward`.

`Function.apply` has no Python frame to look for, since newer versions of torch run it in C++.
"""

import inspect
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch.autograd.function import Function, FunctionCtx


def subclasses_running(code: CodeType, base: Any = Function) -> list[Any]:
    """The functions whose `forward` is `code`. Subclasses can share it."""
    own = [base] * (getattr(inspect.unwrap(base.forward), "__code__", None) == code)
    return own + [f for kind in base.__subclasses__() for f in subclasses_running(code, kind)]


functions_running = lru_cache(maxsize=4096)(subclasses_running)


def applied_arguments(frame: FrameType) -> tuple[Any, ...]:
    """What `apply` was given, read from the frame of `forward`."""
    code, values = frame.f_code, frame.f_locals
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    arguments += values.get(inspect.getargs(code).varargs or "", ())
    if arguments and isinstance(ctx := arguments[0], FunctionCtx):
        # `backward` returns no gradient for an argument that was left at its default.
        return tuple(arguments[1 : 1 + len(ctx.needs_input_grad)])  # type: ignore[attr-defined]
    return tuple(arguments)

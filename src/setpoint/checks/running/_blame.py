"""Reading frames: the line to blame, and the custom `autograd.Function` that is running."""

import dis
import inspect
import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import Function, FunctionCtx

_CHECKER, _SETPOINT = (f"{folder}{os.sep}" for folder in Path(__file__).parents[1:3])
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen")

USER, PACKAGE, MACHINERY = range(3)


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


@cache
def author(file: str) -> int:
    """Whether `file` is the user's, an installed package's, or torch's and Python's own."""
    if file.startswith((_CHECKER, _TORCH)):
        return MACHINERY
    if file.startswith(_SETPOINT) or "site-packages" in file or "dist-packages" in file:
        return PACKAGE
    return MACHINERY if file.startswith(_STANDARD) else USER


def blame(stack: Iterable[Place]) -> Place | None:
    """The innermost line of the user's in `stack` (innermost first), or else of a package's."""
    places = (place for place in stack if author(place.file) != MACHINERY)
    return min(places, key=lambda place: author(place.file), default=None)


def where_raised(error: BaseException) -> Place | None:
    frames = traceback.walk_tb(error.__traceback__)
    return blame(reversed([Place(frame.f_code.co_filename, line) for frame, line in frames]))


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` produced `error`, rather than a failing operation."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return bool(last and last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"])


def where_defined(loss: Any) -> Place | None:
    """The first line of a function, a module's `forward` or an object's `__call__`."""
    loss = getattr(loss, "func", loss)
    function = loss if inspect.isroutine(loss) else getattr(loss, "forward", loss.__call__)
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return None
    # A decorated function starts at its first decorator.
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    headers = (i for i, line in enumerate(lines) if line.lstrip().startswith("def "))
    below = next(headers, 0) if lines and code.co_name != "<lambda>" else 0
    return blame([Place(code.co_filename, code.co_firstlineno + below)])


def subclasses_running(code: CodeType, base: Any = Function) -> list[Any]:
    """The functions whose `forward` is `code`. Subclasses can share it."""
    # `Function.apply` has no Python frame to look for, since newer versions of torch run it in C++.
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

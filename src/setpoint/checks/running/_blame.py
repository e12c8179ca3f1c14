"""Which line of the user's code is responsible."""

import inspect
import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

_CHECKER, _SETPOINT = (f"{folder}{os.sep}" for folder in Path(__file__).parents[1:3])
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen")

USER, PACKAGE, MACHINERY = range(3)


class Place(NamedTuple):
    file: str
    line: int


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


def is_refusal(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` produced `error`, rather than a failing operation."""
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return isinstance(error, AssertionError) or "raise" in line.split()


def where_defined(loss: Any) -> Place | None:
    """The first line of a function, a module's `forward` or an object's `__call__`."""
    loss = getattr(loss, "func", loss)
    function = loss if inspect.isroutine(loss) else getattr(loss, "forward", loss.__call__)
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return None
    is_decorated = linecache.getline(code.co_filename, code.co_firstlineno).lstrip()[:1] == "@"
    return blame([Place(code.co_filename, code.co_firstlineno + is_decorated)])

"""Finding the losses that the command line names."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from setpoint.checks._report import describe
from setpoint.checks.running._blame import USER, author


class UsageError(Exception):
    """The command cannot get as far as checking."""


@contextlib.contextmanager
def failing_as(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UsageError(f"{what}: {describe(error)}. {remedy}") from error


def load_losses(references: list[str], options: dict[str, Any], seed: int) -> list[Any]:
    """Each class is built with `options`, from the same seed, so that equal ones start equal."""
    found = [_find(reference) for reference in references]
    if options and not any(isinstance(loss, type) for loss in found):
        raise UsageError(f"--init is for a class, and {references[0]} is not one. Use --keyword")
    losses = []
    for loss in found:
        torch.manual_seed(seed)
        with failing_as("cannot build the loss", "Give its arguments with --init NAME=VALUE"):
            losses.append(loss(**options) if isinstance(loss, type) else loss)
    return losses


def _find(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise UsageError(f"{reference!r} is not of the form file.py:name or package.module:name")
    with failing_as(f"cannot import {source}", "Name a file or a module that Python can import"):
        loss = _import(source)
    for part in name.split("."):
        if not hasattr(loss, part):
            raise UsageError(f"{source} has no {name!r}")
        loss = getattr(loss, part)
    if not callable(loss):
        raise UsageError(f"{name} is a {type(loss).__name__}, not a function or a module")
    return loss


def _import(source: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).resolve(strict=True)
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    _forget_namesakes(root)
    sys.path[:0] = [str(root)]
    # A script in a package may still import its neighbours by their bare names.
    sys.path.append(str(path.parent))
    if root != path.parent:
        name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if Path((module := importlib.import_module(name)).__file__ or "").resolve() != path:
            raise ImportError(f"the name {name} is taken by {module.__file__}")
        return module
    # A name of its own, so that a file called `types.py` replaces nothing.
    spec = importlib.util.spec_from_file_location(f"_checked_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if Path.cwd() in path.parent.parents:
        # Relative imports also work in a folder that has no `__init__.py`.
        module.__package__ = ".".join(path.parent.relative_to(Path.cwd()).parts)
        module.__spec__ = None
    spec.loader.exec_module(module)
    return module


def _forget_namesakes(root: Path) -> None:
    """Two checkouts have modules of the same names, and each loss must get its own."""
    for name, module in list(sys.modules.items()):
        top, file = root / name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        if not file or author(file) != USER:
            continue
        is_own = Path(file) == top.with_suffix(".py") or top in Path(file).parents
        if not is_own and (top.with_suffix(".py").exists() or (top / "__init__.py").exists()):
            del sys.modules[name]

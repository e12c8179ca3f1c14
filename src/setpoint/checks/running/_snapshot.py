"""Saving and restoring everything that a call of the loss can change."""

import contextlib
import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from setpoint._torch import module_registries, version_counter
from setpoint.checks.running._blame import MACHINERY, PACKAGE, USER, author
from setpoint.checks.running._tensors import named_tensors, same_values

_LARGE = 100_000

# Puts one piece of state back, and says whether it had changed.
Undo = Callable[[], bool]


class Snapshot:
    """The state that a loss can reach: attributes, closures, globals, and the tensors in them.

    A deep copy would miss closures and globals, and fails on a loss that holds a lock or a file.

    Attributes:
        tensors: Each reachable tensor with its name, by `id`.
        modules: Each reachable module, by name.
        holds_device: Whether the loss was told a device, which its user would set to the GPU.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        self.modules: dict[str, nn.Module] = {}
        self.holds_device = False
        self._undo: list[tuple[str, Undo]] = []
        self._large: list[tuple[Tensor, int | None, Undo]] = []
        self._lists: list[tuple[str, list[Any], int]] = []
        self._generators: list[Callable[[], object]] = []
        self._packages: set[str] = set()
        self._roots = {id(getattr(root, "__self__", root)) for root in roots.values()}
        seen: dict[int, Any] = {}
        queue = deque(roots.items())
        while queue:
            name, item = queue.popleft()
            if id(item) not in seen:
                seen[id(item)] = item
                # Proxies and the like may refuse to be inspected, which is no reason to stop.
                with contextlib.suppress(Exception):
                    queue.extend(self._save(name, item))

    def rewind_generators(self) -> None:
        """Put back the random generators that the loss owns."""
        for rewind in self._generators:
            rewind()

    def holding_graph(self) -> list[str]:
        """The lists that have gained a tensor with a graph on each of the last two calls."""
        return [
            name
            for name, items, length in self._lists
            if sum(t.grad_fn is not None for t in named_tensors(items[length:]).values()) > 1
            and len(items) > length + 1
        ]

    def restore(self, *, thorough: bool = False) -> list[str]:
        """Put everything back, and return the names of what had changed.

        Large tensors are compared only if their version moved, unless `thorough`.
        """
        self.rewind_generators()
        for tensor, version, undo in self._large:
            if thorough or version is None or version_counter(tensor) != version:
                undo()
        return [name for name, undo in self._undo if undo()]

    def _save(self, name: str, item: Any) -> Iterator[tuple[str, Any]]:
        """Remember `item` itself, and yield what it holds."""
        if isinstance(item, Tensor):
            self._save_tensor(name, item)
            yield f"{name}.grad", item.grad if item.is_leaf else None
        elif isinstance(item, torch.device | str):
            self.holds_device |= str(item).partition(":")[0] in ("cpu", "cuda")
        elif isinstance(item, torch.Generator):
            self._generators.append(functools.partial(item.set_state, item.get_state()))
        elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            self._generators.append(functools.partial(item.setstate, item.getstate()))
        elif _package_of(type(item)) == "numpy":
            self._save_numpy(name, item)
        elif isinstance(item, dict | list | set | deque | tuple):
            if not isinstance(item, tuple):
                self._undo.append((name, _undo_container(item)))
            if isinstance(item, list):
                self._lists.append((name, item, len(item)))
            if len(item) < _LARGE:
                pairs = item.items() if isinstance(item, dict) else enumerate(item)
                yield from ((f"{name}[{key!r}]", value) for key, value in pairs)
        elif isinstance(item, MethodType):
            yield from (("self", item.__self__), (name, item.__func__))
        elif isinstance(item, functools.partial):
            yield from ((name, item.func), (f"{name}.args", item.args), *item.keywords.items())
        elif isinstance(item, FunctionType):
            yield from self._save_function(item)
        elif isinstance(item, type):
            if _author_of(item) == USER:
                yield from ((name, base) for base in item.__bases__)
                for key, value in vars(item).items():
                    if key == "__call__" or not key.startswith("__"):
                        self._undo.append((f"{item.__name__}.{key}", _undo_attribute(item, key)))
                        yield f"{item.__name__}.{key}", getattr(value, "__func__", value)
        elif self._is_part_of_loss(item):
            yield name, type(item)
            namespaces = [vars(item)]
            if isinstance(item, nn.Module):
                self.modules[name] = item
                namespaces = [*module_registries(item), *namespaces]
            for namespace in namespaces:
                for key, value in namespace.items():
                    # Restoring the namespace would do, but could not name what changed.
                    if isinstance(value, Tensor | int | float):
                        self._undo.append((f"{name}.{key}", _undo_key(namespace, key)))
                    yield f"{name}.{key}", value
            yield name, vars(item)

    def _is_part_of_loss(self, item: Any) -> bool:
        """Loggers, trainers and the like belong to others, and may be in use by other threads."""
        if not hasattr(item, "__dict__") or isinstance(item, ModuleType):
            return False
        if isinstance(item, LazyModuleMixin) and item.has_uninitialized_params():  # type: ignore[misc]
            return False  # Its first call cannot be undone, and half undoing it would break it.
        package, kind = _package_of(type(item)), _author_of(type(item))
        if isinstance(item, nn.Module | SimpleNamespace) or id(item) in self._roots:
            self._packages.update([package] * (kind == PACKAGE))
            return True
        return kind == USER or package in self._packages

    def _save_numpy(self, name: str, item: Any) -> None:
        if hasattr(item, "bit_generator"):
            bits = item.bit_generator
            self._generators.append(functools.partial(setattr, bits, "state", bits.state))
        elif hasattr(item, "set_state"):
            self._generators.append(functools.partial(item.set_state, item.get_state()))
        elif getattr(item, "ndim", 0) and item.flags.writeable and item.dtype.kind in "fib":
            self._save_tensor(name, torch.from_numpy(item))

    def _save_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        yield function.__name__, getattr(function, "__wrapped__", None)
        if author(code.co_filename) == MACHINERY:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != CellType():
                self._undo.append((name, _undo_attribute(cell, "cell_contents")))
                yield name, cell.cell_contents
        if author(code.co_filename) == USER:
            yield f"{function.__name__}.__defaults__", function.__defaults__
            yield f"{function.__name__}.__kwdefaults__", function.__kwdefaults__
            yield function.__name__, vars(function)
            for name in sorted(_names_in(code) & function.__globals__.keys()):
                self._undo.append((name, _undo_key(function.__globals__, name)))
                yield name, function.__globals__[name]

    def _save_tensor(self, name: str, tensor: Tensor) -> None:
        self.tensors[id(tensor)] = name, tensor
        if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_meta:
            return
        if tensor.is_inference():
            return
        data, values, was_leaf = tensor.data, tensor.detach().clone(), tensor.is_leaf
        requires_grad, grad = tensor.requires_grad, tensor.grad if was_leaf else None

        def undo() -> bool:
            if was_leaf:
                if not tensor.is_leaf:
                    with contextlib.suppress(RuntimeError):  # A view cannot be detached in place.
                        tensor.detach_()
                if tensor.is_leaf:
                    tensor.requires_grad_(requires_grad).grad = grad
            if same_values(tensor.detach(), values):
                return False
            tensor.data = data.copy_(values)
            return True

        if tensor.numel() < _LARGE:
            self._undo.append((name, undo))
        else:
            self._large.append((tensor, version_counter(tensor), undo))


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _author_of(kind: type) -> int:
    if _package_of(kind) in sys.stdlib_module_names:
        return MACHINERY
    return author(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _undo_container(container: Any) -> Undo:
    is_dict = isinstance(container, dict)
    saved = dict(container) if is_dict else list(container)

    def undo() -> bool:
        now, then = (container.values(), saved.values()) if is_dict else (container, saved)  # type: ignore[union-attr]
        if len(now) == len(then) and all(a is b for a, b in zip(now, then, strict=True)):
            return False
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(saved)
        return True

    return undo


def _undo_slot(read: Callable[[], Any], write: Callable[[Any], None]) -> Undo:
    saved = read()

    def undo() -> bool:
        changed = read() is not saved
        if changed:
            write(saved)
        return changed

    return undo


def _undo_attribute(owner: Any, key: str) -> Undo:
    # `vars` gives a class's descriptors themselves, where `getattr` would bind them anew.
    read = (
        (lambda: vars(owner).get(key)) if isinstance(owner, type) else lambda: getattr(owner, key)
    )
    return _undo_slot(read, functools.partial(setattr, owner, key))


def _undo_key(namespace: dict[str, Any], key: str) -> Undo:
    return _undo_slot(lambda: namespace.get(key), functools.partial(namespace.__setitem__, key))

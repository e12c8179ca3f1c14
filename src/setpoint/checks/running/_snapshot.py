"""Saving and restoring everything that a call of the loss can change."""

import contextlib
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from setpoint._torch import module_registries, version_counter
from setpoint.checks.running._blame import MACHINERY, PACKAGE, USER, author
from setpoint.checks.running._tensors import named_tensors, same_values

_LARGE = 100_000


class Snapshot:
    """The state that a loss can reach: attributes, closures, globals, and the tensors in them.

    A deep copy would miss closures and globals, and fails on a loss that holds a lock or a file.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self.tensors: dict[int, tuple[str, Tensor]] = {}  # With their names, by `id`.
        self.modules: dict[str, nn.Module] = {}
        self.rewinds: list[Callable[[], object]] = []  # Each puts back a random generator.
        self.holds_device = False  # If so, its user would set that to the GPU.
        self._undo: list[tuple[str, Callable[[], bool]]] = []  # Each says if there was a change.
        self._lists: list[tuple[str, list[Any], int]] = []
        self._packages: set[str] = set()
        self._thorough = False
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

    def holding_graph(self) -> Iterator[str]:
        """The lists that have gained a tensor with a graph on each of the last two calls."""
        for name, items, length in self._lists:
            graphs = sum(t.grad_fn is not None for t in named_tensors(items[length:]).values())
            if min(graphs, len(items) - length) > 1:
                yield name

    def restore(self, *, thorough: bool = False) -> list[str]:
        """Put everything back, and name what had changed. `thorough` compares large tensors too."""
        self._thorough = thorough
        for rewind in self.rewinds:
            rewind()
        return [name for name, undo in self._undo if undo()]

    def _save(self, name: str, item: Any) -> Iterator[tuple[str, Any]]:
        """Remember `item` itself, and yield what it holds."""
        if isinstance(item, Tensor):
            self._save_tensor(name, item)
            yield f"{name}.grad", item.grad if item.is_leaf else None
        elif isinstance(item, torch.device | str):
            self.holds_device |= str(item).partition(":")[0] in ("cpu", "cuda")
        elif isinstance(item, random.Random):
            self.rewinds.append(partial(item.setstate, item.getstate()))
        elif isinstance(item, torch.Generator) or _package_of(type(item)) == "numpy":
            self._save_array_or_generator(name, item)
        elif isinstance(item, dict | list | set | deque | tuple):
            if not isinstance(item, tuple):
                self._undo.append((name, _undo_container(item)))
            if isinstance(item, list):
                self._lists.append((name, item, len(item)))
            pairs = item.items() if isinstance(item, dict) else enumerate(item)
            yield from ((f"{name}[{key!r}]", v) for key, v in (pairs if len(item) < _LARGE else ()))
        elif isinstance(item, MethodType):
            yield from (("self", item.__self__), (name, item.__func__))
        elif isinstance(item, partial):
            yield from ((name, item.func), (f"{name}.args", item.args), *item.keywords.items())
        elif isinstance(item, FunctionType):
            yield from self._save_function(item)
        elif isinstance(item, type):
            for key, value in vars(item).items() if _author_of(item) == USER else ():
                if key == "__call__" or not key.startswith("__"):
                    # `vars` gives a class's descriptors themselves, which `getattr` would bind.
                    path, read = f"{item.__name__}.{key}", partial(vars(item).get, key)
                    self._save_slot(path, read, partial(setattr, item, key))
                    yield path, getattr(value, "__func__", value)
        elif self._is_part_of_loss(item):
            yield from ((name, kind) for kind in type(item).__mro__)
            if isinstance(item, nn.Module):
                self.modules[name] = item
            registries = module_registries(item) if isinstance(item, nn.Module) else []
            for namespace in (*registries, vars(item)):
                for key, value in namespace.items():
                    # Restoring the namespace would do, but could not name what changed.
                    if isinstance(value, Tensor | int | float):
                        self._save_key(f"{name}.{key}", namespace, key)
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

    def _save_array_or_generator(self, name: str, item: Any) -> None:
        if bits := getattr(item, "bit_generator", None):
            self.rewinds.append(partial(setattr, bits, "state", bits.state))
        elif hasattr(item, "set_state"):
            self.rewinds.append(partial(item.set_state, item.get_state()))
        elif item.ndim and item.flags.writeable and item.dtype.kind in "fib":
            self._save_tensor(name, torch.from_numpy(item))

    def _save_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code, own = function.__code__, function.__name__
        yield own, getattr(function, "__wrapped__", None)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if author(code.co_filename) != MACHINERY and cell != CellType():
                read, write = (partial(f, cell, "cell_contents") for f in (getattr, setattr))
                self._save_slot(name, read, write)
                yield name, cell.cell_contents
        if author(code.co_filename) == USER:
            yield f"{own}.defaults", (function.__defaults__, function.__kwdefaults__)
            yield own, vars(function)
            for name in sorted(_names_in(code) & function.__globals__.keys()):
                self._save_key(name, function.__globals__, name)
                yield name, function.__globals__[name]

    def _save_key(self, name: str, namespace: dict[str, Any], key: str) -> None:
        self._save_slot(name, partial(namespace.get, key), partial(namespace.__setitem__, key))

    def _save_slot(self, name: str, read: Callable[..., Any], write: Callable[..., Any]) -> None:
        saved = read()

        def undo() -> bool:
            if changed := read() is not saved:
                write(saved)
            return changed

        self._undo.append((name, undo))

    def _save_tensor(self, name: str, tensor: Tensor) -> None:
        self.tensors[id(tensor)] = name, tensor
        is_dense = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
        if not is_dense or tensor.is_meta or tensor.is_inference():
            return
        data, values, was_leaf = tensor.data, tensor.detach().clone(), tensor.is_leaf
        requires_grad, grad = tensor.requires_grad, tensor.grad if was_leaf else None
        version = version_counter(tensor) if tensor.numel() >= _LARGE else None

        def undo() -> bool:
            if was_leaf:
                with contextlib.suppress(RuntimeError):  # A view cannot be detached in place.
                    leaf = tensor if tensor.is_leaf else tensor.detach_()
                    leaf.requires_grad_(requires_grad).grad = grad
            untouched = version is not None and version == version_counter(tensor)
            if (untouched and not self._thorough) or same_values(tensor.detach(), values):
                return False
            tensor.data = data.copy_(values)
            return True

        self._undo.append((name, undo))


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _author_of(kind: type) -> int:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return MACHINERY if _package_of(kind) in sys.stdlib_module_names else author(file)


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _undo_container(container: Any) -> Callable[[], bool]:
    saved: Any = dict(container) if isinstance(container, dict) else list(container)

    def undo() -> bool:
        items = (c.values() if isinstance(c, dict) else c for c in (container, saved))
        now, then = ([*map(id, each)] for each in items)
        if now != then:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(saved)
        return now != then

    return undo


class RandomState:
    """The global random generators of torch, Python and NumPy."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = [device for device in devices if device.type not in ("cpu", "meta")]
        self._states = self._read()

    def _read(self) -> list[Any]:
        accelerators = [torch.get_device_module(d).get_rng_state(d) for d in self._devices]
        return [random.getstate(), np.random.get_state(), torch.get_rng_state(), *accelerators]

    def advanced(self) -> bool:
        (python, numpy, *tensors), (old_python, old_numpy, *old) = self._read(), self._states
        same = (python, numpy[1][0], numpy[2:]) == (old_python, old_numpy[1][0], old_numpy[2:])
        return not (same and all(map(torch.equal, tensors, old)))

    def restore(self) -> None:
        python, numpy, cpu, *accelerators = self._states
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for device, state in zip(self._devices, accelerators, strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

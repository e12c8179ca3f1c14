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

from setpoint._torch import version_counter
from setpoint.checks.running._blame import MACHINERY, PACKAGE, USER, author
from setpoint.checks.running._tensors import Inputs, same_values

_LARGE = 100_000


class Snapshot:
    """The state that a loss can reach: attributes, closures, globals, and the tensors in them.

    The checker feeds the loss NaN, which must not stay behind in a running mean. A deep copy would
    miss closures and globals, and fails on a loss that holds a lock or a file.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self.tensors: Inputs = {}
        self.modules: dict[str, nn.Module] = {}
        self.holds_device = False  # If so, its user would set that to the GPU.
        self._rewinds: list[Callable[[], object]] = []  # Each puts back a random generator.
        self._undos: list[Callable[[], object]] = []
        self._thorough = False
        kinds = (type(getattr(root, "__self__", root)) for root in roots.values())
        self._packages = {_package_of(kind) for kind in kinds if _author_of(kind) == PACKAGE}
        seen: dict[int, Any] = {}
        queue = deque(roots.items())
        while queue:
            name, item = queue.popleft()
            if id(item) not in seen:
                seen[id(item)] = item
                # Proxies and the like may refuse to be inspected, which is no reason to stop.
                with contextlib.suppress(Exception):
                    queue.extend(self._save(name, item))

    def restore(self, *, thorough: bool = False) -> None:
        """Put everything back. `thorough` also compares large tensors that seem untouched."""
        self._thorough = thorough
        for undo in (*self._rewinds, *self._undos):
            undo()

    def rewind(self) -> None:
        """Put back only the random generators that the loss holds."""
        for rewind in self._rewinds:
            rewind()

    def _save(self, name: str, item: Any) -> Iterator[tuple[str, Any]]:
        """Remember `item` itself, and yield what it holds."""
        if isinstance(item, Tensor):
            self._save_tensor(name, item)
            yield f"{name}.grad", item.grad if item.is_leaf else None
        elif isinstance(item, torch.device | str):
            self.holds_device |= str(item).partition(":")[0] in ("cpu", "cuda")
        elif isinstance(item, random.Random):
            self._rewinds.append(partial(item.setstate, item.getstate()))
        elif isinstance(item, torch.Generator) or _package_of(type(item)) == "numpy":
            self._save_array_or_generator(name, item)
        elif isinstance(item, dict | list | set | deque | tuple):
            if not isinstance(item, tuple):
                self._undos.append(_undo_container(item))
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
                    self._save_slot(partial(vars(item).get, key), partial(setattr, item, key))
                    yield f"{item.__name__}.{key}", getattr(value, "__func__", value)
        elif self._is_part_of_loss(item):
            if isinstance(item, nn.Module):
                self.modules[name] = item
                yield from ((f"{name}.{key}", child) for key, child in item.named_children())
            yield from ((name, kind) for kind in type(item).__mro__)
            yield from ((f"{name}.{key}", value) for key, value in vars(item).items())
            yield name, vars(item)

    def _is_part_of_loss(self, item: Any) -> bool:
        """Loggers, trainers and the like belong to others, and may be in use by other threads."""
        if not hasattr(item, "__dict__") or isinstance(item, ModuleType):
            return False
        if isinstance(item, LazyModuleMixin) and item.has_uninitialized_params():  # type: ignore[misc]
            return False  # Its first call cannot be undone, and half undoing it would break it.
        package, kind = _package_of(type(item)), _author_of(type(item))
        if isinstance(item, nn.Module | SimpleNamespace):
            self._packages.update([package] * (kind == PACKAGE))
            return True
        return kind == USER or package in self._packages

    def _save_array_or_generator(self, name: str, item: Any) -> None:
        if bits := getattr(item, "bit_generator", None):
            self._rewinds.append(partial(setattr, bits, "state", bits.state))
        elif hasattr(item, "set_state"):
            self._rewinds.append(partial(item.set_state, item.get_state()))
        elif item.ndim and item.flags.writeable and item.dtype.kind in "fib":
            self._save_tensor(name, torch.from_numpy(item))

    def _save_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code, own, scope = function.__code__, function.__name__, function.__globals__
        yield own, getattr(function, "__wrapped__", None)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if author(code.co_filename) != MACHINERY and cell != CellType():
                self._save_slot(*(partial(f, cell, "cell_contents") for f in (getattr, setattr)))
                yield name, cell.cell_contents
        if author(code.co_filename) == USER:
            yield f"{own}.defaults", (function.__defaults__, function.__kwdefaults__)
            yield own, vars(function)
            for name in sorted(_names_in(code) & scope.keys()):
                self._save_slot(partial(scope.get, name), partial(scope.__setitem__, name))
                yield name, scope[name]

    def _save_slot(self, read: Callable[..., Any], write: Callable[..., Any]) -> None:
        saved = read()
        self._undos.append(lambda: read() is saved or write(saved))

    def _save_tensor(self, name: str, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            return
        self.tensors[name] = tensor
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_inference():
            return
        data, values, was_leaf = tensor.data, tensor.detach().clone(), tensor.is_leaf
        requires_grad, grad = tensor.requires_grad, tensor.grad if was_leaf else None
        version = version_counter(tensor) if tensor.numel() >= _LARGE else None

        def undo() -> None:
            if was_leaf:
                with contextlib.suppress(RuntimeError):  # A view cannot be detached in place.
                    leaf = tensor if tensor.is_leaf else tensor.detach_()
                    leaf.requires_grad_(requires_grad).grad = grad
            untouched = version is not None and version == version_counter(tensor)
            if (self._thorough or not untouched) and not same_values(tensor.detach(), values):
                tensor.data = data.copy_(values)

        self._undos.append(undo)


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _author_of(kind: type) -> int:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return MACHINERY if _package_of(kind) in sys.stdlib_module_names else author(file)


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _undo_container(container: Any) -> Callable[[], None]:
    saved: Any = dict(container) if isinstance(container, dict) else list(container)

    def undo() -> None:
        items = (c.values() if isinstance(c, dict) else c for c in (container, saved))
        now, then = ([*map(id, each)] for each in items)
        if now != then:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(saved)

    return undo


class RandomState:
    """The global random generators of torch, Python and NumPy."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = [device for device in devices if device.type not in ("cpu", "meta")]
        self._host: Any = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._states = [torch.get_device_module(d).get_rng_state(d) for d in self._devices]

    def restore(self) -> None:
        python, numpy, cpu = self._host
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for device, state in zip(self._devices, self._states, strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

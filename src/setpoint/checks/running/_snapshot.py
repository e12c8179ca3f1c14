"""Saving and restoring everything that a call of the loss can change."""

import contextlib
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from setpoint.checks.running._blame import MACHINERY, PACKAGE, USER, author
from setpoint.checks.running._tensors import Inputs, same_values

_LONG = 100_000  # A longer container holds data, and is not searched.


class Snapshot:
    """The random state, and what a loss can reach: attributes, closures, globals and tensors.

    The checker feeds the loss NaN, which must not stay behind in a running mean. A deep copy would
    miss closures and globals, and fails on a loss that holds a lock or a file.
    """

    def __init__(self, roots: dict[str, Any], inputs: Iterable[Tensor]) -> None:
        self.tensors: Inputs = {}
        self.modules: dict[str, nn.Module] = {}
        self.holds_device = False  # If so, its user would set that to the GPU.
        self._undos: list[Callable[[], object]] = []
        self._rewinds: list[Callable[[], object]] = []  # Each puts back a random generator.
        kinds = (type(getattr(root, "__self__", root)) for root in roots.values())
        self._packages = {_package_of(kind) for kind in kinds if _author_of(kind) == PACKAGE}
        seen: dict[int, Any] = {}
        queue = deque([*roots.items(), ("", (random, np.random, torch.default_generator))])
        while queue:
            name, item = queue.popleft()
            if id(item) not in seen:
                seen[id(item)] = item
                # Proxies and the like may refuse to be inspected, which is no reason to stop.
                with contextlib.suppress(Exception):
                    queue.extend(self._save(name, item))
        for device in {torch.get_default_device(), *(tensor.device for tensor in inputs)}:
            if device.type not in ("cpu", "meta") and (gpu := torch.get_device_module(device)):
                self._rewinds.append(partial(gpu.set_rng_state, gpu.get_rng_state(device), device))

    def restore(self, *, generators_only: bool = False) -> None:
        for undo in self._rewinds if generators_only else (*self._rewinds, *self._undos):
            undo()

    def _save(self, name: str, item: Any) -> Iterator[tuple[str, Any]]:
        """Remember `item` itself, and yield what it holds."""
        if isinstance(item, Tensor) and not nn.parameter.is_lazy(item):
            self.tensors[name] = item
            self._undos.append(_undo_tensor(item))
            yield f"{name}.grad", item.grad if item.is_leaf else None
        elif isinstance(item, np.ndarray) and item.flags.writeable:
            self._undos.append(partial(np.copyto, item, item.copy()))
        elif isinstance(item, torch.device | str):
            self.holds_device |= str(item).partition(":")[0] in ("cpu", "cuda")
        elif item is random or isinstance(item, random.Random):
            self._rewinds.append(partial(item.setstate, item.getstate()))
        elif item is np.random or isinstance(item, torch.Generator | np.random.RandomState):
            self._rewinds.append(partial(item.set_state, item.get_state()))  # type: ignore[arg-type]
        elif isinstance(item, np.random.Generator):
            self._rewinds.append(partial(setattr, bits := item.bit_generator, "state", bits.state))
        elif isinstance(item, dict | list | set | deque | tuple):
            self._undos += [] if isinstance(item, tuple) else [_undo_container(item)]
            pairs = item.items() if isinstance(item, dict) else enumerate(item)
            yield from ((f"{name}[{key!r}]", v) for key, v in (pairs if len(item) < _LONG else ()))
        elif isinstance(item, MethodType):
            yield from (("self", item.__self__), (name, item.__func__))
        elif isinstance(item, partial):
            yield from ((name, item.func), (f"{name}.args", item.args), *item.keywords.items())
        elif isinstance(item, FunctionType):
            yield from self._save_function(item)
        elif isinstance(item, type):
            for key, value in vars(item).items() if _author_of(item) == USER else ():
                if key == "__call__" or not key.startswith("__"):
                    self._save_slot(partial(vars(item).get, key), partial(setattr, item, key))
                    yield f"{item.__name__}.{key}", getattr(value, "__func__", value)
        elif self._is_part_of_loss(item):
            if isinstance(item, nn.Module):
                self.modules[name] = item
                yield from ((f"{name}.{key}", child) for key, child in item.named_children())
            yield from ((f"{name}.{key}", value) for key, value in vars(item).items())
            yield from ((name, part) for part in (vars(item), *type(item).__mro__))

    def _is_part_of_loss(self, item: Any) -> bool:
        """Loggers, trainers and the like belong to others, and may be in use by other threads."""
        package, kind = _package_of(type(item)), _author_of(type(item))
        if isinstance(item, nn.Module):
            self._packages.update([package] * (kind == PACKAGE))
            # The first call of a lazy module cannot be undone, and half undoing it would break it.
            return not any(map(nn.parameter.is_lazy, item.parameters(recurse=False)))
        return isinstance(item, SimpleNamespace) or kind == USER or package in self._packages

    def _save_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        codes, own, scope = [function.__code__], function.__name__, function.__globals__
        yield own, getattr(function, "__wrapped__", None)
        if author(codes[0].co_filename) == USER:
            yield own, (function.__defaults__, function.__kwdefaults__, vars(function))
            for code in codes:  # It grows by the lambdas and comprehensions inside.
                codes += [inner for inner in code.co_consts if isinstance(inner, type(code))]
                for name in (name for name in code.co_names if name in scope):
                    self._save_slot(partial(scope.get, name), partial(scope.__setitem__, name))
                    yield name, scope[name]
        if author(codes[0].co_filename) != MACHINERY:
            for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
                self._save_slot(*(partial(f, cell, "cell_contents") for f in (getattr, setattr)))
                yield name, cell.cell_contents

    def _save_slot(self, read: Callable[..., Any], write: Callable[..., Any]) -> None:
        """It is written only if the loss itself has assigned to it."""
        saved = read()
        self._undos.append(lambda: read() is saved or write(saved))


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _author_of(kind: type) -> int:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return MACHINERY if _package_of(kind) in sys.stdlib_module_names else author(file)


def _undo_tensor(tensor: Tensor) -> Callable[[], None]:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_inference():
        return lambda: None
    data, values, was_leaf = tensor.data, tensor.detach().clone(), tensor.is_leaf
    requires_grad, grad = tensor.requires_grad, tensor.grad if was_leaf else None

    def undo() -> None:
        if was_leaf:
            with contextlib.suppress(RuntimeError):  # A view cannot be detached in place.
                leaf = tensor if tensor.is_leaf else tensor.detach_()
                leaf.requires_grad_(requires_grad).grad = grad
        if not same_values(tensor.detach(), values):
            tensor.data = data.copy_(values)

    return undo


def _undo_container(container: Any) -> Callable[[], None]:
    saved: Any = dict(container) if isinstance(container, dict) else list(container)

    def undo() -> None:
        items = (c.values() if isinstance(c, dict) else c for c in (container, saved))
        now, then = ([*map(id, each)] for each in items)
        if now != then:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(saved)

    return undo

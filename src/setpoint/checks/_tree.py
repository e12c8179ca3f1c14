"""Tensors inside nested lists, tuples, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[str, Tensor], Any], tree: Any, path: str = "") -> Any:
    """Rebuild `tree` with `function(path, tensor)` in place of each tensor."""
    if isinstance(tree, Tensor):
        return function(path, tree)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        fields = zip(tree._fields, tree, strict=True)
        return type(tree)(*(map_tensors(function, item, f"{path}.{key}") for key, item in fields))
    if isinstance(tree, list | tuple):
        return type(tree)([map_tensors(function, x, f"{path}[{i}]") for i, x in enumerate(tree)])
    if isinstance(tree, Mapping):
        mapping: Any = copy.copy(tree) if hasattr(tree, "__setitem__") else {}
        for key, item in tree.items():
            mapping[key] = map_tensors(function, item, f"{path}[{key!r}]")
        return mapping
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            item = map_tensors(function, getattr(tree, field.name), f"{path}.{field.name}")
            object.__setattr__(record, field.name, item)
        return record
    return tree


def named_tensors(tree: Any, path: str = "") -> dict[str, Tensor]:
    """Every tensor in `tree`, keyed by the expression that reaches it."""
    found: dict[str, Tensor] = {}
    map_tensors(found.setdefault, tree, path)
    return found

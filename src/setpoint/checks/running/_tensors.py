"""Finding and comparing tensors inside nested lists, tuples, mappings and plain objects."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Tensor]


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
    if not (attributes := _attributes(tree)):
        return tree
    record = copy.copy(tree)
    for key in attributes:
        item = map_tensors(function, getattr(tree, key), f"{path}.{key}")
        object.__setattr__(record, key, item)
    return record


def _attributes(item: Any) -> list[str]:
    """A dataclass's fields, or the tensors held directly by an object such as a distribution."""
    if callable(item):
        return []
    if dataclasses.is_dataclass(item):
        return [field.name for field in dataclasses.fields(item)]
    held = getattr(item, "__dict__", {})
    return [key for key, value in held.items() if isinstance(value, Tensor)]


def same_values(first: Tensor, second: Tensor) -> bool:
    """`torch.equal`, with NaN equal to NaN."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)


def is_finite(tree: Any) -> bool:
    tensors = named_tensors(tree).values()
    reals = (t for t in tensors if t.is_floating_point() and t.numel() and not t.is_sparse)
    # The extremes carry any NaN or inf, and take one pass without a temporary.
    return all(math.isfinite(extreme) for real in reals for extreme in real.detach().aminmax())


def graph_nodes(tensors: Iterable[Tensor]) -> set[Any]:
    """Every autograd node that a backward from `tensors` would reach."""
    seen, pending = set(), [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return seen


def graph_leaves(tensors: Iterable[Tensor]) -> set[int]:
    """The `id` of each leaf that a backward from `tensors` would reach."""
    return {id(node.variable) for node in graph_nodes(tensors) if hasattr(node, "variable")}


def norm(tensors: Inputs) -> float:
    return math.hypot(*(float(tensor.float().norm()) for tensor in tensors.values()))


def exact(tensor: Tensor) -> Tensor:
    """In float64, and so on the CPU: MPS and some XPUs have no such type."""
    return tensor.cpu().double()


def distance(first: Inputs, second: Inputs) -> float:
    """The relative distance between two sets of tensors; inf if they are not comparable."""
    worst = 0.0
    for name, a in first.items():
        b = second.get(name)
        if b is None or a.shape != b.shape:
            return math.inf
        if not same_values(a, b):
            # A model's gradient is too large to copy in float64.
            a, b = (t.float() if t.numel() > 1e6 else exact(t) for t in (a, b))
            ratio = float((a - b).norm() / torch.maximum(a.norm(), b.norm()).clamp(min=1e-30))
            worst = max(worst, ratio if math.isfinite(ratio) else math.inf)
    return worst


def named_tensors(tree: Any, path: str = "") -> dict[str, Tensor]:
    """Every tensor in `tree`, keyed by the expression that reaches it."""
    found: dict[str, Tensor] = {}
    map_tensors(found.setdefault, tree, path)
    return found

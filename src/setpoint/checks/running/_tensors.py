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
    # A dataclass, or an object that holds tensors directly, such as a distribution.
    keys = [key for key, item in getattr(tree, "__dict__", {}).items() if isinstance(item, Tensor)]
    keys = [f.name for f in dataclasses.fields(tree)] if dataclasses.is_dataclass(tree) else keys
    if callable(tree) or not keys:
        return tree
    record = copy.copy(tree)
    for key in keys:
        object.__setattr__(record, key, map_tensors(function, getattr(tree, key), f"{path}.{key}"))
    return record


def named_tensors(tree: Any, path: str = "") -> Inputs:
    """Every tensor in `tree`, keyed by the expression that reaches it."""
    found: Inputs = {}
    map_tensors(found.setdefault, tree, path)
    return found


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


def graph_leaves(tensors: Iterable[Tensor]) -> set[int]:
    """The `id` of each leaf that a backward from `tensors` would reach."""
    seen: set[Any] = set()
    pending = [tensor.grad_fn for tensor in tensors]
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def exact(tensor: Tensor) -> Tensor:
    """In float64, and so on the CPU. A model's gradient is too large for that."""
    return tensor.cpu().double() if tensor.numel() < 1e6 else tensor.cpu().float()


def norm(tensors: Inputs) -> float:
    return math.hypot(*(float(exact(tensor).norm()) for tensor in tensors.values()))


def distance(first: Inputs, second: Inputs, floor: float = 0) -> float:
    """The largest distance of two namesakes, over the larger norm or `floor`. It is never NaN."""
    worst = 0.0
    for name, a in first.items():
        if (b := second.get(name)) is None or a.shape != b.shape:
            return math.inf
        if not same_values(a, b):
            a, b = exact(a), exact(b)
            ratio = float((a - b).norm()) / max(float(a.norm()), float(b.norm()), floor, 1e-30)
            worst = max(worst, ratio if math.isfinite(ratio) else math.inf)
    return worst

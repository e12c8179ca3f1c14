"""The value and the gradient that one call of the loss gave."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from setpoint.checks._dtypes import exact
from setpoint.checks._trace import Trace
from setpoint.checks._tree import graph_nodes, is_finite, named_tensors, same_values

Inputs = dict[str, Tensor]


@dataclass
class Outcome:
    """What one call of the loss gave.

    Attributes:
        terms: The tensors returned, without those that are returned only for logging.
        detached: The tensors returned without a gradient beside others that have one.
        total: A weighted sum of `terms`, which is what `gradients` differentiate.
        gradients: By input. Zeros where the graph does not reach.
        connected: Whether the graph reaches a prediction.
        reuses_graph: Whether it also reaches the prediction of the call before.
        written: The inputs written to in place, and whether their values changed.
        displaced: The inputs that were removed from their list or dict, or replaced in it.
    """

    terms: dict[str, Tensor] = field(default_factory=dict)
    detached: dict[str, Tensor] = field(default_factory=dict)
    total: float = float("nan")
    gradients: dict[str, Tensor] = field(default_factory=dict)
    connected: bool = False
    reuses_graph: bool = False
    written: dict[str, bool] = field(default_factory=dict)
    displaced: list[str] = field(default_factory=list)
    returned: str = ""
    error: Exception | None = None
    failed_in_backward: bool = False

    @cached_property
    def defect(self) -> str | None:
        """What is not finite, in words."""
        for what, tensors in (("loss", self.terms), ("gradient", self.gradients)):
            for tensor in tensors.values():
                if not is_finite(tensor):
                    return f"the {what} is {'NaN' if tensor.isnan().any() else 'infinite'}"
        return None

    @property
    def healthy(self) -> bool:
        return self.error is None and bool(self.terms) and self.defect is None

    @property
    def has_gradient(self) -> bool:
        return any(gradient.any() for gradient in self.gradients.values())


def read_result(result: Any, outcome: Outcome, trace: Trace | None) -> Tensor:
    outcome.returned = type(result).__name__
    tensors = named_tensors(result, "result")
    if trace is not None:
        trace.finish(tensors)
    any_attached = any(tensor.requires_grad for tensor in tensors.values())
    total = torch.zeros((), dtype=torch.float64, device="cpu")
    for name, tensor in tensors.items():
        if any_attached and not tensor.requires_grad:
            outcome.detached[name] = tensor
            continue
        # A copy, because the loss may return a tensor that it keeps and changes.
        outcome.terms[name] = tensor.detach().clone()
        # Weights other than 1 expose a backward that ignores its incoming gradient.
        weights = torch.linspace(1.25, 1.75, tensor.numel(), dtype=torch.float64, device="cpu")
        total = total + (exact(tensor.flatten()) * weights).sum()
    outcome.total = total.item()
    return total


def differentiate(total: Tensor, leaves: Inputs, outcome: Outcome) -> None:
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    found: Collection[Tensor | None] = [None] * len(leaves)
    if total.requires_grad:
        try:
            found = torch.autograd.grad(
                total, list(leaves.values()), retain_graph=True, allow_unused=True
            )
        except RuntimeError as error:
            if "reentrant" not in str(error):
                raise
            # Reentrant checkpointing supports nothing but a plain `backward`.
            total.backward()
            found = [leaf.grad for leaf in leaves.values()]
    outcome.connected = any(gradient is not None for gradient in found)
    for (name, leaf), gradient in zip(leaves.items(), found, strict=True):
        outcome.gradients[name] = (
            torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
        )


def reaches(total: Tensor, leaf: Tensor | None) -> bool:
    return any(getattr(node, "variable", total) is leaf for node in graph_nodes([total]))


def distance(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    """The relative distance between two sets of tensors; inf if they are not comparable."""
    worst = 0.0
    for name, a in first.items():
        b = second.get(name)
        if b is None or a.shape != b.shape:
            return float("inf")
        a, b = exact(a), exact(b)
        if not same_values(a, b):
            ratio = (a - b).norm() / torch.maximum(a.norm(), b.norm())
            worst = max(worst, ratio.nan_to_num(float("inf"), float("inf")).item())
    return worst

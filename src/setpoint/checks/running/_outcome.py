"""The value and the gradient that one call of the loss gave."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from setpoint.checks.running._tensors import Inputs, exact, graph_nodes, is_finite


@dataclass
class Outcome:
    """What one call of the loss gave.

    Attributes:
        terms: The tensors returned, without those that are only logged.
        total: A weighted sum of `terms`, which is what `gradients` differentiate.
        gradients: By input. Zeros where the graph does not reach.
        connected: The inputs that the graph reaches.
        leaves: The `id` of each leaf of the graph.
        reuses_graph: Whether the graph reaches the prediction of the call before.
        written: The inputs written to in place, and whether their values changed.
        displaced: The inputs that were removed from their list or dict, or replaced in it.
    """

    terms: Inputs = field(default_factory=dict)
    total: float = float("nan")
    gradients: Inputs = field(default_factory=dict)
    connected: set[str] = field(default_factory=set)
    leaves: set[int] = field(default_factory=set)
    reuses_graph: bool = False
    written: dict[str, bool] = field(default_factory=dict)
    displaced: list[str] = field(default_factory=list)
    returned: type = object
    error: BaseException | None = None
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

    @property
    def value(self) -> float:
        return sum(float(exact(term).mean()) for term in self.terms.values())

    def add_up(self, terms: Inputs) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device="cpu")
        for name, tensor in terms.items():
            # A copy, because the loss may return a tensor that it keeps and changes.
            self.terms[name] = tensor.detach().clone()
            # Weights other than 1 expose a backward that ignores its incoming gradient.
            weights = torch.linspace(1.25, 1.75, tensor.numel(), dtype=torch.float64, device="cpu")
            total = total + (exact(tensor.flatten()) * weights).sum()
        return total

    def differentiate(self, total: Tensor, leaves: Inputs) -> None:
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
        for (name, leaf), gradient in zip(leaves.items(), found, strict=True):
            self.connected.update([name] * (gradient is not None))
            self.gradients[name] = (
                torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
            )


def slope(total: Tensor, leaves: Inputs, direction: Inputs) -> Tensor:
    """The derivative of `total` along `direction`, with a graph for the second derivative."""
    wanted, one = [leaves[name] for name in direction], torch.ones_like(total, requires_grad=True)
    found = torch.autograd.grad(total, wanted, one, create_graph=True, materialize_grads=True)
    if any(node.name().endswith("::Error") for node in graph_nodes(found)):
        raise NotImplementedError("`once_differentiable` refuses a second derivative")
    products = (exact((g * d).sum()) for g, d in zip(found, direction.values(), strict=True))
    return sum(products, 0 * one)

"""What one call of the loss gave: the results that are trained on, and their gradient."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from setpoint.checks.running._tensors import Inputs, exact, graph_leaves, is_finite


@dataclass
class Outcome:
    terms: Inputs = field(default_factory=dict)  # The results, less those that are only logged.
    total: float = float("nan")  # A weighted sum of `terms`, which is what is differentiated.
    gradients: Inputs = field(default_factory=dict)  # Zeros where the graph does not reach.
    connected: set[str] = field(default_factory=set)  # The inputs that it does reach.
    leaves: set[int] = field(default_factory=set)  # The `id` of each of its leaves.
    reuses_graph: bool = False  # Whether it reaches a prediction of the call before.
    written: dict[str, bool] = field(default_factory=dict)  # In place; True if values changed.
    displaced: list[str] = field(default_factory=list)  # Inputs taken out of their container.
    returned: type = object
    error: BaseException | None = None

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
        for tensor in terms.values():
            # Weights other than 1 expose a backward that ignores its incoming gradient.
            weights = torch.linspace(1.25, 1.75, tensor.numel(), dtype=torch.float64, device="cpu")
            total = total + (exact(tensor.flatten()) * weights).sum()
        # Copies, because the loss may return a tensor that it keeps and changes.
        self.terms = {name: tensor.detach().clone() for name, tensor in terms.items()}
        return total

    def differentiate(self, total: Tensor, leaves: Inputs) -> None:
        leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        wanted = list(leaves.values())
        found: Any = [None] * len(wanted)
        try:
            if total.requires_grad:
                found = torch.autograd.grad(total, wanted, retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            if "reentrant" not in str(error):
                raise
            total.backward()  # Reentrant checkpointing supports nothing else.
            found = [leaf.grad for leaf in wanted]
        for (name, leaf), slope in zip(leaves.items(), found, strict=True):
            if slope is not None:
                self.connected.add(name)
            self.gradients[name] = torch.zeros_like(leaf) if slope is None else slope.to_dense()


def key_words(name: str) -> set[str]:
    """`result['total_loss']` has `total` and `loss`."""
    return set(re.findall("[a-z]+", name.lower().removeprefix("result")))


def is_total(name: str) -> bool:
    return set() < key_words(name) <= {"loss", "total"}


def _depth(name: str) -> int:
    return len(re.findall(r"\[.*?\]|\.\w+", name))


def choose_terms(results: Inputs, predictions: Iterable[Tensor]) -> tuple[list[str], list[str]]:
    """The results that make up the loss, and those of them that could also be metrics."""
    attached = [name for name, tensor in results.items() if tensor.requires_grad]
    if len(attached) < 2:
        return attached or list(results), []
    # Beside a loss, a tensor with several axes is an output or a map.
    names = [name for name in attached if results[name].ndim < 2] or attached
    top = [name for name in names if _depth(name) == min(map(_depth, names))]
    named = [name for name in top if is_total(name)][:1]
    named = named or [name for name in top if "loss" in key_words(name)]
    sure, unsure, wanted = named or top[:1], [], set(map(id, predictions))
    for name in top:
        if name not in sure and results[name].shape == results[sure[0]].shape:
            reached = graph_leaves(results[other] for other in sure)
            if (graph_leaves([results[name]]) - reached) & wanted:
                sure = [*sure, name]
            elif not named:
                unsure.append(name)
    return sure + unsure, unsure

"""The extra passes that the user has asked for: `Share`'s, `GradNorm`'s and `gradients()`'s.

Unlike a goal's, they also run custom Functions and recompute checkpoints.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from setpoint import _torch
from setpoint.objective.measure._backward import (
    Graph,
    WeightedSum,
    backward,
    joint_norm,
    leading_to,
    norm,
    upstream,
    without_autocast,
)
from setpoint.objective.measure._count_sketch import sketch
from setpoint.objective.measure._division_guard import call_guarded, is_division
from setpoint.objective.measure._nodes import (
    Edge,
    Node,
    call,
    edge_of,
    is_freed,
    is_repeatable_kind,
    original_of,
)

T = TypeVar("T")


class ExtraPasses:
    """Measures gradients at `tensors`. Building it refuses a graph that this would damage."""

    def __init__(self, tensors: list[Tensor], losses: list[Tensor], step: int) -> None:
        self._step = step
        self._at_parameters = all(isinstance(x, nn.Parameter) for x in tensors)
        # Mixed precision, DDP and ZeRO-3 hand out copies of a model's outputs, which a loss that
        # was computed inside the model does not depend on.
        self._ends = {original_of(x): x for x in tensors}
        nodes = {node for node, _ in self._ends}
        roots = [edge_of(loss) for loss in losses]
        # Among several nodes, one may lie behind another.
        graph = upstream(roots, stop_at=nodes if len(nodes) == 1 else ())
        self._path = leading_to(self._ends, graph)
        _refuse_hidden([*roots, *(x for inputs in graph.values() for x in inputs)], self._ends)
        _refuse_unsafe(self._path)

    def measure(self, losses: WeightedSum) -> Tensor | None:
        """The norm of the gradient of `losses`, then its sketch at parameters; None for none."""
        with without_autocast(losses[0][0].device):
            return _as_in_backward(lambda: self._summarise(losses))

    def gradients(self, loss: Tensor, weights: Tensor) -> dict[Edge, Tensor]:
        """The gradient of `(weights * loss).sum()` at each tensor it reaches, dense and real."""

        def call_node(node: Node, received: Sequence[Tensor | None]) -> list[Tensor | None]:
            is_guarded = loss.ndim and is_division(node)  # as in a vector goal's real pass
            return (call_guarded if is_guarded else _call_any)(node, received)

        def run() -> dict[Edge, Tensor]:
            found = backward([(loss, weights)], self._path, self._ends, call_node)
            return {edge: _as_real(gradient) for edge, gradient in found}

        with without_autocast(loss.device):
            return _as_in_backward(run)

    def _summarise(self, losses: WeightedSum) -> Tensor | None:
        gradients = dict(backward(losses, self._path, self._ends, _call_any))
        if not gradients:
            return None
        device = losses[0][0].device
        size = joint_norm([norm(x) for x in gradients.values()]).to(device).unsqueeze(0)
        if not self._at_parameters:
            return size
        # A sketch needs each part in its place.
        parts = [
            _as_real(gradients[edge] if edge in gradients else torch.zeros_like(x)).to(device)
            for edge, x in self._ends.items()
        ]
        return torch.cat([size, sketch(parts, self._step)])


def _as_real(gradient: Tensor) -> Tensor:
    dense = gradient.to_dense()
    return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense


def _call_any(node: Node, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    if not isinstance(node, BackwardCFunction) or is_repeatable_kind(node):
        return call(node, gradients)
    filled = [
        torch.zeros(like.shape, dtype=like.dtype, device=like.device) if x is None else x
        for x, like in zip(gradients, _torch.gradient_metadata(node), strict=True)
    ]
    # A reentrant checkpoint would add to `.grad`. Within `autograd.grad` it refuses to run.
    return _as_in_backward(lambda: call(node, filled), accumulating=False)


def _as_in_backward(function: Callable[[], T], accumulating: bool = True) -> T:
    """Call `function` from within a backward pass of the engine's, over a graph of its own.

    There a checkpoint is recomputed once for all that it saved, and compiled code frees nothing.
    """
    results = []
    with torch.enable_grad():
        leaf = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        root = leaf.clone()
    root.register_hook(lambda _: results.append(function()))
    if accumulating:
        root.backward(retain_graph=True)
    else:
        torch.autograd.grad(root, leaf, retain_graph=True)
    return results.pop()


def _refuse_hidden(reached: list[Edge], ends: dict[Edge, Tensor]) -> None:
    compiled = {node for node, _ in ends if _torch.is_compiled_node(node)}
    if compiled and any(edge[0] in compiled and edge not in ends for edge in reached):
        raise RuntimeError(
            "`at` and a term come out of the same torch.compile region, which hides any "
            "gradient between them. Compile only the model, compute the terms outside it, and "
            "pass all of the outputs that they use as `at`."
        )


def _refuse_unsafe(path: Graph) -> None:
    for node in path:
        # With donation on, whether a second pass works depends on which kind of pass came first.
        if _torch.is_compiled_node(node) and _torch.may_donate_buffers(node):
            raise RuntimeError(
                "The gradient at `at` passes through torch.compile code, which cannot be relied "
                "on to run backward twice. Pass the compiled model's output as `at` and compute "
                "the terms outside it, or set torch._functorch.config.donated_buffer = False "
                "before compiling."
            )
        if any(map(is_freed, _torch.saved_tensors(node) or ())):
            raise RuntimeError(
                "The gradient at `at` needs parameters that FSDP or ZeRO-3 has freed until the "
                "real backward pass. Pass the sharded model's output as `at`."
            )

"""Looks at the autograd graph between the terms and `at`, before an extra pass runs over it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Edge = tuple[Any, int]  # an autograd node, and which of its forward outputs


def inspect_graph(losses: list[Tensor], tensors: list[Tensor]) -> set[torch.dtype]:
    """The dtypes between `losses` and `tensors`. Raises if a pass there is unsafe or misleading."""
    ends = set(map(_edge, tensors))
    end_nodes = {node for node, _ in ends}
    # A node that was made before all of `tensors` cannot lead to them.
    oldest = min(0 if x.is_leaf else _edge(x)[0]._sequence_nr() for x in tensors)
    dtypes = set()
    for node, output in _upstream(map(_edge, losses), oldest):
        dtypes.add(node._input_metadata[output].dtype)
        if _is_compiled(node) and node in end_nodes and (node, output) not in ends:
            raise RuntimeError(
                "`at` and a term come out of the same torch.compile region, which hides any "
                "gradient between them. Compile only the model, compute the terms outside it, and "
                "pass all of the outputs that they use as `at`."
            )
        refusal = _refusal(node)
        if refusal and not ends.isdisjoint(_upstream(node.next_functions, oldest)):
            raise RuntimeError(refusal)
    return dtypes


def _edge(tensor: Tensor) -> Edge:
    if tensor.grad_fn is None:
        return get_gradient_edge(tensor).node, 0
    return tensor.grad_fn, tensor.output_nr


def _upstream(roots: Iterable[Edge], oldest: int) -> Iterator[Edge]:
    """`roots` and every edge behind them, as far back as the node numbered `oldest`."""
    pending, seen = list(roots), set()
    while pending:
        edge = node, _ = pending.pop()
        if node is not None and edge not in seen and node._sequence_nr() >= oldest:
            seen.add(edge)
            yield edge
            pending += node.next_functions


def _is_compiled(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def _refusal(node: Any) -> str | None:
    """Why `node` must not be run before the real backward pass, if so."""
    # With donation on, whether a second pass works depends on which kind of pass came first.
    if _is_compiled(node) and node._forward_cls.metadata.bw_donated_idxs is not None:
        return (
            "The gradient at `at` passes through torch.compile code, which cannot be relied on to "
            "run backward twice. Pass the compiled model's output as `at` and compute the terms "
            "outside it, or set torch._functorch.config.donated_buffer = False before compiling."
        )
    if type(node).__name__ == "_DDPSinkBackward" and node.ddp_weakref().static_graph:
        return (
            "The gradient at `at` passes through DistributedDataParallel(static_graph=True), which "
            "would take it for the real backward pass. Pass the model's output as `at`, or turn "
            "static_graph off."
        )
    return None

"""Which autograd nodes can be run a second time unnoticed, and how to run one.

Everything here is an allow-list: a node that is not recognised is never run.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import CheckpointFunction

from setpoint import _torch

Node = Any
Edge = tuple[Node, int]  # a node, and which of its forward outputs
Graph = dict[Node, list[Edge]]  # each node's inputs
IN_PLACE_ON_VIEW = "CopySlices"


def walk(edges: Iterable[Edge], onward: Callable[[Node], list[Edge]]) -> Graph:
    """The nodes of `edges`, and all that `onward` leads to from them."""
    graph: Graph = {}
    pending = list(edges)
    while pending:
        node, _ = pending.pop()
        if node not in graph:
            graph[node] = onward(node)
            pending += graph[node]
    return graph


def edge_of(tensor: Tensor) -> Edge:
    """Where the gradient of `tensor` enters the graph."""
    if tensor.grad_fn is not None:
        return _unwrapped((tensor.grad_fn, tensor.output_nr))
    with torch.enable_grad():
        return get_gradient_edge(tensor).node, 0


def original_of(tensor: Tensor) -> Edge:
    """The edge of the tensor that `tensor` is a cast or a copy of, or else its own."""
    edge = edge_of(tensor)
    while _torch.builtin_node_name(edge[0]) in _torch.copy_nodes:
        (edge,) = inputs_of(edge[0])
    return edge


def inputs_of(node: Node) -> list[Edge]:
    """The edges that `node` sends gradients along, with wrappers left out."""
    return list(map(_unwrapped, _next_edges(node)))


def _next_edges(node: Node) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _unwrapped(edge: Edge) -> Edge:
    node, output = edge
    while isinstance(node, BackwardCFunction) and _function_name(node) in _torch.wrappers:
        needed = node.needs_input_grad  # for each of its arguments, tensors or not
        argument = len(needed) - len(_torch.gradient_metadata(node)) + output
        if not needed[argument]:
            break
        node, output = _next_edges(node)[sum(needed[:argument])]
    return node, output


def _function_name(node: Node) -> str:
    function = _torch.node_function(node)
    return f"{function.__module__}.{function.__name__}"


def unrepeatable(nodes: Iterable[Node]) -> set[Node]:
    """Those of `nodes` that must not be run before the real backward pass."""
    found, on_views, any_freed = set(), set(), False
    for node in nodes:
        is_trusted = _torch.builtin_node_name(node) is not None
        if isinstance(node, BackwardCFunction):  # not inherited: a subclass has its own backward
            is_trusted = vars(_torch.node_function(node)).get("setpoint_repeatable", False)
        saved = _torch.saved_tensors(node) if is_trusted else None
        if saved is None or not all(map(is_plain, saved)):
            found.add(node)
        elif any(map(is_freed, saved)):
            found.add(node)
            any_freed = True
        elif _torch.builtin_node_name(node) == IN_PLACE_ON_VIEW:
            on_views.add(node)
    # These do not show what they saved, so they are trusted only where nothing was freed.
    return found | on_views if any_freed else found


def is_reentrant(node: Node) -> bool:
    """Whether `node` is a reentrant checkpoint: torch's, or a library's of the same name."""
    is_custom = isinstance(node, BackwardCFunction)
    return is_custom and _torch.node_function(node).__name__ == CheckpointFunction.__name__


def is_plain(tensor: Tensor) -> bool:
    """Whether operations on `tensor` run no Python code, such as a DTensor's collectives."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_dense(tensor: Tensor) -> bool:
    """Whether `tensor` is plain, and one block of memory."""
    return is_plain(tensor) and tensor.layout == torch.strided


def is_freed(tensor: Tensor) -> bool:
    """Whether FSDP has taken away this tensor's storage, or ZeRO-3 its shape."""
    if not is_dense(tensor):
        return False
    if not tensor.numel():
        return isinstance(tensor, nn.Parameter)
    return not tensor.untyped_storage().nbytes()


def call(node: Node, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Run a repeatable node, for its inputs' gradients. It fires no hook, and frees nothing."""
    needed = [source is not None for source, _ in node.next_functions]
    if isinstance(node, BackwardCFunction):
        like = _torch.gradient_metadata(node)
        filled = (
            torch.zeros(y.shape, dtype=y.dtype, device=y.device) if x is None else x
            for x, y in zip(gradients, like, strict=True)
        )
        results, needed = node.apply(*filled), list(node.needs_input_grad)
    elif _torch.builtin_node_name(node) == IN_PLACE_ON_VIEW:  # it hides a node, maybe a custom one
        try:
            results = _torch.call_without_python(node, *gradients)
        except _torch.PythonCalledError:
            raise RuntimeError(
                "An in-place operation on a view hides code that must not run twice. Do it out of "
                "place, or pass its result as `at`."
            ) from None
    else:
        results = node(*gradients)
    return list(compress(results if isinstance(results, (tuple, list)) else [results], needed))

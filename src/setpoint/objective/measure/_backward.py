"""A backward pass that calls the graph's nodes itself, so that nothing else learns of it."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from setpoint import _torch
from setpoint.objective.measure._nodes import (
    Edge,
    Node,
    call_repeatable,
    edge_of,
    inputs_of,
    leaf_of,
)

WeightedSum = Sequence[tuple[Tensor, float | Tensor]]  # losses with their weights
Graph = dict[Node, list[Edge]]  # each node's inputs
Call = Callable[[Node, Sequence[Tensor | None]], list[Tensor | None]]

# In float16 a norm below 1 loses elements to underflow, and one element of 65504 overflows.
FLOAT16_NORM = 64.0
# On a CPU, one float32 sum of squares is off by 0.25% at 40 million elements.
BY_ROWS_FROM = 2**18


class Leaves(NamedTuple):
    """A graph's leaves, by node. Beside parameters, others are inputs, as in a gradient penalty."""

    every: dict[Node, Tensor]
    parameters: dict[Node, Tensor]
    trained: dict[Node, Tensor]

    @classmethod
    def of(cls, graph: Graph) -> "Leaves":
        every = {node: x for node in graph if (x := leaf_of(node)) is not None}
        parameters: dict = {node: x for node, x in every.items() if isinstance(x, nn.Parameter)}
        return cls(every, parameters, parameters or every)


def upstream(edges: Iterable[Edge], stop_at: Collection[Node] = ()) -> Graph:
    """The nodes of `edges` and all behind them, going no further than those in `stop_at`."""
    return _walk(edges, lambda node: [] if node in stop_at else inputs_of(node))


def leading_to(ends: Collection[Edge], graph: Graph) -> Graph:
    """The part of `graph` that has to be run to find the gradients at `ends`."""
    users: Graph = defaultdict(list)
    for node, inputs in graph.items():
        for source, _ in inputs:
            users[source].append((node, 0))
    last = [(node, 0) for node, inputs in graph.items() if any(edge in ends for edge in inputs)]
    return {node: graph[node] for node in _walk(last, users.__getitem__)}


def _walk(edges: Iterable[Edge], onward: Callable[[Node], list[Edge]]) -> Graph:
    graph: Graph = {}
    pending = list(edges)
    while pending:
        node, _ = pending.pop()
        if node not in graph:
            graph[node] = onward(node)
            pending += graph[node]
    return graph


def backward(
    losses: WeightedSum, path: Graph, ends: Collection[Edge], call: Call = call_repeatable
) -> Iterator[tuple[Edge, Tensor]]:
    """Run the nodes of `path`, and yield the gradient at each of `ends` as soon as it is complete.

    Use it without grad and without autocast.
    """
    roots = [edge_of(loss) for loss, _ in losses]
    reached = _walk(roots, lambda node: path.get(node, []))
    waiting = Counter(source for edges in (roots, *reached.values()) for source, _ in edges)
    received: dict[Node, dict[int, Tensor]] = {}
    ready: list[tuple[int, int, Node]] = []

    def send(edge: Edge, gradient: Tensor | None) -> None:
        node, output = edge
        if gradient is not None and (node in path or edge in ends):
            gradient, sums = _conformed(gradient, edge), received.setdefault(node, {})
            sums[output] = sums[output] + gradient if output in sums else gradient
        waiting[node] -= 1
        if not waiting[node]:  # the newest first, as in the engine, which keeps few gradients alive
            heapq.heappush(ready, (-_torch.sequence_number(node), id(node), node))

    for root, (loss, weight) in zip(roots, losses, strict=True):
        if not isinstance(weight, Tensor):
            weight = torch.full_like(loss, weight, dtype=_widened(loss.dtype))
        send(root, weight)
    while ready:
        node = heapq.heappop(ready)[-1]
        gradients = received.pop(node, {})
        yield from (((node, i), x) for i, x in gradients.items() if (node, i) in ends)
        if inputs := reached[node]:
            results = (
                _call_in_range(call, node, gradients, inputs) if gradients else [None] * len(inputs)
            )
            for edge, result in zip(inputs, results, strict=True):
                send(edge, result)


def _conformed(gradient: Tensor, edge: Edge) -> Tensor:
    """Undo broadcasting and type promotion, which nodes leave to the engine."""
    expected = _torch.gradient_metadata(edge[0])[edge[1]]
    if not gradient.is_nested and list(gradient.shape) != expected.shape:
        gradient = gradient.sum_to_size(expected.shape)
    return gradient.to(expected.device, _widened(expected.dtype))


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype is torch.float16 else dtype


def _call_in_range(
    call: Call, node: Node, gradients: dict[int, Tensor], inputs: list[Edge]
) -> Sequence[Tensor | None]:
    """Run `node`. Gradients travel in float32, and are scaled for each node that uses float16."""
    dtypes = [expected.dtype for expected in _torch.gradient_metadata(node)]
    if torch.float16 not in dtypes and torch.float16 not in map(_dtype_at, inputs):
        return call(node, [gradients.get(i) for i in range(len(dtypes))])
    scale = FLOAT16_NORM / joint_norm([norm(x) for x in gradients.values()]).clamp(min=1e-30)
    scaled = {i: (x * scale).to(dtypes[i]) for i, x in gradients.items()}
    results = call(node, [scaled.get(i) for i in range(len(dtypes))])
    return [x if x is None else x.to(_widened(x.dtype)) / scale.to(x.device) for x in results]


def _dtype_at(edge: Edge) -> torch.dtype:
    return _torch.gradient_metadata(edge[0])[edge[1]].dtype


def norm(gradient: Tensor) -> Tensor:
    """The Euclidean norm of a dense, sparse or complex gradient, in at least float32."""
    if gradient.layout != torch.strided:
        gradient = gradient.to_sparse().coalesce().values()
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    if gradient.ndim < 2 or gradient.numel() < BY_ROWS_FROM:
        return vector_norm(gradient, dtype=dtype)
    return vector_norm(vector_norm(gradient, dim=tuple(range(1, gradient.ndim)), dtype=dtype))


def joint_norm(norms: Sequence[Tensor]) -> Tensor:
    """The norm of several gradients together, from each one's own."""
    return vector_norm(torch.stack([x.to(norms[0].device) for x in norms]))


@contextmanager
def without_autocast(device: torch.device) -> Iterator[None]:
    """A real backward pass runs outside autocast, but an objective may be called inside it."""
    with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        yield

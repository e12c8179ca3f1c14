"""A backward pass that calls the graph's nodes itself, so that nothing else learns of it."""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from setpoint import _torch
from setpoint.objective.measure._nodes import Edge, Graph, Node, call, edge_of

WeightedSum = Sequence[tuple[Tensor, float | Tensor]]  # losses with their weights
Metadata = Callable[[Node], Sequence]  # the shape, dtype and device of what a node takes

# In float16, small elements underflow and 65504 overflows. So a gradient is scaled up until its
# norm or the sum of its sizes reaches these. The sum counts because a bias adds all elements up.
FLOAT16_NORM, FLOAT16_SUM = 64.0, 1024.0
# On a CPU, one float32 sum of squares is off by 0.25% at 40 million elements.
BY_ROWS_FROM = 2**18


def backward(
    losses: WeightedSum, path: Graph, ends: Collection[Edge], metadata: Metadata
) -> Iterator[tuple[Edge, Tensor]]:
    """Run the nodes of `path`, and yield the gradient at each of `ends` once it is complete."""
    roots = [edge_of(loss) for loss, _ in losses]
    waiting = Counter(source for edges in (roots, *path.values()) for source, _ in edges)
    received: dict[Node, dict[int, Tensor]] = {}
    ready: list[tuple[int, int, Node]] = []

    def send(edge: Edge, gradient: Tensor | None) -> None:
        node, output = edge
        if gradient is not None and (node in path or edge in ends):
            # Nodes leave it to the engine to undo broadcasting and type promotion.
            expected, sums = metadata(node)[output], received.setdefault(node, {})
            if not gradient.is_nested and list(gradient.shape) != expected.shape:
                gradient = gradient.sum_to_size(expected.shape)
            gradient = gradient.to(expected.device, _widened(expected.dtype))
            sums[output] = sums[output] + gradient if output in sums else gradient
        waiting[node] -= 1
        if not waiting[node]:  # the newest first, as in torch, which keeps few gradients alive
            heapq.heappush(ready, (-_torch.sequence_number(node), id(node), node))

    for root, (loss, weight) in zip(roots, losses, strict=True):
        if not isinstance(weight, Tensor):
            weight = torch.full_like(loss, weight, dtype=_widened(loss.dtype))
        send(root, weight)
    while ready:
        node = heapq.heappop(ready)[-1]
        gradients = received.pop(node, {})
        yield from (((node, i), x) for i, x in gradients.items() if (node, i) in ends)
        if inputs := path.get(node):
            results = _run(node, gradients, inputs, metadata) if gradients else [None] * len(inputs)
            for edge, result in zip(inputs, results, strict=True):
                send(edge, result)


def _run(
    node: Node, gradients: dict[int, Tensor], inputs: list[Edge], metadata: Metadata
) -> Sequence[Tensor | None]:
    """Run `node`. Gradients travel in float32, and are scaled for a node that uses float16."""
    sources = [metadata(source)[output] for source, output in inputs]
    if _torch.builtin_node_name(node) in _torch.split_nodes and not sources[0].is_nested_tensor:
        return [_join(node, gradients, sources[0].shape)]
    dtypes = [expected.dtype for expected in metadata(node)]
    if torch.float16 not in dtypes + [source.dtype for source in sources]:
        return call(node, [gradients.get(i) for i in range(len(dtypes))])
    size = joint_norm([norm(x) for x in gradients.values()]) / FLOAT16_NORM
    total = joint_norm([norm(x, order=1) for x in gradients.values()]) / FLOAT16_SUM
    unit = torch.maximum(size, total).clamp(min=1e-32)
    scaled = {i: (x / unit).to(dtypes[i]) for i, x in gradients.items()}
    results = call(node, [scaled.get(i) for i in range(len(dtypes))])
    return [x if x is None else x.to(_widened(x.dtype)) * unit.to(x.device) for x in results]


def _join(node: Node, gradients: dict[int, Tensor], shape: list[int]) -> Tensor:
    """The backward of `unbind` or `split`. Their own visits every part, for each goal anew."""
    whole = next(iter(gradients.values())).new_zeros(shape)
    for part, gradient in gradients.items():
        dim, start = _torch.split_place(node, part)
        length = gradient.shape[dim] if gradient.ndim == whole.ndim else 1
        whole.narrow(dim, start, length).view_as(gradient).copy_(gradient)
    return whole


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype is torch.float16 else dtype


def norm(gradient: Tensor, order: int = 2) -> Tensor:
    """The norm of a dense, sparse or complex gradient, in at least float32."""
    if gradient.layout != torch.strided:
        gradient = gradient.to_sparse().coalesce().values()
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    if gradient.ndim < 2 or gradient.numel() < BY_ROWS_FROM:
        return vector_norm(gradient, order, dtype=dtype)
    rows = vector_norm(gradient, order, dim=tuple(range(1, gradient.ndim)), dtype=dtype)
    return vector_norm(rows, order)


def joint_norm(norms: Sequence[Tensor]) -> Tensor:
    """The norm of several gradients together, from each one's own."""
    return vector_norm(torch.stack([x.to(norms[0].device) for x in norms]))

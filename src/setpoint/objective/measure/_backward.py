"""A backward pass that calls the graph's nodes itself, so that nothing else learns of it."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor
from torch.linalg import vector_norm

from setpoint import _torch
from setpoint.objective.measure._nodes import Edge, Graph, Node, call, edge_of, walk

WeightedSum = Sequence[tuple[Tensor, float | Tensor]]  # losses with their weights

# In float16, small elements underflow and 65504 overflows. So a gradient is scaled up until its
# norm or the sum of its sizes reaches these. The sum counts because a bias adds all elements up.
FLOAT16_NORM, FLOAT16_SUM = 64.0, 1024.0
# On a CPU, one float32 sum of squares is off by 0.25% at 40 million elements.
BY_ROWS_FROM = 2**18


class Engine:
    """Runs passes over one graph. It keeps what would take each pass long to find out again."""

    def __init__(self) -> None:
        self.metadata = cache(_torch.gradient_metadata)
        self._starts: dict[Node, list[int]] = {}

    def backward(
        self, losses: WeightedSum, path: Graph, ends: Collection[Edge]
    ) -> Iterator[tuple[Edge, Tensor]]:
        """Run the nodes of `path`, and yield the gradient at each of `ends` once it is complete."""
        roots = [edge_of(loss) for loss, _ in losses]
        reached = walk(roots, lambda node: path.get(node, []))
        waiting = Counter(source for edges in (roots, *reached.values()) for source, _ in edges)
        received: dict[Node, dict[int, Tensor]] = {}
        ready: list[tuple[int, int, Node]] = []

        def send(edge: Edge, gradient: Tensor | None) -> None:
            node, output = edge
            if gradient is not None and (node in path or edge in ends):
                gradient, sums = self._conformed(gradient, edge), received.setdefault(node, {})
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
            if inputs := reached[node]:
                results = self._run(node, gradients, inputs) if gradients else [None] * len(inputs)
                for edge, result in zip(inputs, results, strict=True):
                    send(edge, result)

    def _conformed(self, gradient: Tensor, edge: Edge) -> Tensor:
        """Undo broadcasting and type promotion, which nodes leave to the engine."""
        expected = self.metadata(edge[0])[edge[1]]
        if not gradient.is_nested and list(gradient.shape) != expected.shape:
            gradient = gradient.sum_to_size(expected.shape)
        return gradient.to(expected.device, _widened(expected.dtype))

    def _run(
        self, node: Node, gradients: dict[int, Tensor], inputs: list[Edge]
    ) -> Sequence[Tensor | None]:
        """Run `node`. Gradients travel in float32, and are scaled for a node that uses float16."""
        sources = [self.metadata(source)[output] for source, output in inputs]
        if (dim := _torch.split_dim(node)) is not None and not sources[0].is_nested_tensor:
            return [self._join(node, dim, gradients, sources[0].shape)]
        dtypes = [expected.dtype for expected in self.metadata(node)]
        if torch.float16 not in dtypes + [source.dtype for source in sources]:
            return call(node, [gradients.get(i) for i in range(len(dtypes))])
        size = joint_norm([norm(x) for x in gradients.values()]) / FLOAT16_NORM
        total = joint_norm([norm(x, order=1) for x in gradients.values()]) / FLOAT16_SUM
        unit = torch.maximum(size, total).clamp(min=1e-32)
        scaled = {i: (x / unit).to(dtypes[i]) for i, x in gradients.items()}
        results = call(node, [scaled.get(i) for i in range(len(dtypes))])
        return [x if x is None else x.to(_widened(x.dtype)) * unit.to(x.device) for x in results]

    def _join(self, node: Node, dim: int, gradients: dict[int, Tensor], shape: list[int]) -> Tensor:
        """The backward of `unbind` or `split`. Their own visits every part, even for one."""
        if node not in self._starts:
            parts = [part.shape for part in self.metadata(node)]
            lengths = (part[dim] if len(part) == len(shape) else 1 for part in parts)
            self._starts[node] = [0, *accumulate(lengths)]
        whole = next(iter(gradients.values())).new_zeros(shape)
        for i, gradient in gradients.items():
            start, stop = self._starts[node][i : i + 2]
            whole.narrow(dim, start, stop - start).view_as(gradient).copy_(gradient)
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

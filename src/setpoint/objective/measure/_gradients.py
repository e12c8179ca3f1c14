"""The one way to a gradient: `Loss.gradients`, which runs only what is known to be repeatable.

Any other node is *opaque*. It and all behind it are *hidden*, since a pass cannot bring them their
whole gradient. The edges at which a pass meets hidden nodes are its *frontier*.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from setpoint import _torch
from setpoint.objective.measure import _nodes
from setpoint.objective.measure._backward import Metadata, WeightedSum, backward
from setpoint.objective.measure._nodes import Edge, Graph, Node, walk

BLOCK = "code that must not run twice (compiled, checkpointed, offloaded, sharded or custom)"
SHORT = f"Its gradient is measured short of `at`, at the outputs of {BLOCK}."


def dense(gradient: Tensor) -> Tensor:
    """`gradient` as a dense, real tensor."""
    gradient = gradient.to_dense()
    return torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient


class Loss:
    """A weighted sum of losses, and its graph as far as `stop_at`.

    What is known `beside` it, of another loss from the same forward pass, is not looked at again.

    Attributes:
        edges: Those of the graph, as an ordered set: sums over them must round alike in each run.
        incomplete: The edges that get some of their gradient from a hidden node.
        trained: The leaves that are parameters, or all of them if none is.
    """

    def __init__(
        self, parts: WeightedSum, beside: "Loss | None" = None, stop_at: Collection[Node] = ()
    ) -> None:
        self.parts = [(x, w) for x, w in parts if (isinstance(w, Tensor) or w) and x.requires_grad]
        self.metadata: Metadata = beside.metadata if beside else cache(_torch.gradient_metadata)
        self.roots = [_nodes.edge_of(loss) for loss, _ in self.parts]
        self.graph = walk(self.roots, lambda x: [] if x in stop_at else _nodes.inputs_of(x))
        known, opaque = (beside.graph, beside.opaque) if beside else ({}, set())
        self.opaque: set[Node] = _nodes.unrepeatable(x for x in self.graph if x not in known)
        self.opaque.update(x for x in self.graph if x in opaque)
        self.hidden = walk(((x, 0) for x in self.opaque), self.graph.__getitem__)
        self.incomplete = {edge for inputs in self.hidden.values() for edge in inputs}
        self.visible = self._graph_before(()) if self.hidden else self.graph
        self.edges = self._edges(self.graph)
        sinks = (x for x in self.graph if _torch.builtin_node_name(x) == "AccumulateGrad")
        self.leaves = {(x, 0): x.variable for x in sinks}
        self.parameters = {e: x for e, x in self.leaves.items() if isinstance(x, nn.Parameter)}
        self.trained = self.parameters or self.leaves

    def gradients(
        self, ends: Collection[Edge], reduce: Callable[[Tensor], Tensor] = dense
    ) -> dict[Edge, Tensor]:
        """`reduce(gradient)` at each of `ends` that a pass reaches. No hook fires or is told."""
        passed = backward(self.parts, leading_to(ends, self.visible), ends, self.metadata)
        # A real backward pass runs outside autocast, but an objective may be called inside it.
        with torch.no_grad(), _torch.without_autocast(), _torch.without_modes():
            return {edge: reduce(gradient) for edge, gradient in passed}

    def _graph_before(self, stop_at: Collection[Node]) -> Graph:
        """The part of the graph that is in front of both the hidden nodes and `stop_at`."""
        hidden = self.hidden
        return walk(self.roots, lambda x: [] if x in hidden or x in stop_at else self.graph[x])

    def frontier(self, also_hidden: Collection[Node] = ()) -> list[Edge]:
        edges = self._edges(self._graph_before(also_hidden))
        return [edge for edge in edges if edge[0] in self.hidden or edge[0] in also_hidden]

    def is_activation(self, edge: Edge) -> bool:
        """Whether `edge` is an array computed on the way, and not a leaf or a finished loss."""
        size = math.prod(self.metadata(edge[0])[edge[1]].shape)
        return size > 1 and edge not in self.leaves and edge not in self.roots

    def _edges(self, graph: Graph) -> dict[Edge, None]:
        return dict.fromkeys([*self.roots, *(edge for inputs in graph.values() for edge in inputs)])


def leading_to(ends: Collection[Edge], graph: Graph) -> Graph:
    """The part of `graph` that has to be run to find the gradients at `ends`."""
    users: Graph = defaultdict(list)
    for node, inputs in graph.items():
        for source, _ in inputs:
            users[source].append((node, 0))
    last = [(node, 0) for node, inputs in graph.items() if any(edge in ends for edge in inputs)]
    return {node: graph[node] for node in walk(last, users.__getitem__)}


class Place:
    """Where several losses are compared: the tensors `at`, or for None all that they train.

    If an opaque node is in the way, it is the frontier instead, provided that they have one in
    common. Otherwise building it raises, before anything has run.

    Attributes:
        ends: The edges to measure at, each with its tensor if that is known.
        is_short: Whether they fall short of `at`.
    """

    def __init__(self, sums: Sequence[WeightedSum], at: Sequence[Tensor] | None) -> None:
        # Mixed precision, DDP and ZeRO-3 hand out copies of a model's outputs, which a loss that
        # was computed inside the model does not depend on.
        self.ends: dict[Edge, Tensor | None] = {_nodes.original_of(x): x for x in at or ()}
        nodes = {node for node, _ in self.ends}
        self.losses: list[Loss] = []
        for parts in sums:  # among several nodes, one may lie behind another
            first = self.losses[0] if self.losses else None
            self.losses.append(Loss(parts, first, stop_at=nodes if len(nodes) == 1 else ()))
        edges = {edge for loss in self.losses for edge in loss.edges}
        if any(x in nodes and _torch.is_compiled_node(x) for x, _ in edges - self.ends.keys()):
            raise RuntimeError(
                "`at` and a term come out of the same torch.compile region, which hides any "
                "gradient between them. Compile only the model, compute the terms outside it, and "
                "pass all of the outputs that they use as `at`."
            )
        if at is None:
            self.ends = {edge: x for loss in self.losses for edge, x in loss.trained.items()}
        blocked = {edge for loss in self.losses for edge in self.ends if edge in loss.incomplete}
        unfound = (x for edge, x in self.ends.items() if edge not in edges)
        if at is None or any(isinstance(x, nn.Parameter) for x in unfound):
            # A reentrant checkpoint's parameters are not in the graph: its inputs stand for them.
            reentrant = (x for loss in self.losses for x in loss.opaque if _nodes.is_reentrant(x))
            blocked.update(edge for node in reentrant for edge in _nodes.inputs_of(node))
        self.is_short = bool(blocked)
        if blocked:
            self.ends = {edge: x for edge, x in self.ends.items() if edge not in blocked}
            self.ends |= dict.fromkeys(self._common_frontier(blocked))

    def _common_frontier(self, blocked: set[Edge]) -> list[Edge]:
        stopped = [loss for loss in self.losses if not blocked.isdisjoint(loss.edges)]
        paths = [leading_to(blocked, loss.graph) for loss in stopped]
        first, *others = (
            [edge for edge in loss.frontier() if edge[0] in path or edge in blocked]
            for loss, path in zip(stopped, paths, strict=True)
        )
        is_common = all(set(other) == set(first) for other in others)
        if is_common and first and any(map(stopped[0].is_activation, first)):
            return first
        raise RuntimeError(
            f"The gradient at `at` passes through {BLOCK}, and the terms do not meet in front of "
            "it. Pass that code's outputs as `at`, and compute the terms from them. If it is an "
            "autograd.Function whose backward changes nothing, set `setpoint_repeatable = True` "
            "on its class."
        )

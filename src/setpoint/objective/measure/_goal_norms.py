"""The gradient norms that goals take their scale from. What cannot be seen safely is NaN."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from setpoint import _torch
from setpoint.objective.measure._backward import (
    Graph,
    Leaves,
    WeightedSum,
    backward,
    joint_norm,
    leading_to,
    norm,
    upstream,
    without_autocast,
)
from setpoint.objective.measure._division_guard import call_guarded
from setpoint.objective.measure._nodes import (
    Edge,
    Node,
    call_repeatable,
    edge_of,
    is_dense,
    is_freed,
    original_of,
    unrepeatable,
)

Number = Tensor | float
UNSEEN = (math.nan, math.nan)
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
CHECKSUM_RANGE = 2**24  # float32 holds every integer below it


def goal_gradients(
    main: WeightedSum,
    goals: Sequence[Tensor | tuple[Tensor, Tensor]],
    at: Sequence[Tensor] = (),
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """For each goal: its gradient norm, the main loss's, and a checksum of its parameters.

    It never raises, reads nothing on the host, and runs only nodes that are repeatable.

    Args:
        main: The main terms, each with its weight.
        goals: The goals' unweighted losses. A vector comes with a weight for each element.
        at: Where to compare. A goal that cannot be compared there is measured as without it.
        dtype: That of the result.

    Returns:
        Shape (3, goals), on the losses' device.
    """
    weighted = [(goal, 1.0) if isinstance(goal, Tensor) else goal for goal in goals]
    device = weighted[0][0].device
    found = torch.full((3, len(goals)), math.nan, dtype=dtype, device=device)
    # Any failure, such as a lack of memory or a change in torch, only leaves NaN behind.
    with suppress(Exception), torch.no_grad(), without_autocast(device), _torch.without_modes():
        main_loss = _Loss(main)
        comparison = _Comparison(main_loss, {original_of(x) for x in at if x.requires_grad})
        for column, pair in zip(found.unbind(1), weighted, strict=True):
            with suppress(Exception):
                goal = _Loss([pair], beside=main_loss)
                _put(column[2], comparison.checksum(goal))
                term_norm, main_norm = comparison.norms(goal)
                _put(column[1], main_norm)
                _put(column[0], term_norm)
    return found


def _put(cell: Tensor, number: Number) -> None:
    cell.copy_(number) if isinstance(number, Tensor) else cell.fill_(number)


class _Loss:
    """A weighted sum of losses, and its graph. What is known `beside` it is not looked at again."""

    def __init__(self, losses: WeightedSum, beside: "_Loss | None" = None) -> None:
        self.losses = [
            (x, w) for x, w in losses if (isinstance(w, Tensor) or w) and x.requires_grad
        ]
        is_vector = any(isinstance(weight, Tensor) for _, weight in losses)
        self._call = call_guarded if is_vector else call_repeatable
        self.roots = [edge_of(loss) for loss, _ in self.losses]
        self.graph = upstream(self.roots)
        known, opaque = (beside.graph.keys(), beside.opaque) if beside else ((), set())
        self.opaque: set[Node] = opaque | unrepeatable(self.graph.keys() - known)
        self.leaves, self.parameters, self.trained = Leaves.of(self.graph)

    def edges(self, graph: Graph) -> dict[Edge, None]:
        """The edges in `graph`, as an ordered set: sums over them must round alike in each run."""
        return dict.fromkeys([*self.roots, *(edge for inputs in graph.values() for edge in inputs)])

    def norms_at(self, ends: Collection[Edge], graph: Graph) -> dict[Edge, Tensor]:
        gradients = backward(self.losses, leading_to(ends, graph), ends, self._call)
        return {edge: norm(gradient) for edge, gradient in gradients}


class _Comparison:
    """Compares goals with one main loss, whose pass they share.

    A pass ends at the leaves, and at the frontier: the edges into a node that is not repeatable,
    or into one that lies behind such a node and so would get only a part of its gradient.
    """

    def __init__(self, main: _Loss, at: set[Edge]) -> None:
        self._main, self._at = main, at
        self._hidden = upstream((node, 0) for node in main.opaque).keys()
        self._visible = upstream(main.roots, self._hidden)
        self._frontier = {edge for edge in main.edges(self._visible) if edge[0] in self._hidden}
        self._checksums: dict[Node, Tensor] = {}

    def norms(self, goal: _Loss) -> tuple[Number, Number]:
        """The norms of the goal's gradient and of the main loss's, at the ends that both reach."""
        main = self._main
        if shared := self._shared_at(goal):
            return _total(goal.norms_at(shared, goal.graph), shared), _total(self._main_at, shared)

        hidden = self._hidden | goal.opaque
        visible = upstream(goal.roots, hidden)
        edges = goal.edges(visible)
        frontier = [edge for edge in edges if edge[0] in hidden]
        if not self._frontier.issuperset(frontier):  # a part of the goal has no counterpart
            return math.nan, math.nan if main.losses else 0.0
        leaves = [(node, 0) for node in goal.trained if node not in hidden]
        ends = [edge for edge in leaves if edge[0] in main.leaves]
        # The frontier counts unless the main loss also gets behind it by a way of its own.
        bypasses = (edge for edge in self._frontier - set(frontier) if edge[0] not in main.leaves)
        if goal.graph.keys().isdisjoint(upstream(bypasses)):
            ends += frontier
        if ends:
            return _total(goal.norms_at(set(ends), visible), ends), _total(self._main_norms, ends)
        if frontier:
            return UNSEEN
        if self._frontier:  # the two share nothing, and the main loss's whole norm is unknown
            return UNSEEN if leaves else (0.0, math.nan)
        whole = [(node, 0) for node in main.trained]
        return _total(goal.norms_at(set(leaves), visible), leaves), _total(self._main_norms, whole)

    def _shared_at(self, goal: _Loss) -> list[Edge]:
        """The edges of `at` that both losses reach, if they do so by repeatable nodes alone."""
        if not self._at:
            return []
        reached = self._at.intersection(self._main.edges(self._main.graph))
        if not goal.opaque.isdisjoint(leading_to(reached, self._main.graph | goal.graph)):
            return []
        return [edge for edge in goal.edges(goal.graph) if edge in reached]

    @cached_property
    def _main_at(self) -> dict[Edge, Tensor]:
        return self._main.norms_at(self._at, self._main.graph)

    @cached_property
    def _main_norms(self) -> dict[Edge, Tensor]:
        ends = self._frontier | {(node, 0) for node in self._main.leaves}
        return self._main.norms_at(ends, self._visible)

    def checksum(self, goal: _Loss) -> Number:
        """A sum of the bits of the goal's parameters: a sum of values would round a move away."""
        # A reentrant checkpoint shows its inputs, and not its parameters.
        leaves = goal.trained if goal.opaque.isdisjoint(goal.graph) else goal.parameters
        if not leaves or not all(is_dense(x) and not is_freed(x) for x in leaves.values()):
            return math.nan
        device = goal.losses[0][0].device
        for node in leaves.keys() - self._checksums.keys():
            real = torch.view_as_real(x) if (x := leaves[node]).is_complex() else x
            bits = real.view(INTEGERS[real.element_size()])
            self._checksums[node] = bits.sum(dtype=bits.dtype).to(device)
        return torch.stack([self._checksums[node] for node in leaves]).sum() % CHECKSUM_RANGE


def _total(norms: dict[Edge, Tensor], ends: Sequence[Edge]) -> Number:
    found = [norms[edge] for edge in ends if edge in norms]
    return joint_norm(found) if found else 0.0

"""Finds where a goal's gradient can be compared with the main loss's, and the two norms there."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property

import torch
from torch import Tensor

from setpoint import _torch
from setpoint.objective.measure._backward import WeightedSum, joint_norm, norm
from setpoint.objective.measure._gradients import Loss, dense
from setpoint.objective.measure._nodes import Edge, is_dense, is_freed, original_of, walk

Number = Tensor | float
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
CHECKSUM_RANGE = 2**24  # float32 holds every integer below it


class Comparison:
    """Compares goals with one main loss, whose pass they share. What cannot be seen is NaN."""

    def __init__(self, main: WeightedSum, at: Sequence[Tensor] = ()) -> None:
        self._main = Loss(main)
        self._at = {original_of(x) for x in at if x.requires_grad} & self._main.edges.keys()
        self._frontier = dict.fromkeys(self._main.frontier())
        # The frontier, less any weight decay.
        self._main_outputs = [x for x in self._frontier if x not in self._main.leaves]

    def measure(self, loss: Tensor, weight: Number = 1.0) -> tuple[list[Number], bool]:
        """The goal's norm, the main loss's, and a checksum; and whether it fell short of `at`."""
        goal = Loss([(loss, weight)], beside=self._main)
        shared = [edge for edge in goal.edges if edge in self._at]
        is_short = any(edge in x.incomplete for edge in shared for x in (goal, self._main))
        if shared and not is_short:
            norms = _norm_at(shared, goal), _total(self._main_norms_at, shared)
        else:
            norms = self._norms(goal)
        return [*norms, _checksum(goal)], is_short

    def _norms(self, goal: Loss) -> tuple[Number, Number]:
        """At the parameters that both reach, and at a frontier that they have in common."""
        main, frontier = self._main, goal.frontier(self._main.hidden)
        leaves = [x for x in goal.trained if x[0] not in goal.hidden and x[0] not in main.hidden]
        if all(edge in self._frontier for edge in frontier):
            ends = [edge for edge in leaves if edge in main.leaves]
            ends += frontier if frontier and not self._is_bypassed(goal, frontier) else []
            if ends:
                return _norm_at(ends, goal), _total(self._main_norms, ends)
        if not frontier and not self._frontier:  # the two share nothing
            return _norm_at(leaves, goal), _total(self._main_norms, main.trained)
        if self._main_outputs and _are_outputs(frontier, goal, main):
            # Two outputs of one block, or an inner and the last hidden state. The gradient between
            # them is unknown, so each loss is measured at its own.
            shares_model = any(node in main.hidden for node in goal.graph)
            if shares_model and _are_outputs(self._main_outputs, main, goal):
                return _norm_at(frontier, goal), _total(self._main_norms, self._main_outputs)
        return math.nan if frontier or leaves else 0.0, math.nan if main.parts else 0.0

    def _is_bypassed(self, goal: Loss, frontier: list[Edge]) -> bool:
        """Whether the main loss also gets behind the goal's frontier by a way of its own."""
        others = (edge for edge in self._main_outputs if edge not in frontier)
        return not goal.graph.keys().isdisjoint(walk(others, self._main.graph.__getitem__))

    @cached_property
    def _main_norms_at(self) -> dict[Edge, Tensor]:
        return self._main.gradients(self._at, norm)

    @cached_property
    def _main_norms(self) -> dict[Edge, Tensor]:
        return self._main.gradients(self._frontier | self._main.leaves, norm)


def _checksum(goal: Loss) -> Number:
    """A sum of the bits of the goal's parameters: a sum of values would round a move away."""
    # A reentrant checkpoint shows its inputs, and not its parameters.
    leaves = (goal.parameters if goal.opaque else goal.trained).values()
    if not leaves or not all(is_dense(x) and not is_freed(x) for x in leaves):
        return math.nan
    bits = [x.view(INTEGERS[x.element_size()]) for x in map(dense, leaves)]
    sums = [x.sum(dtype=x.dtype).to(goal.parts[0][0].device) for x in bits]
    return torch.stack(sums).sum() % CHECKSUM_RANGE


def _are_outputs(edges: list[Edge], loss: Loss, other: Loss) -> bool:
    """Whether `edges` are a model's outputs, and not losses that were computed in hidden code.

    The gradient of a mean of such losses would be the same in any units. So the other loss must
    pass through the same nodes, or this one must do more than average, and so save an array.
    """
    if not edges or not all(map(loss.is_activation, edges)):
        return False
    in_front = (node for node in loss.visible if node not in loss.hidden)
    saved = (x for node in in_front for x in _torch.saved_tensors(node) or ())
    return all(node in other.graph for node, _ in edges) or any(x.numel() > 1 for x in saved)


def _norm_at(ends: list[Edge], loss: Loss) -> Number:
    return _total(loss.gradients(set(ends), norm), ends)


def _total(norms: dict[Edge, Tensor], ends: Collection[Edge]) -> Number:
    found = [norms[edge] for edge in ends if edge in norms]
    return joint_norm(found) if found else 0.0

"""The inner products between several losses' gradients, for `Objective.gradients`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from setpoint import _torch
from setpoint.objective.measure._at_argument import AtOrModules, tensors_for_comparison
from setpoint.objective.measure._backward import Graph, Leaves, upstream, without_autocast
from setpoint.objective.measure._extra_passes import ExtraPasses
from setpoint.objective.measure._nodes import Edge, edge_of
from setpoint.objective.rules._rule import Array

PIECE = 2**18  # elements of each gradient that are held in float64 at a time


def inner_products(
    terms: Sequence[tuple[Tensor, Tensor]], at: AtOrModules
) -> tuple[Array, list[bool]]:
    """The Gram matrix of the gradients of (loss, weights) pairs, and whether each reaches `at`."""
    losses = [loss for loss, _ in terms]
    graphs = [upstream([edge_of(loss)]) for loss in losses]
    if at is None:
        tensors = [x for graph in graphs for x in Leaves.of(graph).trained.values()]
    else:
        tensors = tensors_for_comparison(at)
    if at is None or any(isinstance(x, nn.Parameter) for x in tensors):
        _refuse_hidden_parameters(graphs, None if at is None else tensors)
    if any(hasattr(x, "full_tensor") for x in tensors):
        raise TypeError(
            "Gradients cannot be compared at sharded parameters (DTensors). "
            "Under FSDP, pass the model's output as `at`."
        )
    try:
        passes = ExtraPasses(tensors, losses, step=0)
        gradients = [passes.gradients(*term) for term in terms]
    except RuntimeError as error:
        if "a second time" not in str(error):
            raise
        raise RuntimeError(
            "The graph of `terms` has been freed. Call gradients() before backward()."
        ) from error
    return _gram(gradients), list(map(bool, gradients))


def _refuse_hidden_parameters(graphs: list[Graph], wanted: list[Tensor] | None) -> None:
    """A reentrant checkpoint's parameters are not in the graph, and would be silently left out."""
    nodes = {node for graph in graphs for node in graph}
    custom = (_torch.node_function(x) for x in nodes if isinstance(x, BackwardCFunction))
    if not any(function.__name__ == CheckpointFunction.__name__ for function in custom):
        return
    if wanted is None or not all(edge_of(x)[0] in nodes for x in wanted):
        raise RuntimeError(
            "The terms pass through a reentrant checkpoint, which hides its parameters. Pass "
            "use_reentrant=False to it, or pass as `at` a layer or a tensor that comes after it."
        )


def _gram(gradients: list[dict[Edge, Tensor]]) -> Array:
    total = np.zeros((len(gradients), len(gradients)))
    for edge in dict.fromkeys(edge for found in gradients for edge in found):
        rows = [row for row, found in enumerate(gradients) if edge in found]
        total[np.ix_(rows, rows)] += _products([gradients[row][edge] for row in rows])
    return total


def _products(parts: list[Tensor]) -> Array:
    """In float64, where no square of a float32 overflows or vanishes."""
    device = parts[0].device if parts[0].is_cuda else torch.device("cpu")
    total = torch.zeros(len(parts), len(parts), dtype=torch.float64, device=device)
    with without_autocast(device):
        for pieces in zip(*(x.detach().reshape(-1).split(PIECE) for x in parts), strict=True):
            rows = torch.stack(pieces).to(device).double()
            total += rows @ rows.T
    return total.cpu().numpy()

"""Keeps the 0 / 0 of an absent element, as in `sums / counts`, out of the gradient.

Leaving the element out of the sum sends it a gradient of 0, which the division turns into NaN.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from setpoint import _torch
from setpoint.objective.measure._nodes import Node, call_repeatable

DEPTH = 3  # operations between the division and the term: enough for stack([1 - a / b, ...])
Gradients = Sequence[Tensor | None]


def guard_quotients(loss: Tensor) -> None:
    """Make the divisions that `loss` ends in pass a gradient of 0 on as 0."""
    nodes: set[Any] = {loss.grad_fn}
    for _ in range(DEPTH):
        nodes.discard(None)
        divisions = set(filter(is_division, nodes))
        for node in divisions:
            node.register_hook(_keep_zeros)
        nodes = {source for node in nodes - divisions for source, _ in node.next_functions}


def call_guarded(node: Node, gradients: Gradients) -> list[Tensor | None]:
    """The same for a measuring pass, which fires no hook."""
    results = call_repeatable(node, gradients)
    return list(_keep_zeros(results, gradients)) if is_division(node) else results


def is_division(node: Node) -> bool:
    return _torch.builtin_node_name(node) in ("DivBackward0", "DivBackward1")


def _keep_zeros(results: Gradients, received: Gradients) -> tuple[Tensor | None, ...]:
    if (given := received[0]) is None:
        return tuple(results)
    return tuple(
        x if x is None or x.shape != given.shape else torch.where(x.isnan() & (given == 0), 0, x)
        for x in results
    )

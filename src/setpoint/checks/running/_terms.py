"""Which of the tensors that a loss returns are trained on, and which are only logged."""

import re
from collections.abc import Iterable

from torch import Tensor

from setpoint.checks.running._tensors import Inputs, graph_leaves


def key_words(name: str) -> set[str]:
    """`result['total_loss']` has `total` and `loss`."""
    return set(re.findall("[a-z]+", name.lower().removeprefix("result")))


def is_total(name: str) -> bool:
    return set() < key_words(name) <= {"loss", "total"}


def depth(name: str) -> int:
    return len(re.findall(r"\[.*?\]|\.\w+", name))


def choose_terms(results: Inputs, predictions: Iterable[Tensor]) -> tuple[list[str], list[str]]:
    """The results that make up the loss, and those of them that could also be metrics."""
    attached = [name for name, tensor in results.items() if tensor.requires_grad]
    if len(attached) < 2:
        return attached or list(results), []
    # Beside a loss, a tensor with several axes is an output or a map.
    names = [name for name in attached if results[name].ndim < 2] or attached
    top = [name for name in names if depth(name) == min(map(depth, names))]
    named = [name for name in top if is_total(name)][:1]
    named = named or [name for name in top if "loss" in key_words(name)]
    sure, unsure, wanted = named or top[:1], [], set(map(id, predictions))
    for name in top:
        if name not in sure and results[name].shape == results[sure[0]].shape:
            reached = graph_leaves(results[other] for other in sure)
            if (graph_leaves([results[name]]) - reached) & wanted:
                sure = [*sure, name]
            elif not named:
                unsure.append(name)
    return sure + unsure, unsure

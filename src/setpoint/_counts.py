"""How many elements a loss was a mean over, carried from the loss to an objective.

The count is an attribute of an ordinary tensor, so any arithmetic on the loss leaves it behind. It
is also noted on the loss's autograd node, where a sum or multiple of losses can be traced back to.
"""

from functools import reduce
from operator import and_, or_
from typing import Any

import torch
from torch import Tensor

from setpoint import _torch

_ATTRIBUTE = "_setpoint_count"
# Where the compiler cannot set an attribute, a compiled loss brings no count.
COMPILES = torch.__version__ >= "2.13"
_ARITHMETIC = _torch.copy_nodes | {
    f"{name}Backward{variant}"
    for name in ("Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Pow", "Sqrt", "Stack", "Sum", "Mean")
    for variant in (0, 1)
}


def with_count(loss: Tensor, count: Tensor | int) -> Tensor:
    """`loss` itself, marked with a count that needs no gradient."""
    if COMPILES or not torch.compiler.is_compiling():
        setattr(loss, _ATTRIBUTE, (count, _writes(loss)))
    if not torch.compiler.is_compiling() and loss.grad_fn is not None:
        loss.grad_fn.metadata[_ATTRIBUTE] = count  # type: ignore[index]
    return loss


def count_of(loss: Tensor) -> Tensor | int | None:
    """The count that a built-in loss gave `loss`, or None if it has none or has since changed."""
    mark = getattr(loss, _ATTRIBUTE, None)
    if mark is None:
        return None
    count, writes = mark
    return count if torch.compiler.is_compiling() or writes == _writes(loss) else None


def presence_of(loss: Tensor) -> Tensor | int | None:
    """For arithmetic on built-in losses alone, whether any had an element. Otherwise None."""
    if torch.compiler.is_compiling() or loss.grad_fn is None:
        return None
    sources = []  # each loss's count, and the products on the way to it
    seen: set[Any] = {None}
    pending: list[tuple[Any, tuple]] = [(loss.grad_fn, ())]
    while pending:
        node, products = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if (count := node.metadata.get(_ATTRIBUTE)) is not None:
            sources.append((count, products))
        elif (name := _torch.builtin_node_name(node)) in _ARITHMETIC:
            products += (node,) * (name == "MulBackward0")
            pending += [(source, products) for source, _ in node.next_functions]
        else:
            return None
    if any(not isinstance(count, Tensor) and count for count, _ in sources):
        return None
    flags = [count != 0 for count, _ in sources if isinstance(count, Tensor)]
    if not flags:
        return 0
    # An empty micro-batch has a pooling factor of 0, and its 0 belongs in the mean over the calls.
    # So a term in which every loss is multiplied by 0 is a measurement.
    is_zero = reduce(and_, (_has_factor_0(products) for _, products in sources))
    if is_zero is True:
        return None
    return reduce(or_, (x if x.shape in ((), loss.shape) else x.any() for x in flags)) | is_zero


def _has_factor_0(products: tuple) -> Tensor | bool:
    try:
        saved = [x for node in products for x in _torch.saved_tensors(node) or ()]
    except RuntimeError:  # backward has already freed them
        return False
    factors = (x for x in saved if not x.requires_grad and x.dim() == 0)
    return reduce(or_, ((x.tolist() if x.is_cpu else x) == 0 for x in factors), False)


def _writes(loss: Tensor) -> int | None:
    return (
        0 if torch.compiler.is_compiling() or loss.is_inference() else _torch.version_counter(loss)
    )

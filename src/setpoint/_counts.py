"""How many elements a loss was a mean over, carried from the loss to an objective.

The count is an attribute of an ordinary tensor, so any arithmetic on the loss leaves it behind.
"""

from collections.abc import Iterable
from itertools import repeat

import torch
from torch import Tensor

from setpoint._torch import version_counter

_ATTRIBUTE = "_setpoint_count"
# Where the compiler cannot set an attribute, a compiled loss brings no count.
COMPILES = torch.__version__ >= "2.13"


def with_count(loss: Tensor, count: Tensor | int) -> Tensor:
    """`loss` itself, marked with a count that needs no gradient."""
    if COMPILES or not torch.compiler.is_compiling():
        setattr(loss, _ATTRIBUTE, (count, _writes(loss)))
    return loss


def count_of(loss: Tensor) -> Tensor | int | None:
    """The count that a built-in loss gave `loss`, or None if it has none or has since changed."""
    mark = getattr(loss, _ATTRIBUTE, None)
    if mark is None:
        return None
    count, writes = mark
    return count if torch.compiler.is_compiling() or writes == _writes(loss) else None


def any_counted(losses: Iterable[object]) -> bool:
    """Whether `count_of` may find a count on any of `losses`. It runs no Python loop."""
    return any(map(hasattr, losses, repeat(_ATTRIBUTE)))


def _writes(loss: Tensor) -> int | None:
    return 0 if torch.compiler.is_compiling() or loss.is_inference() else version_counter(loss)

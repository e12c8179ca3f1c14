"""A term's value in one batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from numpy.typing import ArrayLike
from torch import Tensor

from setpoint._counts import count_of


class Default(Enum):
    """What `Term.measured` is when it is left out. Unlike a plain object, it survives copying."""

    LOSS = "the loss"

    def __repr__(self) -> str:
        return f"<{self.value}>"


@dataclass(frozen=True)
class Term:
    """A loss together with how it is measured.

    Attributes:
        loss: The tensor that is weighted and differentiated: a scalar, or of a vector goal's shape,
            which `measured` and `count` then have too.
        measured: What the target refers to, when that is not `loss` itself: an error rate, a true
            sparsity. It needs no gradient, and must fall when `loss` falls. None means that there
            is no new measurement at this step; the loss is weighted all the same.
        count: How many elements the mean was over. Micro-batches and ranks are pooled in
            proportion to it, and a count of 0 is not measured. It does not scale the gradient.
            An element of a vector goal whose count is 0 is absent, whatever its loss.
            A built-in loss brings its own, unless you compute with it or give `measured`.
    """

    loss: Tensor
    measured: Tensor | ArrayLike | Default | None = Default.LOSS
    count: Tensor | ArrayLike | None = None


Terms = Mapping[str, Tensor | Term | None]


def brought_count(term: Tensor | Term | None) -> Tensor | int | None:
    """The count of a built-in loss, unless a `Term` gives another count or measurement."""
    if not isinstance(term, Term):
        return None if term is None else count_of(term)
    is_bare = term.count is None and (term.measured is None or isinstance(term.measured, Default))
    return count_of(term.loss) if is_bare else None

"""A term's value in one batch, and the checks of what a call is given."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from numbers import Real

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from setpoint.objective._per_element import Shape, as_array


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
            An element of a vector goal whose count is 0 is absent, but its gradient must be finite:
            write `sums / counts.clamp(min=1)`. A built-in loss brings its own count, unless you
            give `measured`. A sum or multiple of such losses counts as 1, or 0 if all are empty.
    """

    loss: Tensor
    measured: Tensor | ArrayLike | Default | None = Default.LOSS
    count: Tensor | ArrayLike | None = None


Terms = Mapping[str, Tensor | Term | None]


def bare_loss(term: Tensor | Term | None) -> Tensor | None:
    """The loss if its own count applies: if no `Term` gives another count or measurement."""
    if not isinstance(term, Term):
        return term
    is_bare = term.count is None and (term.measured is None or isinstance(term.measured, Default))
    return term.loss if is_bare else None


def check_names(terms: Terms, names: tuple[str, ...]) -> None:
    """Raise unless `terms` has exactly the keys `names`."""
    if not isinstance(terms, Mapping):
        raise TypeError(
            f"terms must be a dict from name to loss, got {type(terms).__name__}. "
            f"Pass a dict with the keys {list(names)}."
        )
    if len(terms) == len(names) and all([name in terms for name in names]):  # noqa: C419
        return
    unknown = [name for name in terms if name not in names]
    missing = [name for name in names if name not in terms]
    if unknown:
        raise ValueError(
            f"terms has the unknown names {unknown}; this objective has {list(names)}"
            + (f", and {missing} are missing" if missing else "")
            + ". Correct the name, or add a rule for it (a weight of 0 only reports it)."
        )
    raise ValueError(
        f"terms is missing {missing}, got only {list(terms)}. "
        "Pass None for a term that is absent from this batch."
    )


def loss_of(term: object, name: str, shape: Shape) -> Tensor | None:
    """The term's loss as a tensor of `shape` and of at least float32 precision, or None."""
    loss = term.loss if isinstance(term, Term) else term
    if loss is None:
        return None
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"terms[{name!r}] must be a {'' if shape else 'scalar '}tensor, a Term or None, got "
            f"{type(loss).__name__}. Pass the loss tensor itself, without .item()."
        )
    loss = as_shaped(loss, f"terms[{name!r}]", shape)
    return loss if loss.dtype in (torch.float32, torch.float64) else loss.float()


def as_count(value: object, argument: str, shape: Shape) -> Tensor | float:
    """A `Term`'s `count`. A single number counts for each element."""
    is_mask = isinstance(value, np.ndarray) and value.dtype == bool
    value = _array_as_tensor(value * 1.0 if is_mask else value, argument)  # type: ignore[operator]
    is_single = not isinstance(value, Tensor) or value.dim() == 0
    count = as_numbers(value, argument, () if is_single else shape)
    # Reading a count would stall an accelerator, so there a negative one is taken for 0.
    if not torch.compiler.is_compiling() and (not isinstance(count, Tensor) or count.is_cpu):
        least = float(count.min() if isinstance(count, Tensor) else count)
        if least < 0:
            raise ValueError(
                f"{argument} must not be negative, got {least:g}. "
                "Pass how many elements the mean was over, or 0 for none."
            )
    return count


def as_numbers(value: object, argument: str, shape: Shape) -> Tensor | float:
    """A `Term`'s `measured` or `count`, as a number or a detached tensor of `shape`."""
    value = _array_as_tensor(value, argument)
    if isinstance(value, Tensor):
        return as_shaped(value, argument, shape).detach()
    if shape:
        raise TypeError(
            f"{argument} must be a tensor of shape {shape}, got {type(value).__name__}. "
            "Pass one number for each element of the goal."
        )
    if isinstance(value, (int, float)):  # torch 2.6 cannot compile `int | float`
        return value
    if isinstance(value, Real):
        return float(value)
    raise TypeError(
        f"{argument} must be a number or a tensor, got {type(value).__name__}. "
        "Convert it with float() or torch.as_tensor()."
    )


def _array_as_tensor(value: object, argument: str) -> object:
    """Scores from NumPy or scikit-learn come as arrays and lists."""
    is_array = isinstance(value, (np.ndarray, list, tuple))
    return torch.from_numpy(as_array(value, argument)) if is_array else value


def as_shaped(value: Tensor, argument: str, shape: Shape) -> Tensor:
    """`value` as an ordinary tensor of `shape`. One element may come in any shape."""
    if value.shape != shape and (value.numel() != 1 or math.prod(shape) != 1):
        found = tuple(value.shape)
        raise ValueError(
            f"{argument} must have its goal's shape {shape}, got shape {found}. Pass one number "
            "for each element, or build the goal with another shape=."
            if shape
            else f"{argument} must be a scalar, got shape {found}. Reduce it first, for example "
            f"with .mean(), or steer each element with a goal that has shape={found}."
        )
    if hasattr(value, "full_tensor"):  # a DTensor, such as a penalty on sharded parameters
        value = value.full_tensor()
    return value if value.shape == shape else value.reshape(shape)

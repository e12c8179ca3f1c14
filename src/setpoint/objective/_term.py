"""A term's value in one batch, and the checks on what a call receives."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor


@dataclass(frozen=True)
class Term:
    """A loss together with how it is measured.

    Attributes:
        loss: The scalar tensor that is weighted and differentiated.
        measured: What the target refers to, when that is not `loss` itself: an error rate, a true
            sparsity. It needs no gradient, and must fall when `loss` falls.
        count: How many elements the mean was over. Micro-batches and ranks are pooled in
            proportion to it, and a count of 0 is not measured. It does not scale the gradient.
    """

    loss: Tensor
    measured: Tensor | float | None = None
    count: Tensor | float | None = None


Terms = Mapping[str, Tensor | Term | None]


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


def as_loss(value: object, name: str) -> Tensor:
    """`value` as a 0-d tensor of at least float32 precision."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"terms[{name!r}] must be a scalar tensor, a Term or None, got "
            f"{type(value).__name__}. Pass the loss tensor itself, without .item()."
        )
    if value.dtype is torch.float32 and value.dim() == 0:
        return value
    loss = _as_scalar(value, f"terms[{name!r}]")
    return loss if loss.dtype is torch.float64 else loss.float()


def as_number(value: object, argument: str, like: Tensor) -> Tensor:
    """A `Term`'s `measured` or `count` as a 0-d tensor with the dtype and device of `like`."""
    if isinstance(value, Tensor):
        return _as_scalar(value, argument).detach().to(like)
    if isinstance(value, int | float):
        return like.new_ones(()) * value
    if isinstance(value, Real):
        return like.new_full((), float(value))
    raise TypeError(
        f"{argument} must be a number or a scalar tensor, got {type(value).__name__}. "
        "Reduce it to one number."
    )


def _as_scalar(value: Tensor, argument: str) -> Tensor:
    if value.numel() != 1:
        raise ValueError(
            f"{argument} must be a scalar, got shape {tuple(value.shape)}. "
            "Reduce it first, for example with .mean()."
        )
    return value.reshape(())

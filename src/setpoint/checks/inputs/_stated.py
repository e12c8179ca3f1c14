"""Roles that the user states, where the rule would get them wrong."""

from typing import NamedTuple

from torch import Tensor

from setpoint._validate import flag, whole_number
from setpoint.checks.inputs._values import is_binary


class Stated(NamedTuple):
    role: str = ""
    keeps: bool = True
    ignore_index: int | None = None


def as_mask(tensor: Tensor, *, keeps: bool = True) -> Tensor:
    """Mark an example input as a mask, where `keeps` is the value of a valid element."""
    marked = _mark(tensor, Stated("mask", keeps=flag(keeps, "keeps")))
    if not tensor.ndim or not is_binary(tensor):
        raise ValueError("`tensor` is no array of 0s and 1s. For weights, use `as_data`.")
    return marked


def as_target(tensor: Tensor, *, ignore_index: int | None = None) -> Tensor:
    """Mark an example input as a target or labels, where `ignore_index` means unlabelled."""
    index = None if ignore_index is None else whole_number(ignore_index, "ignore_index")
    return _mark(tensor, Stated("target", ignore_index=index))


def as_data(tensor: Tensor) -> Tensor:
    """Mark an example input as neither a target nor a mask."""
    return _mark(tensor, Stated("data"))


def _mark(tensor: Tensor, role: Stated) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"`tensor` is a {type(tensor).__name__}. Mark each tensor on its own.")
    alias = tensor.detach()
    vars(alias)["_setpoint_role"] = role
    return alias


def stated(tensor: Tensor) -> Stated:
    return getattr(tensor, "_setpoint_role", Stated())

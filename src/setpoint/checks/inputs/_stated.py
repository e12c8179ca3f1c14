"""Roles that the user states, where behaviour does not show them."""

from dataclasses import dataclass

from torch import Tensor

from setpoint._validate import flag, whole_number
from setpoint.checks.inputs._values import is_binary
from setpoint.checks.running._tensors import Inputs

_ATTRIBUTE = "_setpoint_role"


@dataclass(frozen=True)
class Stated:
    role: str
    keeps: bool = True
    ignore_index: int | None = None


def as_mask(tensor: Tensor, *, keeps: bool = True) -> Tensor:
    """Tell `check` that an input is a mask over every input whose shape it fits.

    Args:
        tensor: Booleans, or zeros and ones.
        keeps: The value that marks a valid element. Pass `False` for a padding mask.
    """
    marked = _mark(tensor, Stated("mask", keeps=flag(keeps, "keeps")))
    if not tensor.ndim or not is_binary(tensor):
        raise ValueError(
            f"`tensor` must have an axis and hold only 0 and 1, got a {tensor.dtype} of shape "
            f"{tuple(tensor.shape)} that does not. For weights, use `as_data`."
        )
    return marked


def as_target(tensor: Tensor, *, ignore_index: int | None = None) -> Tensor:
    """Tell `check` that an input is what a perfect prediction would give.

    Args:
        tensor: Values of the prediction's shape, or class labels.
        ignore_index: The label that marks an element as unlabelled.
    """
    index = None if ignore_index is None else whole_number(ignore_index, "ignore_index")
    return _mark(tensor, Stated("target", ignore_index=index))


def as_data(tensor: Tensor) -> Tensor:
    """Tell `check` that an input is neither a prediction, a target nor a mask."""
    return _mark(tensor, Stated("data"))


def _mark(tensor: Tensor, stated: Stated) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"`tensor` must be a tensor, got {type(tensor).__name__}. In a list or a dict, mark "
            "each tensor."
        )
    alias = tensor.detach()
    setattr(alias, _ATTRIBUTE, stated)
    return alias


def stated_roles(inputs: Inputs) -> dict[str, Stated]:
    return {name: getattr(t, _ATTRIBUTE) for name, t in inputs.items() if hasattr(t, _ATTRIBUTE)}

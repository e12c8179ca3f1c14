"""Checks on arguments. They read shapes, dtypes and Python values, never a tensor's contents."""

from collections.abc import Sequence
from math import inf
from numbers import Real
from typing import Literal, get_args

import torch
from torch import Tensor

from setpoint._validate import one_of

Reduction = Literal["mean", "weighted_mean", "sample_mean", "sum", "none"]
Weight = float | Tensor | None

REDUCTIONS = get_args(Reduction)
POOLED_REDUCTIONS = ("mean", "weighted_mean", "sample_mean", "none")
# Maps with shorter sides may really be 3 wide.
_LEAST_SIDE = 8


class NotATensorError(TypeError):
    """An input is something else."""


def check_tensor(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise NotATensorError(
            f"{name} must be a tensor, got {type(value).__name__}. Convert it with torch.as_tensor."
        )
    if value.dtype.is_complex:
        raise TypeError(f"{name} must be real, got {value.dtype}. Use torch.view_as_real.")


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # `to` takes microseconds even when it has nothing to do, which shows on small inputs.
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def working_dtype(**tensors: Tensor) -> torch.dtype:
    """What a loss computes in: float64 if one of the tensors is, and otherwise float32."""
    dtype = torch.float32
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
        if tensor.dtype == torch.float64:
            dtype = torch.float64
    return dtype


def upcast(**tensors: Tensor) -> list[Tensor]:
    dtype = working_dtype(**tensors)
    return [cast(tensor, dtype) for tensor in tensors.values()]


def matched(**tensors: Tensor) -> list[Tensor]:
    """`upcast` for tensors that must have one shape."""
    values = list(tensors.values())
    for tensor in values:  # The usual case is quick, which shows beside torch's single kernels.
        if (
            type(tensor) is not Tensor
            or tensor.dtype != torch.float32
            or tensor.shape != values[0].shape
        ):
            values = upcast(**tensors)
            check_equal_shapes(**tensors)
            break
    return values


def check_equal_shapes(**tensors: Tensor) -> None:
    first, *others = tensors.values()
    for other in others:
        if other.shape != first.shape:
            shapes = " and ".join([f"{name} {tuple(x.shape)}" for name, x in tensors.items()])
            raise ValueError(
                f"Shapes must be equal, got {shapes}. Broadcasting would compare the wrong "
                "elements: squeeze, reshape or expand one of them."
            )


def fits(tensor: Tensor, shape: Sequence[int]) -> bool:
    """Whether `tensor` broadcasts to `shape` without enlarging it."""
    sizes = zip(tensor.shape[::-1], shape[::-1], strict=False)
    return tensor.ndim <= len(shape) and all(own == 1 or own == size for own, size in sizes)


def broadcast(name: str, tensor: Tensor, shape: Sequence[int], maps: bool = False) -> Tensor:
    """A mask or weight expanded to `shape`, which it must not enlarge.

    Only images and volumes allow it fewer axes: one fewer lacks the channels, and the spatial axes
    alone are shared by the batch. `maps` says that three axes are `(B, H, W)`. Elsewhere it could
    mean the samples as well as the last axes, and whether it fits them must not decide.
    """
    if tensor.shape == shape:
        return tensor
    given, missing = tuple(tensor.shape), len(shape) - tensor.ndim
    remedy = "Give it as many axes, with size 1 wherever it should repeat."
    if len(shape) >= 4 and missing == 1:
        tensor = tensor.unsqueeze(1)
        remedy = (
            "With one axis fewer it is read as each sample's pixels. For one value per channel "
            "add a batch axis with `[None]`, and for channels that come last use `[..., None]`."
        )
    elif missing > 0 and tensor.numel() != 1 and (tensor.ndim < 2 or not (maps or len(shape) >= 4)):
        new_axes = ", ".join(["None"] * missing)
        raise ValueError(
            f"{name} must broadcast to {tuple(shape)} in one way only, got shape {given}, whose "
            f"first axis could be the batch or a later one. {remedy} Use `[:, {new_axes}]` if it "
            f"starts with the batch, and `[{new_axes}]` if not."
        )
    if not fits(tensor, shape):
        raise ValueError(
            f"{name} must broadcast to {tuple(shape)} without enlarging it, got shape {given}. "
            f"{remedy}"
        )
    return tensor.expand(shape)


def check_mask(mask: Tensor) -> None:
    check_tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(
            f"mask must be boolean (True is valid), got {mask.dtype}. Pass `mask > 0`, or give "
            "soft values as `weight`."
        )


def check_weight(weight: Weight) -> None:
    if weight is None:
        return
    if isinstance(weight, Tensor):
        check_tensor("weight", weight)
    elif isinstance(weight, bool) or not isinstance(weight, (float, int, Real)):
        raise TypeError(
            f"weight must be a number or a tensor, got {type(weight).__name__}. "
            "Convert it with torch.as_tensor."
        )
    elif not -inf < weight < inf:
        raise ValueError(f"weight must be finite, got {weight}.")


def check_reduction(reduction: str, pooled: bool = False) -> None:
    if pooled and reduction == "sum":
        raise ValueError(
            f"reduction must be one of {POOLED_REDUCTIONS}, got 'sum': this loss is not a mean "
            "of elements. Use 'none' and sum the samples' values."
        )
    one_of(reduction, "reduction", POOLED_REDUCTIONS if pooled else REDUCTIONS)


def check_images(name: str, images: Tensor) -> None:
    if images.ndim != 3 and images.ndim != 4:
        remedy = " For a single (H, W) image, use `[None, None]`." if images.ndim == 2 else ""
        raise ValueError(
            f"{name} must have shape (B, C, H, W) or (B, H, W), got {tuple(images.shape)}.{remedy}"
        )
    check_channels_first(name, images)


def check_channels_first(name: str, images: Tensor) -> None:
    """Refuse `(..., H, W, 3)`, which would be read as many images that are 3 pixels wide."""
    height, width, last = images.shape[-3:]
    if (last == 1 or last == 3) and height >= _LEAST_SIDE and width >= _LEAST_SIDE:
        remedy = ".movedim(-1, 0)[None]" if images.ndim == 3 else ".movedim(-1, 1)"
        raise ValueError(
            f"{name} must have its channels on axis 1, got shape {tuple(images.shape)}, where "
            f"they seem to come last. Use `{remedy}`."
        )

"""Checks on arguments. They read shapes, dtypes and Python values, never a tensor's contents."""

from collections.abc import Sequence
from math import inf
from numbers import Real
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from setpoint._validate import one_of

Reduction = Literal["mean", "weighted_mean", "sample_mean", "sum", "none"]
Weight = float | Tensor | None

REDUCTIONS = get_args(Reduction)
POOLED_REDUCTIONS = ("mean", "weighted_mean", "sample_mean", "none")
# Maps with shorter sides may really be 3 wide.
_LEAST_SIDE = 8


def check_tensor(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a tensor, got {type(value).__name__}. Convert it with torch.as_tensor."
        )
    if value.dtype.is_complex:
        raise TypeError(f"{name} must be real, got {value.dtype}. Use torch.view_as_real.")


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # `to` takes microseconds even when it has nothing to do, which shows on small inputs.
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def constant(values: Any, like: Tensor) -> Tensor:
    """Python numbers, in sequences of any depth, with the dtype and device of `like`.

    An accelerator fills them in. A copy from the host would either wait for the device or outlive
    its source, and cannot be captured in a CUDA graph.
    """
    if like.is_cpu or torch.compiler.is_compiling():
        return torch.tensor(values, dtype=like.dtype, device=like.device)
    depth = torch.tensor(values, device="cpu").ndim
    if depth == 0:
        return like.new_full((), values)
    if depth > 1:
        return torch.stack([constant(row, like) for row in values])
    numbers = [float(value) for value in values]
    filled = {number: like.new_full((), number) for number in set(numbers)}
    return torch.stack([filled[number] for number in numbers])


def upcast(**tensors: Tensor) -> list[Tensor]:
    """The tensors in float64 if one of them is, and otherwise in float32."""
    return _upcast(tensors)


def _upcast(tensors: dict[str, Tensor]) -> list[Tensor]:
    dtype, as_given = torch.float32, True
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dtype != torch.float32:
            check_tensor(name, tensor)
            dtype, as_given = torch.float64 if tensor.dtype == torch.float64 else dtype, False
    return list(tensors.values()) if as_given else [cast(x, dtype) for x in tensors.values()]


def matched(**tensors: Tensor) -> list[Tensor]:
    """`upcast` for tensors that must have one shape."""
    values = _upcast(tensors)
    shape = values[0].shape
    for value in values[1:]:
        if value.shape != shape:
            shapes = " and ".join([f"{name} {tuple(x.shape)}" for name, x in tensors.items()])
            raise ValueError(
                f"Shapes must be equal, got {shapes}. Broadcasting would compare the wrong "
                "elements: squeeze, reshape or expand one of them."
            )
    return values


def fits(tensor: Tensor, shape: Sequence[int]) -> bool:
    """Whether `tensor` broadcasts to `shape` without enlarging it."""
    sizes = zip(tensor.shape[::-1], shape[::-1], strict=False)
    return tensor.ndim <= len(shape) and all(own == 1 or own == size for own, size in sizes)


def broadcast(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A mask or weight expanded to `shape`, which it must not enlarge."""
    return tensor if tensor.shape == shape else aligned(name, tensor, shape).expand(shape)


def aligned(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A mask or weight with its axes where broadcasting to `shape` needs them.

    On images and volumes, one with an axis fewer lacks the channels. Any other has the last axes.
    Only the number of axes decides, so that no meaning changes when two sizes happen to be equal.
    """
    per_pixel = len(shape) >= 4 and tensor.ndim == len(shape) - 1
    result = tensor.unsqueeze(1) if per_pixel else tensor
    if not fits(result, shape):
        reading = (
            "With one axis fewer it is read as each sample's pixels. For one value per channel "
            "add a batch axis with `[None]`, and for channels that come last use `[..., None]`."
            if per_pixel
            else "Give it as many axes, with size 1 wherever it should repeat."
        )
        raise ValueError(
            f"{name} must broadcast to {tuple(shape)} without enlarging it, got shape "
            f"{tuple(tensor.shape)}. {reading}"
        )
    return result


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

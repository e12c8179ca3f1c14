"""Checks on arguments. They read shapes, dtypes and Python values, never a tensor's contents."""

from collections.abc import Collection, Sequence
from math import inf
from numbers import Integral, Real
from typing import Any, Literal, get_args

import torch
from torch import Tensor

Reduction = Literal["mean", "weighted_mean", "sample_mean", "sum", "none"]
Weight = float | Tensor | None

REDUCTIONS = get_args(Reduction)
POOLED_REDUCTIONS = ("mean", "weighted_mean", "sample_mean", "none")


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
    dtype = torch.float32
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
        if tensor.dtype == torch.float64:
            dtype = torch.float64
    return [cast(tensor, dtype) for tensor in tensors.values()]


def matched(**tensors: Tensor) -> list[Tensor]:
    """`upcast` for tensors that must have one shape."""
    values = upcast(**tensors)
    for value in values:
        if value.shape != values[0].shape:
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
    """`tensor` expanded to `shape`, which it must not enlarge."""
    if tensor.shape == shape:
        return tensor
    if not fits(tensor, shape):
        raise ValueError(
            f"{name} must broadcast to {tuple(shape)} without enlarging it, got shape "
            f"{tuple(tensor.shape)}. Give it an axis of size 1 wherever it should repeat."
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
    elif not isinstance(weight, (float, int, Real)):
        raise TypeError(
            f"weight must be a number or a tensor, got {type(weight).__name__}. "
            "Convert it with torch.as_tensor."
        )
    elif not -inf < weight < inf:
        raise ValueError(f"weight must be finite, got {weight}.")


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}.")


def check_reduction(reduction: str, pooled: bool = False) -> None:
    if pooled and reduction == "sum":
        raise ValueError(
            f"reduction must be one of {POOLED_REDUCTIONS}, got 'sum': this loss is not a mean "
            "of elements. Use 'none' and sum the samples' values."
        )
    check_choice("reduction", reduction, POOLED_REDUCTIONS if pooled else REDUCTIONS)


def check_positive(name: str, value: float) -> None:
    if not isinstance(value, (float, int, Real)) or not 0 < value < inf:
        raise ValueError(f"{name} must be a finite number above 0, got {value!r}.")


def check_fraction(name: str, value: float) -> None:
    if not isinstance(value, (float, int, Real)) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}.")


def check_count(name: str, value: int) -> None:
    if not isinstance(value, (int, Integral)) or value < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, got {value!r}.")


def check_images(name: str, images: Tensor) -> None:
    if images.ndim != 3 and images.ndim != 4:
        raise ValueError(
            f"{name} must have shape (B, C, H, W) or (B, H, W), got {tuple(images.shape)}. "
            "For a single (H, W) image, add a batch axis with `[None]`."
        )

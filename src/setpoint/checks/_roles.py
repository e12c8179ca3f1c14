"""What each input is, judged by its values, shape and name, so that probes can respect it."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from setpoint.checks._outcome import Inputs
from setpoint.checks._tree import is_finite

_TARGET_WORDS = {"target", "targets", "label", "labels", "y", "gt", "true", "truth", "tgt"}


def words(name: str) -> set[str]:
    """The words of an input's own name: `batch['valid_mask']` has `valid` and `mask`."""
    identifiers = re.findall(r"[A-Za-z_]\w*", name) or [""]
    return set(re.findall(r"[a-z]+", identifiers[-1].lower()))


def is_named_as_target(name: str) -> bool:
    return bool(words(name) & _TARGET_WORDS)


def noise(like: Tensor, seed: int = 0) -> Tensor:
    """Uniform numbers in [0, 1) that leave the global generator alone."""
    generator = torch.Generator().manual_seed(seed + 7919)
    values = torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.to(like) if like.is_floating_point() else values.to(like.device)


def bounds(tensor: Tensor) -> tuple[float, float]:
    """The least and greatest finite value."""
    if not is_finite(tensor):
        tensor = tensor[tensor.isfinite()]
    return (float(tensor.min()), float(tensor.max())) if tensor.numel() else (0.0, 0.0)


def magnitude(tensor: Tensor) -> float:
    """The typical size of an element, or 1 if they are all 0."""
    return float(tensor.nan_to_num(0, 0, 0).abs().float().mean().nan_to_num(0)) or 1.0


def is_binary(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool or bool(((tensor == 0) | (tensor == 1)).all())


def simplex_axis(tensor: Tensor) -> int | None:
    """The axis along which `tensor` is a probability distribution."""
    low, high = bounds(tensor)
    if low < 0 or high > 1:
        return None
    for axis in (1, tensor.ndim - 1):
        if 0 <= axis < tensor.ndim and tensor.shape[axis] > 1:
            sums = tensor.sum(axis).float()
            if torch.allclose(sums, torch.ones_like(sums), atol=1e-3):
                return axis
    return None


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


@dataclass(frozen=True)
class Role:
    """A prediction and what it is compared with.

    Attributes:
        target: The input of the prediction's shape, or the labels.
        class_axis: The axis of the prediction that `target` indexes, if it holds labels.
        simplex: The axis along which the prediction, or its `exp` if `logarithmic`, sums to 1.
        probability: Whether the prediction must stay in [0, 1].
    """

    name: str
    target: str | None
    class_axis: int | None
    simplex: int | None
    logarithmic: bool
    probability: bool


def find_roles(inputs: Inputs, predictions: list[str], masks: set[str]) -> list[Role]:
    others = [name for name in inputs if name not in predictions and name not in masks]
    others.sort(key=lambda name: not is_named_as_target(name))
    roles: list[Role] = []
    for name in predictions:
        pred, taken = inputs[name], {role.target for role in roles}
        low, high = bounds(pred)
        # Views or scales in a list share a target. A mean and a variance do not.
        alike = (
            name[-2:-1].isdigit() and (low < 0) == (bounds(inputs[predictions[0]])[0] < 0)
            if roles
            else False
        )
        free = [n for n in others if n not in taken] + (others if alike else [])
        target, class_axis = _find_target(pred, {other: inputs[other] for other in free})
        logarithmic = high <= 0 and simplex_axis(pred.exp()) is not None
        simplex = simplex_axis(pred.exp() if logarithmic else pred)
        classifies = target is not None and (class_axis is not None or is_binary(inputs[target]))
        named = any(word.startswith("prob") for word in words(name))
        heatmap = pred.ndim > 2 and simplex_axis(pred.flatten(-2)) is not None
        is_distribution = simplex is not None or heatmap
        probability = low >= 0 and high <= 1 and (classifies or named or is_distribution)
        roles.append(Role(name, target, class_axis, simplex, logarithmic, probability))
    return roles


def _find_target(pred: Tensor, others: Inputs) -> tuple[str | None, int | None]:
    for name, other in others.items():
        if squeezed(other.shape) == squeezed(pred.shape):
            return name, None
        if other.numel() and torch.equal(other, other.long().to(other.dtype)):
            for axis in (1, pred.ndim - 1) if pred.ndim > 1 else ():
                rest = (*pred.shape[:axis], *pred.shape[axis + 1 :])
                if squeezed(other.shape) == squeezed(rest):
                    return name, axis
    return None, None

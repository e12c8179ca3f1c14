"""What kind of values a tensor holds, others of that kind, and how shapes line up."""

from collections.abc import Callable

import torch
from torch import Tensor

from setpoint.checks.running._tensors import Inputs, is_finite


def noise(like: Tensor, seed: int = 0) -> Tensor:
    """Uniform numbers in [0, 1) that leave the global generator alone."""
    generator = torch.Generator().manual_seed(seed + 7919)
    values = torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.to(like) if like.is_floating_point() else values.to(like.device)


def bounds(tensor: Tensor) -> tuple[float, float]:
    """The least and greatest finite value."""
    tensor = tensor if is_finite(tensor) else tensor[tensor.isfinite()]
    return (float(tensor.min()), float(tensor.max())) if tensor.numel() else (0.0, 0.0)


def magnitude(tensor: Tensor) -> float:
    """The typical size of an element, or 1 if they are all 0."""
    return float(tensor.nan_to_num(0, 0, 0).abs_().float().mean().nan_to_num(0)) or 1.0


def is_binary(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool or bool(((tensor == 0) | (tensor == 1)).all())


def is_whole(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or torch.equal(tensor, tensor.round())


def in_unit_range(tensor: Tensor) -> bool:
    low, high = bounds(tensor)
    return low >= 0 and high <= 1


def simplex_axis(tensor: Tensor) -> int | None:
    """The axis along which `tensor` is a probability distribution."""
    is_table = tensor.ndim > 1 and in_unit_range(tensor)
    axes = [axis for axis in (1, tensor.ndim - 1) if is_table and tensor.shape[axis] > 1]
    return next((d for d in axes if ((tensor.sum(d).float() - 1).abs() < 1e-3).all()), None)


def other_values(tensor: Tensor) -> Tensor:
    """Different values of the same kind."""
    low, high = bounds(tensor)
    if is_binary(tensor):
        return (tensor == 0).to(tensor.dtype)
    if is_whole(tensor):
        second = tensor.where(tensor != high, tensor.min()).max()
        return torch.where(tensor == high, second, tensor.max())
    if in_unit_range(tensor):
        return 0.999 - 0.3 * noise(tensor)
    return high + (high - low) * noise(tensor) if high > 0 else low * (1 + noise(tensor))


def off_kinks(tensor: Tensor) -> Tensor:
    """Move off exact zeros, ones and ties, where either one-sided slope is a right answer."""
    shift = tensor.nan_to_num(0, 0, 0).masked_fill_(tensor == 0, -magnitude(tensor))
    return shift.mul_(noise(tensor).add_(0.5).mul_(-1e-3)).add_(tensor)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def class_axes(pred: Tensor, labels: Tensor) -> list[int]:
    """The axes of `pred` that `labels` could index, judged by shape."""
    axes = [axis for axis in (1, pred.ndim - 1) if pred.ndim > 1 and pred.shape[axis] > 1]
    rests = {axis: squeezed((*pred.shape[:axis], *pred.shape[axis + 1 :])) for axis in axes}
    # The logits of tokens often come with the batch and the sequence in one axis.
    shapes = squeezed(labels.shape), (labels.numel(),) * (pred.ndim == 2) or None
    return [axis for axis, rest in rests.items() if rest in shapes and is_whole(labels)]


def spread(mask: Tensor, shape: torch.Size) -> Tensor | None:
    """Expand `mask` to `shape`, lining it up as a loss would."""
    if (missing := len(shape) - mask.ndim) < 0:
        axis = next((d for d in (1, -1) if mask.ndim > 1 and mask.shape[d] == 1), None)
        return None if axis is None else spread(mask.squeeze(axis), shape)
    ones = (1,) * missing
    trailing, channels = (*mask.shape, *ones), (*mask.shape[:1], *ones, *mask.shape[1:])
    layouts = (channels, trailing) if mask.ndim > 2 else (trailing, channels)
    for layout in (*layouts, (*ones, *mask.shape)):
        if all(size in (1, full) for size, full in zip(layout, shape, strict=True)):
            return mask.reshape(layout).expand(shape)
    return spread(mask.flatten(), shape) if mask.ndim == 2 and mask.numel() == shape[0] else None


def _along(inputs: Inputs, lead: str, axis: int, change: Callable[[Tensor, int], Tensor]) -> Inputs:
    """Change each input along its own axis that matches `axis` of the input `lead`."""
    shape, changed = inputs[lead].shape, dict(inputs)
    for name, tensor in inputs.items():
        is_prefix = axis == 0 or tensor.shape == shape[: tensor.ndim]
        own = axis if is_prefix else axis - len(shape) + tensor.ndim
        is_batch = own == 0 != axis and tensor.shape[:1] == shape[:1]
        if 0 <= own < tensor.ndim and tensor.shape[own] == shape[axis] and not is_batch:
            changed[name] = change(tensor, own).contiguous()
    return changed


def narrow(inputs: Inputs, lead: str, axis: int, length: int) -> Inputs:
    """The stretch in which most values vary, since sparse data is one filler in most places."""
    counts = torch.zeros(inputs[lead].shape[axis], dtype=torch.int64, device="cpu")

    def count(tensor: Tensor, own: int) -> Tensor:
        varies = (values := tensor.nan_to_num(0)) != values.roll(1)
        counts.add_(varies.movedim(own, 0)[..., None].flatten(1).sum(1, dtype=torch.int32).cpu())
        return tensor

    _along(inputs, lead, axis, count)
    start = int(counts.unfold(0, length, 1).sum(1).argmax())
    return _along(inputs, lead, axis, lambda tensor, own: tensor.narrow(own, start, length))


def tile(inputs: Inputs, lead: str, axis: int, times: int) -> Inputs:
    return _along(inputs, lead, axis, lambda tensor, d: torch.cat([tensor] * times, d))


def crop(inputs: Inputs, lead: str, batch: int, side: int) -> Inputs:
    """A part of the inputs, with all classes. It is not square, which would hide a swap."""
    pred = inputs[lead]
    classes = {axis for tensor in inputs.values() for axis in class_axes(pred, tensor)}
    whole = {*classes, simplex_axis(pred), simplex_axis(pred.exp()), 1 if pred.ndim > 3 else None}
    lengths = [batch, *[side] * (pred.ndim - 2), side + side // 4]
    for axis, length in enumerate(lengths[: pred.ndim]):
        if pred.shape[axis] > length and axis not in whole:
            inputs = narrow(inputs, lead, axis, length)
    return inputs

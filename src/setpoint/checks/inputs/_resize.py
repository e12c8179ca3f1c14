"""Cropping and tiling all inputs together, along an axis of the prediction."""

from collections.abc import Callable

import torch
from torch import Tensor

from setpoint.checks.inputs._values import class_axes, is_whole, simplex_axis
from setpoint.checks.running._tensors import Inputs


def _matching_axis(tensor: Tensor, pred: Tensor, axis: int) -> int | None:
    """The axis of `tensor` that runs along `axis` of `pred`."""
    from_right = axis - pred.ndim + tensor.ndim
    if axis == 0:
        options = [0]
    elif tensor.shape == pred.shape[: tensor.ndim]:
        options = [axis]
    else:
        # The leading axis of a tensor with the batch's length is the batch.
        options = [from_right] if from_right > 0 or tensor.shape[:1] != pred.shape[:1] else []
    fits = (d for d in options if 0 <= d < tensor.ndim and tensor.shape[d] == pred.shape[axis])
    return next(fits, None)


def _along(inputs: Inputs, lead: str, axis: int, change: Callable[[Tensor, int], Tensor]) -> Inputs:
    axes = {name: _matching_axis(tensor, inputs[lead], axis) for name, tensor in inputs.items()}
    return inputs | {n: change(inputs[n], d).contiguous() for n, d in axes.items() if d is not None}


def narrow(inputs: Inputs, lead: str, axis: int, start: int, length: int) -> Inputs:
    return _along(inputs, lead, axis, lambda tensor, d: tensor.narrow(d, start, length))


def tile(inputs: Inputs, lead: str, axis: int, times: int) -> Inputs:
    return _along(inputs, lead, axis, lambda tensor, d: torch.cat([tensor] * times, d))


def crop(inputs: Inputs, lead: str, batch: int, side: int) -> Inputs:
    """The middle of the inputs: at most `batch` samples, and about `side` along other axes.

    Classes and channels stay whole. The last axis is longer, since a square hides a swap of axes.
    """
    pred = inputs[lead]
    classes = {axis for t in inputs.values() for axis in class_axes(pred, t) if is_whole(t)}
    whole = {*classes, simplex_axis(pred), simplex_axis(pred.exp()), 1 if pred.ndim > 3 else None}
    lengths = [batch, *[side] * (pred.ndim - 2), side + side // 4]
    for axis, (size, length) in enumerate(zip(pred.shape, lengths, strict=False)):
        if size > length and axis not in whole:
            inputs = narrow(inputs, lead, axis, (size - length) // 2, length)
    return inputs

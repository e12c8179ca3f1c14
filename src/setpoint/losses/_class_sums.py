"""The sums over pixels that the Dice loss is made of."""

from typing import Any

import torch
from torch import Tensor

from setpoint.losses._core.execution import is_batched
from setpoint.losses._core.fusing import can_fuse, plain_gradients
from setpoint.losses._core.masks import compared, keep, keep_, stored
from setpoint.losses._core.selection import spread
from setpoint.losses._labels import Labelled, LabelRange, looked_up

# Up to this many, products with one-hot labels cost less than looking each label up.
_FEW_CLASSES = 6


def class_sums(batch: Labelled) -> tuple[Tensor, Tensor, Tensor]:
    """`sum(p y)`, `sum(p)` and `sum(y)` for each class, and for each sample if that is asked."""
    logits, labels, pixels = batch
    valid, weight, per_sample = pixels.valid, pixels.weight, pixels.per_sample
    assert valid is not None
    classes = logits.shape[1]
    if labels.is_floating_point() or classes <= _FEW_CLASSES or torch.compiler.is_compiling():
        labels = labels if labels.is_floating_point() else _one_hot(labels, valid, classes)
        true = _over_pixels(pixels.weighted(labels), per_sample)
    else:
        with LabelRange(classes):
            true = _by_label(valid if weight is None else weight, labels, classes, per_sample)
    if classes > 1 and weight is None and can_fuse(logits, valid, labels):
        overlap, predicted = _FusedSums.apply(logits, labels, valid, per_sample)
    else:
        overlap, predicted = _plain(logits, labels, valid, weight, per_sample)
    return overlap, predicted, true


def _one_hot(labels: Tensor, valid: Tensor, classes: int) -> Tensor:
    # Numbered from 1, so that an ignored pixel's 0 matches no class.
    numbers = torch.arange(1, classes + 1, dtype=valid.dtype, device=valid.device)
    labels, numbers = looked_up(numbers, labels) * valid, spread(numbers[None], labels)
    if torch.compiler.is_compiling():  # compared inside each kernel, and never written out
        return (stored(labels) == numbers).to(valid.dtype)
    return compared(torch.eq, labels, numbers)


def _plain(
    logits: Tensor, labels: Tensor, valid: Tensor, weight: Tensor | None, per_sample: bool
) -> tuple[Tensor, Tensor]:
    logits = keep(logits, valid)
    p = logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
    return _sums(p * (valid if weight is None else weight), labels, per_sample)[:2]


def _sums(p: Tensor, labels: Tensor, per_sample: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`sum(p y)`, `sum(p)`, and each pixel's `p y`."""
    if labels.is_floating_point():
        hits = p * labels
        return _over_pixels(hits, per_sample), _over_pixels(p, per_sample), hits
    hits = p.gather(1, labels)
    return _by_label(hits, labels, p.shape[1], per_sample), _over_pixels(p, per_sample), hits


def _by_label(values: Tensor, labels: Tensor, classes: int, per_sample: bool) -> Tensor:
    """The sum of `values` over the pixels of each label.

    Each row has its own bins. One bin for a whole image would lose precision, and make a GPU's
    threads wait for each other.
    """
    if labels.ndim == 2:
        values, labels = values.unsqueeze(-1), labels.unsqueeze(-1)
    bins = values.new_zeros((*labels.shape[:-1], classes)).scatter_add(-1, labels, values)
    return _over_pixels(bins.transpose(1, -1), per_sample)


def _over_pixels(values: Tensor, per_sample: bool) -> Tensor:
    axes = (*(() if per_sample else (0,)), *range(2, values.ndim))
    return values.sum(axes) if axes else values.clone()


class _FusedSums(torch.autograd.Function):
    """`_plain` for several classes, in fewer passes over the logits, most of them in place."""

    setpoint_repeatable = True  # an objective may run this backward to measure a gradient

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, valid: Tensor, per_sample: bool
    ) -> tuple[Tensor, Tensor]:
        p = keep_(logits.softmax(1), valid)
        overlap, predicted, hits = _sums(p, labels, per_sample)
        ctx.per_sample = per_sample
        ctx.save_for_backward(logits, labels, valid, p, hits)
        return overlap, predicted

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, valid, p, hits = ctx.saved_tensors
        if torch.is_grad_enabled() or is_batched(grads[0]):
            (gradient,) = plain_gradients(
                lambda x: _plain(x, labels, valid, None, ctx.per_sample), [logits], grads
            )
            return gradient, None, None, None
        of_overlap, of_predicted = [spread(x if ctx.per_sample else x[None], p) for x in grads]
        # `p` times the gradient of `p`, and then the rest of the softmax's derivative.
        gradient = p * of_predicted
        if labels.is_floating_point():
            gradient.addcmul_(hits, of_overlap)
        else:
            gradient.scatter_add_(1, labels, of_overlap.expand_as(p).gather(1, labels).mul_(hits))
        shared = gradient.sum(1, keepdim=True)
        return gradient.addcmul_(p, shared, value=-1), None, None, None

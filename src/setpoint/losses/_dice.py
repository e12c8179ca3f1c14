"""The Dice and Tversky losses."""

from typing import Any

import torch
from torch import Tensor

from setpoint._validate import flag, non_negative_number
from setpoint.losses._core.arguments import Reduction, Weight
from setpoint.losses._core.execution import is_plain_backward, is_plain_eager
from setpoint.losses._core.fusing import can_fuse, plain_gradients
from setpoint.losses._core.masks import as_numbers, keep, keep_, times
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import nonzero, spread
from setpoint.losses._labels import ClassWeight, Labelled, explaining_range, labelled

# Makes the loss 0, with a finite gradient, for a class that is neither labelled nor predicted.
_LEAST_SMOOTHING = 1e-18
_sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input


def dice_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    alpha: float = 0.5,
    beta: float = 0.5,
    smooth: float = 0.0,
    skip_absent: bool = False,
    multilabel: bool = False,
    ignore_index: int = -100,
    class_weight: ClassWeight = None,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`sum(abs(p - y)) / sum(p + y)` over the valid pixels, averaged over the classes.

    `p` is the softmax of the logits, and `y` the label's probability. On hard labels this is the
    usual `1 - 2 sum(p y) / sum(p + y)`, and on soft ones it is 0 where `p` equals `y` (Wang et al.,
    2023). With one channel, `p` is the sigmoid and only label 1 is scored. The arguments that are
    not listed here are those of `cross_entropy`.

    Args:
        alpha: The cost of false positives in Tversky's form, `1 - TP / (TP + alpha FP + beta FN)`.
        beta: The cost of false negatives. With both at 1, the loss is 1 minus the IoU.
        smooth: Added above and below the line of the Dice fraction.
        skip_absent: Average over the classes that have a labelled pixel. Otherwise each other
            class adds a loss of 1, which has no gradient unless `smooth` is above 0. A sample
            with no class left counts as empty.
        multilabel: Each channel is a binary problem, and the loss is the mean over the channels.
        ignore_index: The label of the pixels that do not count. If it is a class, that is left out
            of the average.
        class_weight: One weight for each channel, in the average. 0 leaves a class out.
        weight: Weighs the sums, and multiplies the loss by its own mean.
        reduction: As for `rmse_loss`.
    """
    alpha, beta = non_negative_number(alpha, "alpha"), non_negative_number(beta, "beta")
    smooth, skip_absent = non_negative_number(smooth, "smooth"), flag(skip_absent, "skip_absent")
    arguments = logits, labels, multilabel, ignore_index, class_weight, mask, weight, reduction
    batch = labelled(*arguments, pooled=True)
    logits, labels, pixels, is_binary, *_ = batch
    shares = times(batch.class_weight, _scored_classes(batch))
    inputs = logits, labels, pixels.valid, pixels.weight, is_binary, pixels.per_sample
    sums = _FusedSums.apply if pixels.weight is None and can_fuse(logits, labels) else _sums
    gap, predicted, true = explaining_range(batch, sums, *inputs)

    # With `gap = FP + FN`, `predicted = TP + FP` and `true = TP + FN`, both lines are doubled.
    errors, sizes = gap, predicted + (true + (smooth + _LEAST_SMOOTHING))
    if alpha != 0.5 or beta != 0.5:
        # Rounding can take either part below 0.
        surplus = predicted - true
        errors = alpha * (gap + surplus).clamp_min(0) + beta * (gap - surplus).clamp_min(0)
        sizes = (predicted + true - gap).clamp_min(0) + errors + (smooth + _LEAST_SMOOTHING)
    losses = errors / sizes
    if skip_absent:
        shares = times(shares, true.detach().sign())
    if shares is None:
        return pixels.pool(losses.mean(-1) if logits.shape[1] > 1 else losses.sum(-1))
    total = shares.sum(-1)
    return pixels.pool(
        (losses * shares).sum(-1) / nonzero(total), total.sign() if skip_absent else None
    )


def _scored_classes(batch: Labelled) -> Tensor | None:
    """0 for the class that is ignored, or for a channel with no valid label, and 1 for the rest."""
    logits, _, pixels, is_binary, ignore_index, _ = batch
    classes = logits.shape[1]
    if not is_binary and 0 <= ignore_index < classes:
        return (torch.arange(classes, device=logits.device) != ignore_index).to(logits.dtype)
    if is_binary and classes > 1 and pixels.valid is not None:
        return _over_pixels(as_numbers(pixels.valid).to(logits.dtype), pixels.per_sample).sign()
    return None


def _one_hot(labels: Tensor, valid: Tensor | None, like: Tensor) -> Tensor:
    assert valid is not None
    zeros, ones = torch.zeros_like(like), as_numbers(valid).to(like.dtype)
    # `vmap` has no rule for a scatter in place.
    return (zeros.scatter_ if is_plain_eager() else zeros.scatter)(1, keep(labels, valid), ones)


def _over_pixels(values: Tensor, per_sample: bool) -> Tensor:
    axes = (*(() if per_sample else (0,)), *range(2, values.ndim))
    return values.sum(axes) if axes else values.clone()


def _sums(
    logits: Tensor,
    labels: Tensor,
    valid: Tensor | None,
    weight: Tensor | None,
    is_binary: bool,
    per_sample: bool,
) -> tuple[Tensor, ...]:
    """The sums of `abs(p - y)`, `p` and `y` for each class, and for each sample if asked."""
    logits = keep(logits, valid)
    p = keep(logits.sigmoid() if is_binary else logits.softmax(1), valid)
    y = labels if labels.is_floating_point() else _one_hot(labels, valid, logits)
    parts = (p - y).abs(), p, y
    return tuple([_over_pixels(x if weight is None else x * weight, per_sample) for x in parts])


class _FusedSums(torch.autograd.Function):
    """`_sums` without weights, in fewer passes over the logits, most of them in place."""

    setpoint_repeatable = True  # an objective may run this backward to measure a gradient

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        logits, labels, valid, _, is_binary, per_sample = inputs
        p = keep_(logits.sigmoid() if is_binary else logits.softmax(1), valid)
        is_soft = labels.is_floating_point()
        y = labels if is_soft else _one_hot(labels, valid, logits)
        predicted, true = _over_pixels(p, per_sample), _over_pixels(y, per_sample)
        # `abs(p - y)` is `p + y - 2 min(p, y)`, and for a label of 0 or 1 that minimum is `p y`.
        overlap = p.minimum(y) if is_soft else y.mul_(p)
        gap = (predicted + true).sub_(_over_pixels(overlap, per_sample), alpha=2).clamp_min_(0)
        ctx.settings = is_binary, per_sample
        ctx.save_for_backward(logits, labels, valid, p, None if is_soft else overlap)
        ctx.mark_non_differentiable(true)
        return gap, predicted, true

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, valid, p, overlap = ctx.saved_tensors
        is_binary, per_sample = ctx.settings
        if not is_plain_backward(grads[0]):
            (gradient,) = plain_gradients(
                lambda x: _sums(x, labels, valid, None, is_binary, per_sample)[:2],
                [logits],
                grads[:2],
            )
            return gradient, *[None] * 5
        of_gap, of_predicted = [spread(x if per_sample else x[None], p) for x in grads[:2]]
        if overlap is None:
            of_p = (p - labels).sign_().mul_(of_gap).add_(of_predicted)
            if is_binary:
                return _sigmoid_backward(of_p, p, grad_input=of_p), *[None] * 5
            gradient = of_p.mul_(p)
        else:
            gradient = (p * (of_predicted + of_gap)).addcmul_(overlap, of_gap, value=-2)
        # That was `p` times the gradient of `p`. This is the rest of the softmax's derivative.
        return gradient.addcmul_(p, gradient.sum(1, keepdim=True), value=-1), *[None] * 5


class DiceLoss(Loss, function=dice_loss, pooled=True): ...

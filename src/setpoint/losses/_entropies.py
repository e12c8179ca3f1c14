"""Each pixel's cross-entropy, times the focal discount `(1 - p)^gamma`, for each kind of label.

Each `of_` function returns those losses with their class weights applied. It also returns the class
weight of each pixel's label, if a mean is to divide by their sum.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from setpoint.losses._core.fusing import fast_path
from setpoint.losses._core.masks import keep_
from setpoint.losses._core.selection import Selection, spread
from setpoint.losses._labels import Labelled

Losses = tuple[Tensor, Tensor | None]

# A power below 1 has an infinite slope at 0.
_LEAST_DOUBT = 1e-12
# Beyond this, `log(1 + exp(x))` is `x` even in float64.
_STRAIGHT_FROM = 40.0


def of_indices(batch: Labelled, smoothing: float, gamma: float) -> Losses:
    logits, labels, pixels, _, ignore_index, weights = batch

    def by_torch(pixels: Selection, logits: Tensor, labels: Tensor) -> Tensor:
        # torch skips an ignored pixel, but if that holds a NaN, so does its gradient.
        losses = functional.cross_entropy(
            pixels.keep(logits),
            labels.squeeze(1),
            weights if smoothing else None,
            ignore_index=ignore_index,
            reduction="none",
            label_smoothing=smoothing,
        ).unsqueeze(1)
        return losses * _discount(1 - (-losses).exp(), gamma) if gamma else losses

    def fused(pixels: Selection, logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        logs, labels = logits.log_softmax(1), pixels.keep(labels)
        losses = keep_(logs.gather(1, labels).neg_(), pixels.valid)
        slope = _exp_(logs).scatter_add_(1, labels, logs.new_full((), -1).expand_as(labels))
        keep_(slope, pixels.valid)
        if not gamma:
            return losses, slope
        p = _exp_(-losses)
        doubt, power = _doubt_and_power(1 - p, gamma)
        steepness = torch.addcmul(doubt, p, losses, value=gamma).mul_(power)
        return losses.mul_(doubt).mul_(power), slope, steepness.reciprocal_()

    shares = None
    if weights is not None:
        shares = weights.index_select(0, pixels.keep(labels).flatten()).view(labels.shape)
    inputs = pixels, logits, labels
    if smoothing:  # Each class's part of a smoothed label has that class's weight.
        return by_torch(*inputs), shares
    # On a GPU, torch's own backward has the fewer launches.
    losses = fast_path(by_torch, fused, *inputs) if logits.is_cpu else by_torch(*inputs)
    return losses if shares is None else losses * shares, shares


def of_soft(batch: Labelled, smoothing: float, gamma: float) -> Losses:
    logits, labels, pixels, *_, weights = batch
    if smoothing:
        labels = labels * (1 - smoothing) + smoothing / logits.shape[1]
    if weights is not None:
        labels = labels * spread(weights[None], labels)
    if gamma:
        return _soft(pixels, logits, labels, gamma), None
    return fast_path(_soft, _soft_fused, pixels, logits, labels), None


def _soft(pixels: Selection, logits: Tensor, labels: Tensor, gamma: float = 0.0) -> Tensor:
    logs = _finite(pixels.keep(logits).log_softmax(1))
    if gamma:
        logs = logs * _discount(-logs.expm1(), gamma)
    return pixels.times_valid(-(labels * logs).sum(1, keepdim=True))


def _soft_fused(pixels: Selection, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logs = logits.log_softmax(1)
    losses = _finite(logs).mul_(labels).sum(1, keepdim=True).neg_()
    slope = _exp_(logs).mul_(labels.sum(1, keepdim=True)).sub_(labels)
    return keep_(losses, pixels.valid), keep_(slope, pixels.valid)


def of_binary(batch: Labelled, smoothing: float, gamma: float) -> Losses:
    logits, labels, pixels, *_, weights = batch
    if weights is not None and len(weights) > logits.shape[1]:
        # One weight for each label: as two classes, of which the first has a logit of 0.
        logits = _finite(pixels.keep(logits))
        both = torch.cat([torch.zeros_like(logits), logits], 1)
        soft = torch.cat([1 - labels, labels], 1)
        losses, _ = of_soft(Labelled(both, soft, *batch[2:]), smoothing, 0)
        losses = losses * _binary_discount(logits, labels, gamma) if gamma else losses
        return losses, weights[0].lerp(weights[1], labels)
    labels = labels * (1 - smoothing) + smoothing / 2 if smoothing else labels
    forms = partial(_binary, gamma=gamma), partial(_binary_fused, gamma=gamma)
    losses = fast_path(*forms, pixels, logits, labels)
    shares = None if weights is None else spread(weights[None], logits).expand_as(logits)
    return losses if shares is None else losses * shares, shares


def _binary(pixels: Selection, logits: Tensor, labels: Tensor, *, gamma: float) -> Tensor:
    logits = _finite(pixels.keep(logits))
    losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return pixels.times_valid(losses * _binary_discount(logits, labels, gamma) if gamma else losses)


def _binary_fused(
    pixels: Selection, logits: Tensor, labels: Tensor, *, gamma: float
) -> tuple[Tensor, Tensor]:
    logits = _finite(logits)
    softplus = _exp_(logits.clamp_max(_STRAIGHT_FROM)).log1p_().clamp_min_(logits)
    losses, p = softplus.addcmul_(logits, labels, value=-1), logits.sigmoid_()
    if not gamma:
        return keep_(losses, pixels.valid), keep_(p.sub_(labels), pixels.valid)
    signed = torch.addcmul(p, p, labels, value=-2)
    doubt, power = _doubt_and_power(signed + labels, gamma)
    # The slope is `power * (doubt * (p - label) + gamma * loss * the slope of doubt)`.
    signed.addcmul_(signed, p, value=-1)
    slope = p.sub_(labels).mul_(doubt).addcmul_(signed, losses, value=gamma).mul_(power)
    return keep_(losses.mul_(doubt).mul_(power), pixels.valid), keep_(slope, pixels.valid)


def _binary_discount(logits: Tensor, labels: Tensor, gamma: float) -> Tensor:
    return _discount(torch.addcmul(labels, logits.sigmoid(), 1 - 2 * labels), gamma)


def _discount(doubt: Tensor, gamma: float) -> Tensor:
    """`(1 - p)^gamma`, from `1 - p`."""
    return doubt * doubt if gamma == 2 else doubt.clamp_min(_LEAST_DOUBT).pow(gamma)


def _doubt_and_power(doubt: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Two factors of `_discount`: `1 - p`, which is changed in place, and its power `gamma - 1`."""
    return doubt, doubt if gamma == 2 else doubt.clamp_min_(_LEAST_DOUBT).pow(gamma - 1)


def _finite(logits: Tensor) -> Tensor:
    """So that a class that an infinite logit rules out, times its label of 0, is 0."""
    largest = torch.finfo(logits.dtype).max
    return logits.clamp(-largest, largest)


def _exp_(values: Tensor) -> Tensor:
    """On some CPUs, a product and `exp2` take a third of the time of `exp`."""
    return values.mul_(math.log2(math.e)).exp2_() if values.is_cpu else values.exp_()

"""Logits and labels, as the classification losses take them."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from setpoint._torch import holds
from setpoint._validate import flag, non_negative_number, whole_number
from setpoint.losses._core.arguments import Weight, cast, working_dtype
from setpoint.losses._core.constants import on_device
from setpoint.losses._core.execution import is_plain_eager, savable
from setpoint.losses._core.masks import keep, times
from setpoint.losses._core.selection import Selection, select, without_axis

ClassWeight = Tensor | Sequence[float] | None

# Bicubic resizing takes a mask of 0 and 1 up to 0.45 outside that range. Such labels are clamped.
_OVERSHOOT = 0.45
# How far a pixel's probabilities may sum from 1, as after rounding to bfloat16 or to bytes.
_ROUNDING = 0.02
_UNLABELLED = "If it marks unlabelled pixels, pass it as `ignore_index`."
_FOREGROUND = " If it marks the foreground, pass `labels > 0`."


class Labelled(NamedTuple):
    """A batch whose arguments have been checked."""

    logits: Tensor  # `(B, C, ...)`, upcast. The ignored pixels still hold whatever they held.
    # Class indices `(B, 1, ...)`, with `ignore_index` at the ignored pixels. Or probabilities in
    # the shape of `logits`, as binary labels always are, with 0 there.
    labels: Tensor
    pixels: Selection  # each logit if `is_binary`, and otherwise each pixel `(B, 1, ...)`
    is_binary: bool  # whether each channel is a binary problem of its own
    ignore_index: int
    class_weight: Tensor | None


def labelled(
    logits: Tensor,
    labels: Tensor,
    multilabel: bool,
    ignore_index: int,
    class_weight: ClassWeight,
    mask: Tensor | None,
    weight: Weight,
    reduction: str,
    pooled: bool = False,
) -> Labelled:
    """Check the arguments that the classification losses share."""
    ignore_index = whole_number(ignore_index, "ignore_index")
    multilabel = flag(multilabel, "multilabel")
    class_weight = _checked_class_weight(class_weight, weight)
    logits = cast(logits, working_dtype(logits=logits, labels=labels))
    labels = _with_class_axis(savable(labels), logits, multilabel, ignore_index)

    if multilabel:
        pixels = select(logits, mask, weight, reduction, pooled=pooled)
    else:
        pixels = _select_pixels(logits, mask, weight, reduction, pooled)
    is_binary, valid = multilabel or logits.shape[1] == 1, pixels.valid
    if is_binary or labels.is_floating_point():
        labels, valid = _probabilities(cast(labels, logits.dtype), valid, is_binary, ignore_index)
    else:
        # In uint8, an ignore_index of -100 would equal 156.
        labels = keep(cast(labels, torch.int64), valid, ignore_index)
        valid = labels != ignore_index
    pixels = pixels.over(pixels.like, valid, pixels.given_weight)

    weights = None if class_weight is None else savable(on_device(class_weight, logits))
    # A binary entropy weighs both labels, and a binary Dice has only one class.
    classes = logits.shape[1] if multilabel or pooled else max(logits.shape[1], 2)
    if weights is not None and weights.shape != (classes,):
        raise ValueError(
            f"class_weight must have one value for each of the {classes} classes, got shape "
            f"{tuple(weights.shape)}. For a weight per pixel or sample, use `weight`."
        )
    return Labelled(logits, labels, pixels, is_binary, ignore_index, weights)


def _select_pixels(
    logits: Tensor, mask: Tensor | None, weight: Weight, reduction: str, pooled: bool
) -> Selection:
    """The pixels, as `(B, 1, ...)`."""
    like = logits if logits.shape[1] == 1 else logits.detach()[:, :1]
    if mask is None and not isinstance(weight, Tensor):
        return select(like, None, weight, reduction, pooled=pooled)
    mask = without_axis("mask", mask, logits.shape, 1)
    weight = without_axis("weight", weight, logits.shape, 1)
    pixels = select(like.squeeze(1), mask, weight, reduction, pooled=pooled)
    valid, weight = [
        x if x is None else x.unsqueeze(1) for x in (pixels.valid, pixels.given_weight)
    ]
    return pixels.over(like, valid, weight)


def _with_class_axis(labels: Tensor, logits: Tensor, multilabel: bool, ignore_index: int) -> Tensor:
    shape, given = logits.shape, labels.shape
    if len(shape) < 2 or shape[1] == 0:
        raise ValueError(
            f"logits must have shape (B, C, ...) with classes on axis 1, got {tuple(shape)}. "
            "For binary logits, add that axis with `[:, None]`."
        )
    if multilabel and given != shape:
        raise ValueError(
            f"labels must have the shape of logits, {tuple(shape)}, with multilabel=True, got "
            f"{tuple(given)}. Give each channel its own labels of 0 and 1."
        )
    if multilabel:
        return labels
    if labels.ndim == len(shape) - 1 and labels.ndim > 0:
        labels = labels.unsqueeze(1)
    soft = labels.is_floating_point() and shape[1] > 1
    if labels.shape != (shape if soft else (shape[0], 1, *shape[2:])):
        if given == shape:
            remedy = (
                "For binary logits use `logits[:, None]`, for one-hot labels `.float()`, and for "
                "several labels at a pixel `multilabel=True`."
            )
        elif given == shape[:-1] and len(shape) > 2 and not soft:
            remedy = "If the classes come last, use `logits.movedim(-1, 1)`."
        else:
            remedy = "Give class indices an integer dtype, and both the same batch and map size."
        raise ValueError(
            f"labels must be class indices of shape {(shape[0], *shape[2:])} or probabilities of "
            f"shape {tuple(shape)}, the shape of logits, got {labels.dtype} of shape "
            f"{tuple(given)}. {remedy}"
        )
    if soft and 0 <= ignore_index < shape[1]:
        raise ValueError(
            f"ignore_index={ignore_index} names a class, which needs labels that are class "
            "indices, got probabilities. Use `mask` or `class_weight`."
        )
    return labels


def _probabilities(
    labels: Tensor, valid: Tensor | None, is_binary: bool, ignore_index: int
) -> tuple[Tensor, Tensor | None]:
    """The labels as probabilities, and where they count.

    Labels that are no probabilities raise an error on a CPU in eager mode. Elsewhere that would
    wait for the device or be compiled away, so they all become NaN, and so does the loss.
    """
    if not labels.numel():
        return labels, valid
    can_raise = labels.is_cpu and is_plain_eager()
    # Labels that pass this stricter check hold no ignore_index, and need no masking or clamping.
    may_be_plain = can_raise and valid is None and not 0 <= ignore_index <= 1
    if may_be_plain and holds(labels.amin() >= 0) and holds(labels.amax() <= 1):
        probabilities = labels
    else:
        valid = times(valid, (labels if is_binary else labels[:, :1]) != ignore_index)
        labels = keep(labels, valid)
        least, most = torch.aminmax(labels.detach())
        probabilities = _checked(
            labels.clamp(0, 1),
            (least < -_OVERSHOOT) | (most > 1 + _OVERSHOOT),
            can_raise,
            f"labels must be from 0 to 1, got one outside that range. {_UNLABELLED}{_FOREGROUND}",
        )
    if is_binary:
        return probabilities, valid
    sums = keep(labels.detach().sum(1, keepdim=True), valid, 1)
    return _checked(
        probabilities,
        (sums - 1).abs().amax() > _ROUNDING,
        can_raise,
        f"labels must be probabilities that sum to 1 over the {labels.shape[1]} classes on axis 1, "
        "got a pixel where they do not. If the classes come last, use `.movedim(-1, 1)` on both. "
        "For binary maps use `[:, None]` on both, and for several labels at a pixel "
        "`multilabel=True`. Leave unlabelled pixels out with `mask`.",
    ), valid


def _checked(labels: Tensor, is_bad: Tensor, can_raise: bool, message: str) -> Tensor:
    if not can_raise:
        return labels.masked_fill(is_bad, math.nan)
    if not holds(~is_bad):
        raise ValueError(message)
    return labels


def explaining_range(batch: Labelled, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it, and explain a class index that torch refuses. A GPU asserts later instead."""
    try:
        return function(*arguments)
    except (IndexError, RuntimeError) as error:
        if not re.search("(index|Target).* out of", str(error)):
            raise
        last = batch.logits.shape[1] - 1
        raise ValueError(
            f"labels must be from 0 to {last}, got one outside that range ({error}). {_UNLABELLED}"
            + _FOREGROUND * (last == 1)
        ) from None


def _checked_class_weight(class_weight: ClassWeight, weight: Weight) -> ClassWeight:
    if isinstance(weight, Tensor) and weight.ndim == 1:
        raise ValueError(
            f"weight must not have one axis, got shape {tuple(weight.shape)}: here it weighs "
            "pixels or samples, and in torch classes. Pass one value for each class as "
            "`class_weight`. For one per sample, add an axis of size 1 for each other of logits."
        )
    if class_weight is None or isinstance(class_weight, Tensor):
        return class_weight
    if not hasattr(class_weight, "__len__"):
        raise TypeError(
            f"class_weight must be a tensor or a sequence, got {class_weight!r}. Pass one number "
            "for each class."
        )
    return [non_negative_number(value, "class_weight") for value in class_weight]

"""Logits and labels, as the classification losses take them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from setpoint._validate import non_negative_number, whole_number
from setpoint.losses._core.arguments import (
    Weight,
    broadcast,
    cast,
    check_mask,
    check_tensor,
    constant,
    upcast,
)
from setpoint.losses._core.masks import compared, gate, stored
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, select, without_axis

ClassWeight = Tensor | Sequence[float] | None


class Labelled(NamedTuple):
    """A batch whose arguments have been checked.

    Attributes:
        logits: `(B, C, ...)`, upcast. The ignored pixels still hold whatever they held.
        labels: Class indices `(B, 1, ...)`, or probabilities in the shape of `logits`, as binary
            labels always are. Both are 0 at the ignored pixels.
        pixels: The pixels that count, `(B, 1, ...)`.
    """

    logits: Tensor
    labels: Tensor
    pixels: Selection


def labelled(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    mask: Tensor | None,
    weight: Weight,
    reduction: str,
    *,
    pooled: bool = False,
    any_sum: bool = False,
) -> Labelled:
    """Check the arguments that the classification losses share.

    With `any_sum`, labels over several classes need not sum to 1, as in torch's cross-entropy.
    """
    ignore_index = whole_number(ignore_index, "ignore_index")
    check_tensor("labels", labels)
    if labels.is_floating_point():
        logits, labels = upcast(logits=logits, labels=labels)
    else:
        (logits,) = upcast(logits=logits)
        # In uint8, an ignore_index of -100 would equal 156.
        labels = cast(labels, torch.int64)
    labels = _with_class_axis(labels, logits, ignore_index)

    if mask is not None:
        check_mask(mask)
        mask = _per_pixel("mask", mask, logits.shape)
    if isinstance(weight, Tensor):
        weight = _per_pixel("weight", weight, logits.shape)
    if labels.is_floating_point():
        valid = compared(torch.ne, _one_channel(labels.detach()), ignore_index)
        pixels = select(valid, mask, weight, reduction, valid=valid, pooled=pooled)
        labels = pixels.keep(labels)
        if logits.shape[1] == 1 or not any_sum:
            _check_probabilities(labels.detach())
        return Labelled(logits, labels, pixels)
    counted = labels != ignore_index
    counted = counted if mask is None else counted & mask
    like = _one_channel(logits.detach())
    # A compiler is slow to store booleans, as it would for a mask that it has computed itself.
    valid = stored(counted.to(like)) if torch.compiler.is_compiling() else gate(counted, like)
    pixels = select(like, None, weight, reduction, valid=valid, pooled=pooled)
    labels = labels * counted
    if logits.shape[1] == 1:
        # Unlike a cast, a look-up refuses the 255 that marks the foreground in many image files.
        labels = looked_up(torch.arange(2, dtype=logits.dtype, device=logits.device), labels)
    return Labelled(logits, labels, pixels)


def looked_up(table: Tensor, labels: Tensor) -> Tensor:
    """Each label's entry in a table with one for each class."""
    with LabelRange(len(table)):
        return table.index_select(0, labels.flatten()).view(labels.shape)


def _check_probabilities(labels: Tensor) -> None:
    """Refuse a pixel whose labels sum to 2 or more, or to -1 or less. Resizing overshoots a little.

    A failed look-up raises without the host reading a value.
    """
    if not labels.numel():
        return
    least, most = torch.aminmax(labels if labels.shape[1] == 1 else labels.sum(1))
    furthest = torch.maximum(most, 1 - least).nan_to_num().long()
    with LabelRange(labels.shape[1], are_probabilities=True):
        labels.new_empty(2).index_select(0, furthest)


def _one_channel(values: Tensor) -> Tensor:
    return values if values.shape[1] == 1 else values.narrow(1, 0, 1)


def _per_pixel(name: str, given: Tensor, shape: torch.Size) -> Tensor:
    """A mask or weight as `(B, 1, ...)`."""
    pixels = (shape[0], *shape[2:])
    return broadcast(name, without_axis(name, given, shape, 1), pixels).unsqueeze(1)


def _with_class_axis(labels: Tensor, logits: Tensor, ignore_index: int) -> Tensor:
    shape, given = logits.shape, labels.shape
    if len(shape) < 2 or shape[1] == 0:
        raise ValueError(
            f"logits must have shape (B, C, ...) with classes on axis 1, got {tuple(shape)}. "
            "For binary logits, add that axis with `[:, None]`."
        )
    if labels.ndim == len(shape) - 1 and labels.ndim > 0:
        labels = labels.unsqueeze(1)
    soft = labels.is_floating_point() and shape[1] > 1
    if labels.shape != (shape if soft else (shape[0], 1, *shape[2:])):
        if given == shape:
            remedy = "For binary logits use `logits[:, None]`, and for one-hot labels `.float()`."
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


class LabelRange:
    """Explains a failed look-up by label. A GPU reports it later, as a device-side assertion."""

    def __init__(self, classes: int, are_probabilities: bool = False) -> None:
        self.classes, self.are_probabilities = classes, are_probabilities

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or not re.search("(index|Target).* out of", str(error)):
            return
        if self.are_probabilities and self.classes > 1:
            raise ValueError(
                f"labels must be probabilities that sum to 1 over the {self.classes} classes on "
                "axis 1, got a pixel where they do not. If the classes come last, use "
                "`.movedim(-1, 1)` on both. For binary or multi-label logits, use `[:, None]`."
            ) from None
        binary = " If it marks the foreground, pass `labels > 0`." * (self.classes <= 2)
        raise ValueError(
            f"labels must be from 0 to {max(self.classes - 1, 1)}, got one outside that range "
            f"({error}). If it marks unlabelled pixels, pass it as `ignore_index`.{binary}"
        ) from None


def class_weights(class_weight: ClassWeight, classes: int, like: Tensor) -> Tensor | None:
    """`class_weight` as a vector with the dtype and device of `like`."""
    if class_weight is None:
        return None
    if not isinstance(class_weight, Tensor):
        class_weight = constant(_numbers(class_weight), like)
    if class_weight.shape != (classes,):
        raise ValueError(
            f"class_weight must have one value for each of the {classes} classes, got shape "
            f"{tuple(class_weight.shape)}. For a weight per pixel or sample, use `weight`."
        )
    return class_weight.to(like)


def _numbers(class_weight: Sequence[float]) -> list[float]:
    if not hasattr(class_weight, "__len__"):
        raise TypeError(
            f"class_weight must be a tensor or a sequence, got {class_weight!r}. Pass one number "
            "for each class."
        )
    return [non_negative_number(value, "class_weight") for value in class_weight]


class LabelLoss(Loss):
    """A classification loss with its options."""

    def _hold_labels(self, ignore_index: int, class_weight: ClassWeight) -> None:
        if class_weight is not None and not isinstance(class_weight, Tensor):
            class_weight = torch.tensor(_numbers(class_weight), dtype=torch.float32)
        self._hold(
            ignore_index=whole_number(ignore_index, "ignore_index"), class_weight=class_weight
        )

    def forward(
        self, logits: Tensor, labels: Tensor, *, mask: Tensor | None = None, weight: Weight = None
    ) -> Tensor:
        """Compute the loss. A `weight` given here replaces the module's own."""
        return self.function(logits, labels, mask=mask, **self._options(weight=weight))

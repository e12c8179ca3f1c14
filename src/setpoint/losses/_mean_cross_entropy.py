"""Cross-entropy with its default options, in fewer operations than the shared path takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from setpoint._counts import with_count
from setpoint.losses._core.arguments import upcast
from setpoint.losses._core.execution import exp, is_batched
from setpoint.losses._core.fusing import can_fuse, plain_gradients
from setpoint.losses._core.masks import keep_
from setpoint.losses._labels import LabelRange

_MEAN = 1


def can_fuse_mean(logits: Tensor, labels: Tensor, ignore_index: int) -> bool:
    """Whether these are well-formed class indices, and no class is the ignored one."""
    return (
        isinstance(logits, Tensor)
        and isinstance(labels, Tensor)
        and can_fuse(logits, labels)
        and labels.dtype == torch.int64
        and logits.ndim > 1
        and labels.shape == logits.shape[:1] + logits.shape[2:]
        and labels.numel() > 0
        and logits.shape[1] > 1
        and type(ignore_index) is int
        and not 0 <= ignore_index < logits.shape[1]
        # On a GPU, torch's kernel adds up in no fixed order.
        and not torch.are_deterministic_algorithms_enabled()
    )


def mean_cross_entropy(
    plain: Callable[..., Tensor], logits: Tensor, labels: Tensor, ignore_index: int
) -> Tensor:
    """`plain(logits, labels, ignore_index)`, which itself runs only for a second derivative."""
    (logits,) = upcast(logits=logits)
    if logits.ndim != 2 and logits.ndim != 4:
        labels = labels.reshape(len(labels), 1, -1)
        logits = logits.reshape(*logits.shape[:2], 1, -1)
    with LabelRange(logits.shape[1]):
        return with_count(*_FusedMean.apply(plain, logits, labels, ignore_index))


class _FusedMean(torch.autograd.Function):
    setpoint_repeatable = True  # an objective may run this backward to measure a gradient

    @staticmethod
    def forward(
        ctx: Any, plain: Callable[..., Tensor], logits: Tensor, labels: Tensor, ignore_index: int
    ) -> tuple[Tensor, Tensor]:
        aten, logs = torch.ops.aten, logits.log_softmax(1)
        kernel = aten.nll_loss_forward if logits.ndim == 2 else aten.nll_loss2d_forward
        mean, count = kernel.default(logs, labels, None, _MEAN, ignore_index)
        ctx.plain, ctx.ignore_index = plain, ignore_index
        ctx.save_for_backward(logits, labels, logs, count)
        ctx.mark_non_differentiable(count)
        ctx.set_materialize_grads(False)
        return keep_(mean, count), count

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        logits, labels, logs, count = ctx.saved_tensors
        if torch.is_grad_enabled() or is_batched(grad):
            (gradient,) = plain_gradients(
                lambda x: ctx.plain(x, labels, ctx.ignore_index), [logits], grad
            )
            return None, gradient, None, None
        labels, classes, share = labels.unsqueeze(1), logits.shape[1], grad / count
        gradient = exp(logs).mul_(share)
        gradient.scatter_add_(1, labels.clamp(0, classes - 1), share.neg_().expand_as(labels))
        # A vectorised `where(-1 < labels < classes, gradient, 0)`.
        torch.ops.aten.hardtanh_backward.grad_input(
            gradient, labels.to(gradient.dtype), -1, classes, grad_input=gradient
        )
        return None, gradient, None, None

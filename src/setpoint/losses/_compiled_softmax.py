"""The log probability of each pixel's label, in the form that compiles to the fewest passes."""

from typing import Any

import torch
from torch import Tensor

from setpoint.losses._core.masks import keep_above
from setpoint.losses._core.selection import spread


class LabelLogProbability(torch.autograd.Function):
    """`logits.log_softmax(1).gather(1, labels)`, with 0 where a pixel is not `valid`.

    Autograd's own backward would write the gradient of every log probability, and then sum it. This
    one is elementwise, and saves nothing of the logits' size. It has no second derivative.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
        peak = logits.amax(1, keepdim=True)
        log_total = (logits - peak).exp().sum(1, keepdim=True).log()
        ctx.save_for_backward(logits, peak, log_total, labels.to(logits.dtype), valid)
        return keep_above(logits.gather(1, labels) - peak - log_total, valid, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, peak, log_total, labels, valid = ctx.saved_tensors
        classes = torch.arange(logits.shape[1], dtype=logits.dtype, device=logits.device)
        one_hot = (labels == spread(classes[None], logits)).to(logits.dtype)
        slope = one_hot - (logits - peak - log_total).exp()
        return keep_above(slope * grad, valid, 0), None, None

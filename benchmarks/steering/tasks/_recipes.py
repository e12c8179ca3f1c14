"""Gradient clipping and learning-rate schedules that several tasks share."""

from __future__ import annotations

import math

from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def clipped(optimizer: Optimizer, max_norm: float) -> Optimizer:
    """Make `optimizer` clip the norm of its whole gradient before each step."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]

    def clip(*_: object) -> None:
        clip_grad_norm_(parameters, max_norm)

    optimizer.register_step_pre_hook(clip)
    optimizer.max_norm = max_norm  # for an ensemble, which clips each of its copies
    return optimizer


def warm_cosine(optimizer: Optimizer, warm_up: int, steps: int) -> LambdaLR:
    """A linear warm-up into a cosine that reaches 0 at `steps`."""
    return LambdaLR(
        optimizer,
        lambda step: min((step + 1) / warm_up, (1 + math.cos(math.pi * step / steps)) / 2),
    )


def floored_cosine(optimizer: Optimizer, steps: int, warm_share: float, floor: float) -> LambdaLR:
    """A linear warm-up over a share of the run, then a cosine down to `floor` times the rate."""
    warm = round(steps * warm_share)

    def factor(step: int) -> float:
        if step < warm:
            return (step + 1) / warm
        return floor + (1 - floor) * (1 + math.cos(math.pi * (step - warm) / (steps - warm))) / 2

    return LambdaLR(optimizer, factor)

"""Data, models and batching that several tasks share."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import pairwise

import torch
from sklearn import datasets
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ..task import Run, Terms


@cache
def digits() -> tuple[Tensor, Tensor]:
    """1,797 handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak, UCI), and their labels."""
    x, y = datasets.load_digits(return_X_y=True)
    return torch.tensor(x, dtype=torch.float32) / 16, torch.tensor(y)


def mlp(*sizes: int, act: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def sampled(
    optimizer: torch.optim.Optimizer,
    terms: Callable[[Tensor], Terms],
    size: int,
    batch: int,
    scheduler: LRScheduler | None = None,
) -> Run:
    """Train on `batch` random rows out of `size`, and evaluate on all of them."""
    return Run(
        optimizer,
        lambda: terms(torch.randint(size, (batch,))),
        lambda: terms(torch.arange(size)),
        scheduler,
    )

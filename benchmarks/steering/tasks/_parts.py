"""Data, models and batching that several tasks share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, wraps
from itertools import pairwise
from typing import TypeVar

import torch
import torch.nn.functional as F
from skimage import data as images
from sklearn import datasets
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ..task import Run, Terms

T = TypeVar("T")


def same_for_all_seeds(build: Callable[[], T], seed: int = 1234) -> Callable[[], T]:
    """Build a data set or a pretrained model once, without touching the run's random numbers."""

    @cache
    @wraps(build)
    def built() -> T:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return build()

    return built


@cache
def digits() -> tuple[Tensor, Tensor]:
    """1,797 handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak, UCI), and their labels."""
    x, y = datasets.load_digits(return_X_y=True)
    return torch.tensor(x, dtype=torch.float32) / 16, torch.tensor(y)


@cache
def camera_patches() -> Tensor:
    """4,096 patches of 4 x 4 pixels from scikit-image's photograph, in grey levels about 0."""
    image = torch.tensor(images.camera()[::2, ::2], dtype=torch.float32)
    patches = image.unfold(0, 4, 4).unfold(1, 4, 4).reshape(-1, 16)
    return patches - patches.mean(1, keepdim=True)


@same_for_all_seeds
def digit_classifier() -> nn.Sequential:
    """A trained model for fine-tuning tasks to copy."""
    return fitted(mlp(64, 48, 10), *digits(), label_smoothing=0.05)


def fitted(model: nn.Sequential, x: Tensor, y: Tensor, label_smoothing: float) -> nn.Sequential:
    """Train a classifier in place, on all the data at once."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(150):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y, label_smoothing=label_smoothing).backward()
        optimizer.step()
    return model


def kl_divergence(logits: Tensor, other: Tensor) -> Tensor:
    """The mean over rows of KL(softmax(logits) || softmax(other))."""
    log_p = logits.log_softmax(1)
    return (log_p.exp() * (log_p - other.log_softmax(1))).sum(1).mean()


def mlp(*sizes: int, act: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def standardised(x: Tensor) -> Tensor:
    return (x - x.mean(0)) / x.std(0)


def draw(data: Tensor, count: int) -> Tensor:
    """`count` random rows, with replacement."""
    return data[torch.randint(len(data), (count,))]


def pick(count: int, *tables: Tensor) -> list[Tensor]:
    """The same `count` random rows of each table."""
    rows = torch.randint(len(tables[0]), (count,))
    return [table[rows] for table in tables]


def averaged(batch_terms: Callable[[], Terms], batches: int) -> Callable[[], Terms]:
    """Scores terms that depend on their batch, such as a load balance, over many batches."""

    @torch.no_grad()
    def full_terms() -> Terms:
        seen = [batch_terms() for _ in range(batches)]
        return {name: torch.stack([terms[name] for terms in seen]).mean() for name in seen[0]}

    return full_terms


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


def shuffled(
    optimizer: torch.optim.Optimizer,
    terms: Callable[[Tensor], Terms],
    size: int,
    batch: int,
    scheduler: LRScheduler | None = None,
) -> Run:
    """Like `sampled`, but in epochs that visit each row once, as a `DataLoader` does."""

    def epochs() -> Iterator[Tensor]:
        while True:
            yield from torch.randperm(size).split(batch)

    batches = epochs()
    return Run(
        optimizer, lambda: terms(next(batches)), lambda: terms(torch.arange(size)), scheduler
    )

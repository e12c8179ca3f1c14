"""Multi-task problems that train in about a second, each scored on data that it never saw."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import Tensor, nn

Terms = dict[str, Tensor]


class Run(NamedTuple):
    """A fresh model. `errors` takes "validation" or "test", and lower is better."""

    model: nn.Module
    shared: Tensor  # the last shared layer's weight, where gradients are measured
    batch_terms: Callable[[], Terms]
    errors: Callable[[str], list[float]]


@dataclass(frozen=True)
class Problem:
    """Its last term is the one whose units are changed."""

    name: str
    terms: tuple[str, ...]
    errors: tuple[str, ...]
    steps: int
    lr: float
    start: Callable[[], Run]


def _network(inputs: int, width: int, outputs: int, act: type[nn.Module]) -> nn.Sequential:
    hidden = [nn.Linear(inputs, width), act(), nn.Linear(width, width), act()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


@cache
def _digit_pairs() -> dict[str, tuple[Tensor, ...]]:
    """Pairs of UCI digits that overlap by half, with both labels and the clean left digit."""
    images, labels = map(torch.tensor, datasets.load_digits(return_X_y=True))
    images, generator = images.float().view(-1, 8, 8) / 16, torch.Generator().manual_seed(0)
    parts = torch.randperm(len(images), generator=generator).split([1197, 300, 300])
    pairs = {}
    for split, rows in zip(("train", "validation", "test"), parts, strict=True):
        left, right = rows[torch.randint(len(rows), (2, 8 * len(rows)), generator=generator)]
        both = torch.maximum(F.pad(images[left], (0, 4)), F.pad(images[right], (4, 0)))
        pairs[split] = both.flatten(1), labels[left], labels[right], images[left].flatten(1)
    return pairs


def _digits() -> Run:
    data, model = _digit_pairs(), _network(96, 48, 84, nn.ReLU)

    def batch_terms() -> Terms:
        rows = torch.randint(len(data["train"][0]), (64,))
        x, left, right, clean = (tensor[rows] for tensor in data["train"])
        first, second, image = model(x).split([10, 10, 64], 1)
        return {
            "left": F.cross_entropy(first, left),
            "right": F.cross_entropy(second, right),
            "image": F.mse_loss(image, clean),
        }

    def errors(split: str) -> list[float]:
        x, left, right, clean = data[split]
        first, second, image = model(x).split([10, 10, 64], 1)
        wrong = [first.argmax(1) != left, second.argmax(1) != right]
        return [*(w.float().mean().item() for w in wrong), F.mse_loss(image, clean).sqrt().item()]

    return Run(model, model[2].weight, batch_terms, errors)


def _regression() -> Run:
    """Related functions of one input, in the manner of the GradNorm paper's toy problem."""
    generator = torch.Generator().manual_seed(0)
    common = torch.randn(12, 4, generator=generator)
    mixings = (common + 0.4 * torch.randn(3, 12, 4, generator=generator)) / math.sqrt(12)
    sizes, noise = torch.tensor([1.0, 3.0, 10.0]), torch.tensor([0.05, 0.05, 0.4])
    splits = ("train", "validation", "test")
    inputs = dict(zip(splits, torch.randn(3, 2048, 12, generator=generator), strict=True))
    truth = {split: (1.5 * x @ mixings).tanh().transpose(0, 1) for split, x in inputs.items()}
    noisy = truth["train"] + noise[:, None] * torch.randn(2048, 3, 4, generator=generator)
    model = _network(12, 32, 12, nn.Tanh)

    def batch_terms() -> Terms:
        rows = torch.randint(2048, (64,))
        misses = model(inputs["train"][rows]).view(-1, 3, 4) - noisy[rows]
        losses = misses.square().mean((0, 2)) * sizes.square()
        return dict(zip(("small", "medium", "noisy"), losses, strict=True))

    def errors(split: str) -> list[float]:
        misses = model(inputs[split]).view(-1, 3, 4) - truth[split]
        return misses.square().mean((0, 2)).sqrt().tolist()

    return Run(model, model[2].weight, batch_terms, errors)


def _oscillator() -> Run:
    """A physics-informed network for u' = 6v, v' = -6u on [0, 1], from u = 1 and v = 0."""
    model, speed, h = _network(1, 32, 2, nn.Tanh), 6.0, 0.01

    def solution(t: Tensor) -> Tensor:
        return model(4 * t[..., None] - 2)

    def batch_terms() -> Terms:
        t = torch.rand(48)
        states = solution(torch.cat([t - h, t + h, torch.zeros(1)]))
        before, after, initial = states.split([48, 48, 1])
        (u, v), (du, dv) = ((before + after) / 2).T, ((after - before) / (2 * h)).T
        return {
            "initial": F.mse_loss(initial[0], torch.tensor([1.0, 0.0])),
            "position": F.mse_loss(du, speed * v),
            "velocity": F.mse_loss(dv, -speed * u),
        }

    def errors(split: str) -> list[float]:
        t = (torch.arange(200) + (0.25 if split == "test" else 0.75)) / 200
        exact = torch.stack([(speed * t).cos(), -(speed * t).sin()], 1)
        return (solution(t) - exact).square().mean(0).sqrt().tolist()

    return Run(model, model[2].weight, batch_terms, errors)


PROBLEMS = (
    Problem(
        "Digits",
        ("left", "right", "image"),
        ("left error rate", "right error rate", "image RMSE"),
        steps=1000,
        lr=1e-2,
        start=_digits,
    ),
    Problem(
        "Regression",
        ("small", "medium", "noisy"),
        ("small RMSE", "medium RMSE", "noisy RMSE"),
        steps=1000,
        lr=2e-2,
        start=_regression,
    ),
    Problem(
        "Oscillator",
        ("initial", "position", "velocity"),
        ("u RMSE", "v RMSE"),
        steps=2000,
        lr=1e-2,
        start=_oscillator,
    ),
)

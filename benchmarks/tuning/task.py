"""What a task provides, and one training run."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Generator, Tensor, nn

import setpoint as sp

Data = Sequence[Tensor]
ADAM = partial(torch.optim.Adam, fused=True)


@dataclass
class Task:
    """A model, ready to train. A function of a seed draws it, with its data and their split.

    Attributes:
        terms: The main loss and then the others, on a training batch.
        validation: The judged loss on a validation batch, or for None on all of that data.
        test: The judged loss on the test data.
        centre: For each of the other terms, log10 of the middle of the swept range.
        last_lr: The fraction of `lr` that a cosine schedule ends at.
    """

    model: nn.Module
    terms: Callable[[Generator], list[Tensor]]
    validation: Callable[[Generator | None], Tensor]
    test: Callable[[], Tensor]
    centre: dict[str, float]
    lr: float
    steps: int = 600
    optimizer: Callable[..., torch.optim.Optimizer] = ADAM
    last_lr: float = 0.05

    def lr_at(self, step: int) -> float:
        cosine = (1 + math.cos(math.pi * (step + 1) / self.steps)) / 2
        return self.lr * (self.last_lr + (1 - self.last_lr) * cosine)


def draw(generator: Generator | None, size: int, *tensors: Tensor) -> Data:
    """The same `size` random rows of each tensor, or all rows without a generator."""
    if generator is None:
        return tensors
    rows = torch.randint(len(tensors[0]), (size,), generator=generator)
    return [x.index_select(0, rows) for x in tensors]


def held_out(
    predict: Callable, loss: Callable, validation: Data, test: Data, batch: int = 64
) -> tuple[Callable, Callable]:
    """A task's `validation` and `test`, from pairs of inputs and targets."""

    def on_validation(generator: Generator | None) -> Tensor:
        x, y = draw(generator, batch, *validation)
        return loss(predict(x), y)

    return on_validation, lambda: loss(predict(test[0]), test[1])


def steps(task: Task, objective: sp.Objective) -> Iterator[None]:
    """Train, and pause after each step."""
    names, parameters = ["main", *task.centre], list(task.model.parameters())
    optimizer = task.optimizer(parameters, lr=task.lr)
    batches = Generator().manual_seed(0)
    validation = partial(task.validation, Generator().manual_seed(1))
    for step in range(task.steps):
        terms = dict(zip(names, task.terms(batches), strict=True))
        loss = objective(terms, at=parameters, validation=validation)
        optimizer.zero_grad()
        loss.backward()
        optimizer.param_groups[0]["lr"] = task.lr_at(step)
        optimizer.step()
        objective.step()
        yield


def train(task: Task, rules: dict) -> dict:
    """The validation and test losses after one run, and its last weights."""
    objective = sp.Objective(rules)
    for _ in steps(task, objective):
        pass
    task.model.eval()
    with torch.no_grad():
        losses = {"validation": task.validation(None).item(), "test": task.test().item()}
    weights = [float(f"{objective.weights[name]:.3g}") for name in ("main", *task.centre)]
    return {split: float(f"{x:.5g}") for split, x in losses.items()} | {"weights": weights}

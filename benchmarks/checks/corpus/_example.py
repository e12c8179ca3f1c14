"""How a loss joins the corpus, and the inputs that the losses share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from setpoint.checks import check

MAP = (4, 1, 16, 16)


@dataclass(frozen=True)
class Example:
    """A loss, a function that makes its inputs, and its fault's code (`None` if sound).

    A fault that shows only on inputs of another shape `is_note`.
    """

    loss: Callable
    inputs: Callable
    code: str | None
    name: str
    is_factory: bool = False
    is_note: bool = False

    def build(self, seed=0):
        """A fresh loss, its positional inputs, and its keywords (a trailing dict of inputs)."""
        torch.manual_seed(seed)
        args = list(self.inputs())
        kwargs = args.pop() if len(args) > 1 and isinstance(args[-1], dict) else {}
        needs_building = self.is_factory or isinstance(self.loss, type)
        return self.loss() if needs_building else self.loss, args, kwargs

    def check(self, seed=0):
        loss, args, kwargs = self.build(seed)
        return check(loss, *args, **kwargs)


EXAMPLES: list[Example] = []


def faulty(code, inputs, name=None, *, is_note=False):
    def register(loss):
        EXAMPLES.append(Example(loss, inputs, code, name or loss.__name__, is_note=is_note))
        return loss

    return register


def sound(inputs, name=None):
    return faulty(None, inputs, name)


def maps():
    return torch.randn(MAP), torch.randn(MAP)


def depths():
    return 0.5 + 9 * torch.rand(MAP), 0.5 + 9 * torch.rand(MAP)


def masked():
    return *depths(), {"mask": torch.rand(MAP) < 0.7}


def images():
    return torch.rand(2, 3, 24, 24), torch.rand(2, 3, 24, 24)


def logits():
    return torch.randn(16, 5), torch.randint(5, (16,))


def segmentation():
    return torch.randn(2, 4, 12, 12), torch.randint(4, (2, 12, 12))


def probabilities():
    return 0.02 + 0.96 * torch.rand(MAP), (torch.rand(MAP) < 0.4).float()


def binary_logits():
    return torch.randn(MAP), (torch.rand(MAP) < 0.4).float()


def embeddings():
    return torch.randn(12, 8), torch.randn(12, 8)


def triplets():
    return *embeddings(), torch.randn(12, 8)


def tokens():
    lengths = torch.tensor([[9], [6], [4]])
    return torch.randn(3, 9, 20), torch.randint(20, (3, 9)), {"mask": torch.arange(9) < lengths}

"""Gives `Tune` a framework's validation data, and hides that from the code that it runs."""

import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import IterableDataset


class HeldOut:
    """Endless batches from a loader. They are of random rows, so that a resumed run gets the same.

    A loader that has no rows to choose from, such as a stream's, gives its own batches in turn.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self._rows, self._batches = loader, [], iter(())
        if getattr(loader, "batch_size", None) and not isinstance(loader.dataset, IterableDataset):
            with torch.random.fork_rng(devices=[]):  # the sampler may shuffle
                self._rows = sorted(loader.sampler)

    def draw(self) -> Any:
        loader = self._loader
        if self._rows:
            rows = random.sample(self._rows, min(loader.batch_size, len(self._rows)))
            return loader.collate_fn([loader.dataset[row] for row in rows])
        if (batch := next(self._batches, None)) is None:
            self._batches = iter(loader)
            if (batch := next(self._batches, None)) is None:
                raise ValueError(
                    "Tune needs validation data, and the trainer has none. Give it a validation "
                    "loader or an eval_dataset, or pass validation= to the objective."
                )
        return batch


@contextmanager
def restoring(*owners: object) -> Iterator[None]:
    """Undo what is assigned to the owners' attributes, or put in their lists and dicts."""
    saved = [(vars(owner), vars(owner).copy()) for owner in owners]
    for attributes, _ in saved:
        attributes.update(_copied(attributes))
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


def _copied(value: Any) -> Any:
    if type(value) not in (dict, defaultdict):  # a subclass, as of `hparams`, may not copy itself
        return value.copy() if type(value) is list else value
    return value | {key: _copied(x) for key, x in value.items()}

"""How much each micro-batch, rank and `DataParallel` replica counts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.trainer_pt_utils import find_batch_size

from setpoint._counts import count_of, presence_of
from setpoint.objective import Term, Terms
from setpoint.objective._term import bare_loss

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Window:
    """The micro-batches of one optimizer step. The default stands for a batch by itself.

    Attributes:
        length: How many there are.
        mean_count: Their mean count over all ranks, or None if they are weighted equally.
        num_items: The `num_items_in_batch` for the parent trainer's loss.
        predivided: Whether the parent trainer divides its loss by the whole window.
    """

    length: int = 1
    mean_count: Tensor | None = None
    num_items: Tensor | int | None = None
    predivided: bool = False

    def share(self, count: Tensor) -> Tensor:
        """The weight of a micro-batch with this count. Its mean over the window is 1."""
        if self.mean_count is None:
            return torch.ones_like(count)
        return torch.where(self.mean_count > 0, count / self.mean_count, 1.0)


def labels_of(batch: Mapping[str, Any]) -> Tensor | None:
    labels = batch.get("shift_labels", batch.get("labels"))
    return labels if isinstance(labels, Tensor) else None


def row_counts(batch: Mapping[str, Any], model: Any) -> Tensor:
    """How many labels of each row the model's own loss averages over; without labels, 1."""
    labels = labels_of(batch)
    if labels is None:
        return torch.ones(find_batch_size(batch) or 1, dtype=torch.float32)
    is_causal = LOSS_MAPPING.get(getattr(model, "loss_type", "")) is ForCausalLMLoss
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if is_causal and not has_encoder and "shift_labels" not in batch:
        labels = labels[..., 1:]  # the first label of each row is never predicted
    return torch.atleast_1d(labels).ne(IGNORED_LABEL)[..., None].flatten(1).sum(1).float()


def pool_replicas(losses: Tensor, rows: Tensor) -> Tensor:
    """The whole batch's mean, from each replica's mean over its chunk of the counts `rows`."""
    losses, rows = losses.flatten(), rows.to(losses.device)
    replica = torch.arange(len(rows), device=rows.device) // math.ceil(len(rows) / len(losses))
    counts = rows.new_zeros(len(losses)).index_add(0, replica, rows)
    # A replica with no labels has a mean of NaN.
    return (torch.where(counts > 0, losses, 0.0) * counts).sum() / counts.sum().clamp(min=1)


def with_count(terms: Terms, count: Tensor) -> Terms:
    """`terms`, each with `count` unless it brings its own."""
    counted = dict(terms)
    for name, given in terms.items():
        term = Term(given) if isinstance(given, Tensor) else given
        if not (isinstance(term, Term) and isinstance(term.loss, Tensor) and term.count is None):
            continue
        if (bare := bare_loss(term)) is None or count_of(bare) is None:
            is_present = None if bare is None else presence_of(bare)
            own = count if is_present is None else count * is_present
            counted[name] = replace(term, count=own.expand(term.loss.shape))
    return counted

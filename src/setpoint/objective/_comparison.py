"""What `Objective.gradients` does: it compares the weighted terms' gradients on one batch."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from setpoint import _torch
from setpoint.objective._roster import Roster
from setpoint.objective.measure._batch import Batch
from setpoint.objective.measure._products import Where, inner_products
from setpoint.objective.report._gradient_view import GradientView, TermGradient


@_torch.never_compiled
def compare_gradients(
    roster: Roster, weights: Mapping[str, float | Tensor], batch: Batch, at: Where
) -> GradientView:
    if not torch.is_grad_enabled():
        raise RuntimeError(
            "gradients() needs autograd, but grad is disabled. Compute the terms and call it "
            "outside torch.no_grad() and torch.inference_mode(), or within torch.enable_grad()."
        )
    size = len(roster.names)
    sizes, pulls = np.zeros(size), {}
    for slot, (name, loss) in enumerate(zip(roster.names, batch.losses, strict=True)):
        if loss is not None and loss.requires_grad:
            sizes[slot], pulls[slot] = _split(weights[name], loss, roster.rules[slot].side)
    products, reaches = np.zeros((size, size)), np.zeros(size, bool)
    slots = np.array(list(pulls), int)
    products[np.ix_(slots, slots)], reaches[slots] = inner_products(list(pulls.values()), at)
    if not reaches.any() and all(loss is not None for loss in batch.losses):
        raise ValueError(
            "No term depends on `at`. Leave it out, or pass tensors of the same forward pass."
            if pulls
            else "terms must have a loss that requires grad, got only detached ones. Compute them "
            "outside torch.no_grad(), and without .detach()."
        )

    with np.errstate(invalid="ignore", divide="ignore"):
        lengths = np.sqrt(products.diagonal())
        cosines = (products / lengths / lengths[:, None]).clip(-1, 1)
        cosines[~np.isfinite(lengths)] = cosines[:, ~np.isfinite(lengths)] = np.nan
        norms = np.where(batch.counted, sizes * lengths, 0.0)
        shares = norms / (norms.sum() or 1.0)
    notes = map(_note, batch.losses, reaches, norms, sizes)
    rows = map(TermGradient, roster.names, norms.tolist(), shares.tolist(), notes)
    return GradientView(rows, cosines)


def _split(weight: float | Tensor, loss: Tensor, side: int) -> tuple[float, Tensor]:
    """`weight * loss` as a size times a scalar, which keeps its direction at a size of 0."""
    weights = torch.as_tensor(weight, dtype=torch.float64, device="cpu")
    size = weights.abs().max().item()
    direction = weights / size if size else torch.full_like(weights, side or 1)
    return size, (direction.to(loss.dtype).to(loss.device) * loss).sum()


def _note(loss: Tensor | None, reaches: bool, norm: float, size: float) -> str:
    if loss is None:
        return "absent"
    if not loss.requires_grad:
        return "detached"
    if not reaches:
        return "does not reach `at`"
    if not np.isfinite(norm):
        return "gradient not finite"
    return "" if size else "weight 0"

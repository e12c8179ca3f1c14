"""What `Objective.gradients` does: it compares the weighted terms' gradients on one batch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from setpoint import _torch
from setpoint.objective._layout import Layout
from setpoint.objective.measure._at_argument import At, tensors_in
from setpoint.objective.measure._batch import Batch
from setpoint.objective.measure._gradients import Place
from setpoint.objective.report._gradient_view import GradientView, TermGradient
from setpoint.objective.rules._rule import Array

PIECE = 2**18  # elements of each gradient that are held in float64 at a time
SHORT = "stopped short of `at`, at a block that must not run twice"


@_torch.never_compiled
def compare_gradients(
    layout: Layout, weights: Mapping[str, float | Tensor], batch: Batch, at: At
) -> GradientView:
    if not torch.is_grad_enabled():
        raise RuntimeError(
            "gradients() needs autograd, but grad is disabled. Compute the terms and call it "
            "outside torch.no_grad() and torch.inference_mode(), or within torch.enable_grad()."
        )
    slots = list(map(layout.names.index, weights))  # by row, in the user's order
    losses, size = [batch.losses[slot] for slot in slots], len(slots)
    sizes, pulls = np.zeros(size), {}
    for row, (weight, loss) in enumerate(zip(weights.values(), losses, strict=True)):
        if loss is not None and loss.requires_grad:
            sizes[row], direction = _split(weight, layout.rules[slots[row]].side)
            pulls[row] = loss, direction.to(loss.dtype).to(loss.device)
    products, reaches = np.zeros((size, size)), np.zeros(size, bool)
    live = np.array(list(pulls), int)
    gradients, is_short = _gradients(list(pulls.values()), at)
    products[np.ix_(live, live)], reaches[live] = _gram(gradients), list(map(bool, gradients))
    if not reaches.any() and all(loss is not None for loss in losses):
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
        norms = np.where(np.take(batch.counted, slots), sizes * lengths, 0.0)
        shares = norms / (norms.sum() or 1.0)
    notes = (note or SHORT * is_short for note in map(_note, losses, reaches, norms, sizes))
    rows = map(TermGradient, weights, norms.tolist(), shares.tolist(), notes)
    return GradientView(rows, cosines)


def _gradients(pulls: Sequence[tuple[Tensor, Tensor]], at: At) -> tuple[list[dict], bool]:
    """The gradients of (loss, weights) pairs, by tensor, and whether they fall short of `at`."""
    try:
        place = Place([[pull] for pull in pulls], None if at is None else tensors_in(at))
        return [loss.gradients(place.ends) for loss in place.losses], place.is_short
    except RuntimeError as error:
        if "a second time" not in str(error):
            raise
        raise RuntimeError(
            "The graph of `terms` has been freed. Call gradients() before backward()."
        ) from error


def _gram(gradients: list[dict]) -> Array:
    """Their inner products, in float64, where no square of a float32 overflows or vanishes."""
    total = np.zeros((len(gradients), len(gradients)))
    for edge in dict.fromkeys(edge for found in gradients for edge in found):
        rows = [row for row, found in enumerate(gradients) if edge in found]
        parts = [gradients[row][edge].detach().reshape(-1) for row in rows]
        device = parts[0].device if parts[0].is_cuda else "cpu"
        for pieces in zip(*(part.split(PIECE) for part in parts), strict=True):
            matrix = torch.stack(pieces).to(device).double()
            total[np.ix_(rows, rows)] += (matrix @ matrix.T).cpu().numpy()
    return total


def _split(weight: float | Tensor, side: int) -> tuple[float, Tensor]:
    """`weight` as a size and a direction. At a size of 0, that is the way it would pull."""
    weights = torch.as_tensor(weight, dtype=torch.float64, device="cpu")
    size = weights.abs().max().item()
    return size, weights / size if size else torch.full_like(weights, side or 1)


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

"""The inner products between several losses' gradients, for `Objective.gradients`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from setpoint.objective.measure._at_argument import At, tensors_in
from setpoint.objective.measure._gradients import Place
from setpoint.objective.rules._rule import Array

PIECE = 2**18  # elements of each gradient that are held in float64 at a time


def inner_products(
    pulls: Sequence[tuple[Tensor, Tensor]], at: At
) -> tuple[Array, list[bool], bool]:
    """Those of (loss, weights) pairs, whether each reaches `at`, and whether they stop short."""
    try:
        place = Place([[pull] for pull in pulls], None if at is None else tensors_in(at))
        gradients = [loss.gradients(place.ends) for loss in place.losses]
    except RuntimeError as error:
        if "a second time" not in str(error):
            raise
        raise RuntimeError(
            "The graph of `terms` has been freed. Call gradients() before backward()."
        ) from error
    total = np.zeros((len(pulls), len(pulls)))  # in float64, no float32's square is out of range
    for edge in dict.fromkeys(edge for found in gradients for edge in found):
        rows = [row for row, found in enumerate(gradients) if edge in found]
        parts = [gradients[row][edge].detach().reshape(-1) for row in rows]
        device = parts[0].device if parts[0].is_cuda else "cpu"
        for pieces in zip(*(part.split(PIECE) for part in parts), strict=True):
            matrix = torch.stack(pieces).to(device).double()
            total[np.ix_(rows, rows)] += (matrix @ matrix.T).cpu().numpy()
    return total, list(map(bool, gradients)), place.is_short

"""The robust losses keep their precision in float32, from tiny errors to the largest."""

import pytest
import torch
from torch.testing import assert_close

from setpoint import losses

# For `z = error / scale`: the loss, and its derivative in `z`.
FORMULAS = {
    losses.charbonnier_loss: lambda z, s: (
        s * z**2 / ((z**2 + 1).sqrt() + 1),
        s * z / (z**2 + 1).sqrt(),
    ),
    losses.cauchy_loss: lambda z, s: ((z**2 / 2).log1p(), 2 * z / (z**2 + 2)),
    losses.welsch_loss: lambda z, s: (-(-(z**2) / 2).expm1(), z * (-(z**2) / 2).exp()),
    losses.geman_mcclure_loss: lambda z, s: (2 * z**2 / (z**2 + 4), 16 * z / (z**2 + 4) ** 2),
}
SIZES = [0, 1e-12, 1e-4, 0.3, 1, 7, 1e3, 1e6, 1e18, 1.5e18, 1e20, 1e30, 1e38]


@pytest.mark.parametrize("loss", FORMULAS, ids=lambda loss: loss.__name__)
@pytest.mark.parametrize("scale", [1e-3, 1.0, 50.0])
@pytest.mark.parametrize("by_formula", [False, True])
def test_value_and_gradient(loss, scale, by_formula):
    for size in SIZES:
        for sign in (1, -1):
            error = torch.tensor(sign * size * min(scale, 1.0), requires_grad=True)
            # A gradient for the target too rules out a hand-written one.
            value = loss(error, torch.zeros((), requires_grad=by_formula), scale=scale)
            expected, slope = FORMULAS[loss](error.detach().double() / scale, scale)
            assert_close(value.double(), expected, rtol=1e-5, atol=0)
            assert_close(
                torch.autograd.grad(value, error)[0].double(), slope / scale, rtol=2e-5, atol=1e-35
            )

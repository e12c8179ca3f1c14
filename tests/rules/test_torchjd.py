"""Gradient surgery on the objective's weighted terms."""

import pytest
import torch
from torch.testing import assert_close
from torchjd.aggregation import PCGrad, Sum
from torchjd.autojac import backward, jac_to_grad

import setpoint as sp


def make_terms(x):
    return {"far": (x - 1).square().sum(), "near": x[0] ** 2, "off": x.sum(), "absent": None}


def make_objective():
    return sp.Objective({"far": 1.0, "near": sp.Share(0.25), "off": 0.0, "absent": 1.0})


@pytest.mark.parametrize("aggregator", [Sum(), PCGrad()], ids=str)
def test_torchjd_aggregates_the_weighted_terms_while_the_weights_adapt(aggregator):
    x, objective = torch.tensor([0.5, 0.0], requires_grad=True), make_objective()
    for _ in range(5):
        x.grad = None
        terms = objective.weighted_terms(make_terms(x), at=x)
        backward(list(terms.values()), inputs=[x])
        jac_to_grad([x], aggregator)
        objective.step()
    jacobian = torch.tensor([[-1.0, -2.0], [0.25 * 5**0.5, 0.0]])
    assert list(terms) == ["far", "near"]
    assert_close(x.grad, aggregator(jacobian))

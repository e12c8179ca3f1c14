"""Every part of the package judges a number in the same way."""

import math

import numpy as np
import pytest
import torch

import setpoint as sp
from setpoint import losses

BUILDERS = [
    lambda value: losses.HuberLoss(delta=value).delta,
    lambda value: losses.QuantileLoss(quantile=value).quantile,
    lambda value: losses.FocalLoss(gamma=value).gamma,
    lambda value: sp.PDLossWeighter(1.0, initial_balance=value).alpha,
]


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("value", [0.5, np.float32(0.5), np.array(0.5), torch.tensor(0.5)])
def test_a_number_of_any_type_becomes_a_float(build, value):
    assert (type(build(value)), build(value)) == (float, 0.5)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize(
    "value", [True, np.True_, "0.5", None, math.nan, math.inf, -1, torch.ones(2)], ids=repr
)
def test_anything_else_is_refused_by_name(build, value):
    with pytest.raises((TypeError, ValueError), match=r"delta|quantile|gamma|initial_balance"):
        build(value)


def test_a_setting_that_would_not_be_learned_is_refused():
    with pytest.raises(TypeError, match="scale must be a constant"):
        losses.CauchyLoss(scale=torch.nn.Parameter(torch.ones(())))


def test_a_switch_is_not_a_string():
    with pytest.raises(TypeError, match="squared must be True or False, got 'false'"):
        losses.l2_penalty(torch.ones(2), squared="false")

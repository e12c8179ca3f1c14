import copy
import math
import pickle

import pytest
import torch
from torch.testing import assert_close

from setpoint import losses


@losses.pointwise
def gaussian(pred, target, *, variance=1.0):
    """Negative log likelihood."""
    return (pred - target).square() / variance + torch.as_tensor(variance).log()


def cubed(pred, target):
    return (pred - target).abs() ** 3


def test_it_keeps_the_name_and_docstring():
    assert (gaussian.__name__, gaussian.__doc__) == ("gaussian", "Negative log likelihood.")


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_every_form_can_be_pickled_and_copied(protocol):
    pred, target = torch.rand(2, 5)
    wrapped = losses.pointwise(cubed)
    for loss in (
        gaussian,
        gaussian.module(variance=torch.tensor(3.0)),
        wrapped,
        wrapped.module(weight=2),
    ):
        for twin in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss, protocol))):
            assert_close(twin(pred, target), loss(pred, target))


def test_options_given_to_a_call_replace_the_modules():
    module = gaussian.module(variance=2.0, reduction="sum")
    pred, target = torch.tensor([2.0, 2.0]), torch.zeros(2)
    assert module(pred, target).item() == pytest.approx(4 + 2 * math.log(2))
    assert module(pred, target, variance=1.0, reduction="mean") == 4
    with pytest.raises(TypeError, match="varience"):
        gaussian.module(varience=2.0)


@pytest.mark.parametrize("variance", [[[2.0, math.nan]] * 2, [2.0, math.nan], 2.0])
def test_a_tensor_option_is_masked_too(variance):
    variance = torch.tensor(variance, requires_grad=True)
    pred = torch.tensor([[3.0, math.nan]] * 2, requires_grad=True)
    gaussian(
        pred, torch.ones(2, 2), variance=variance, mask=torch.tensor([[True, False]])
    ).backward()
    assert pred.grad.tolist() == [[1, 0], [1, 0]]
    assert variance.grad.sum() == -4 / 2**2 + 1 / 2


def test_the_formula_runs_in_float32_under_autocast():
    mixed = losses.pointwise(lambda pred, target: (pred - target) @ torch.eye(2))
    with torch.autocast("cpu", torch.bfloat16):
        assert mixed(torch.full((1, 2), 257.0), torch.zeros(1, 2)) == 257


def test_a_formula_that_reduces_is_refused():
    with pytest.raises(ValueError, match=r"one loss per element, shape \(3,\), got shape \(\)"):
        losses.pointwise(lambda pred, target: (pred - target).mean())(*torch.rand(2, 3))


def test_a_formula_cannot_take_a_shared_argument():
    with pytest.raises(ValueError, match="must not take 'weight'"):
        losses.pointwise(lambda pred, target, weight: weight * (pred - target))

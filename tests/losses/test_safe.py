import math

import pytest
import torch
from torch import tensor
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close

from setpoint.losses import safe

PAIRS = {
    "sqrt": (lambda a, b: safe.sqrt(a), lambda a, b: a.sqrt()),
    "log": (lambda a, b: safe.log(a), lambda a, b: a.log()),
    "norm": (lambda a, b: safe.norm(a), lambda a, b: a.norm(dim=-1)),
    "norm-all": (lambda a, b: safe.norm(a, None), lambda a, b: a.norm()),
    "norm-kept": (lambda a, b: safe.norm(a, 0, keepdim=True), lambda a, b: a.norm(dim=0)[None]),
    "divide": (safe.divide, torch.div),
    "angle": (safe.angle, lambda a, b: functional.cosine_similarity(a, b, -1).acos()),
}
each_operation = pytest.mark.parametrize("name", PAIRS)


@each_operation
def test_ordinary_inputs_get_torchs_value_and_true_derivatives(name):
    ours, theirs = PAIRS[name]
    inputs = [(0.1 + torch.rand(2, 3, dtype=torch.float64)).requires_grad_() for _ in range(2)]
    assert_close(ours(*inputs), theirs(*inputs))
    assert gradcheck(ours, inputs)
    assert gradgradcheck(ours, inputs)


@each_operation
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_awkward_inputs_stay_finite(name, dtype):
    values = [0.0, -1.0, 1.0, 1e-42, 1e-25, 300.0]
    grid = torch.cartesian_prod(tensor(values), tensor(values)).to(dtype)
    inputs = [x[:, None].repeat(1, 3).requires_grad_() for x in grid.T]
    result = PAIRS[name][0](*inputs)
    gradients = torch.autograd.grad(result.sum(), inputs, materialize_grads=True)
    assert result.dtype == torch.float32
    assert all(x.isfinite().all() for x in (result, *gradients))


@each_operation
def test_nan_is_passed_on(name):
    assert PAIRS[name][0](tensor([[math.nan, 1.0]]), torch.ones(1, 2)).isnan().any()


def test_log_rises_everywhere():
    x = tensor([-5.0, -1e-3, 0.0, 1e-6, 1.0], requires_grad=True)
    result = safe.log(x)
    assert (result.diff() > 0).all()
    assert_close(torch.autograd.grad(result.sum(), x)[0], tensor([1, 1, 1, 1e6, 1]))


def test_norm_neither_overflows_nor_vanishes():
    vectors = tensor([[3e30, 4e30], [3e-25, 4e-25], [0, 0]])
    assert_close(safe.norm(vectors), tensor([5e30, 5e-25, 0]), rtol=1e-6, atol=0)


def test_dividing_by_zero_gives_zero():
    assert safe.divide(tensor([1.0, 1.0]), tensor([0.0, -4.0])).tolist() == [0, -0.25]
    assert safe.divide(0.1, tensor([0.0, 1.0], dtype=torch.float64)).tolist() == [0, 0.1]
    assert safe.divide(tensor([3.0]), 0).tolist() == [0]


def test_small_angles_are_resolved():
    assert safe.angle(tensor([1.0, 0]), tensor([1.0, 1e-6])).item() == pytest.approx(1e-6)


def test_straight_through_has_the_hard_value_and_the_soft_gradient():
    x = tensor([-0.3, 0.2, 1e4], requires_grad=True)
    result = safe.straight_through(x > 0, 3 * x)
    assert result.tolist() == [0, 1, 1]
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [3, 3, 3]

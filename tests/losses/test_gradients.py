"""Every loss under each way of differentiating it, and each fast path against its formula."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from setpoint.losses._core import fusing
from setpoint.losses._ssim import by_torch
from tests.losses.cases import CASES, SHAPE, each, evaluate, some_mask

# berHu's default threshold is detached on purpose, so finite differences disagree with it.
DIFFERENTIABLE = [case for case in CASES if case.name != "depth.berhu_loss"]


@each(DIFFERENTIABLE)
def test_first_and_second_derivatives(case):
    tensors, mask = case.tensors(), some_mask()
    pred, *rest = tensors
    for check in (gradcheck, gradgradcheck):
        alone = pred.clone().requires_grad_()
        assert check(lambda x: case(x, *rest, mask=mask), [alone], fast_mode=True)
        assert check(lambda x: case(x, *rest), [alone], fast_mode=True)
        weight = case.per_element(0.5 + torch.rand_like(pred))
        leaves = [x.clone().requires_grad_() for x in (*tensors, weight)]
        assert check(lambda *x: case(*x[:-1], weight=x[-1], mask=mask), leaves, fast_mode=True)


@each()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_fast_path_equals_the_formula(case, dtype, monkeypatch):
    tensors, mask, weight = case.tensors(dtype), some_mask(), torch.rand(SHAPE)
    tensors[0][0, 0, 5, 5:8] = torch.tensor([0.0, -2.0, 30.0])
    calls = [
        {"reduction": reduction, **shared}
        for reduction in case.reductions
        for shared in ({}, {"mask": mask}, {"weight": weight}, {"mask": mask, "weight": weight})
    ]
    fast = [evaluate(case, tensors, **call) for call in calls]
    for module in (fusing, by_torch):
        monkeypatch.setattr(module, "is_plain_eager", lambda *_: False)
    tolerance = (
        {"rtol": 1e-3, "atol": 1e-4} if dtype == torch.float32 else {"rtol": 1e-9, "atol": 1e-12}
    )
    assert_close(fast, [evaluate(case, tensors, **call) for call in calls], **tolerance)


@each()
def test_a_gradient_penalty_agrees_with_torch_func(case):
    (pred, *rest), mask = case.tensors(), some_mask()

    def loss(x):
        return case(x.square(), *rest, mask=mask)

    expected = torch.func.grad(lambda x: loss(x) + torch.func.grad(loss)(x).square().sum())(pred)
    value = loss(pred.requires_grad_())
    (gradient,) = torch.autograd.grad(value, pred, create_graph=True)
    assert expected.isfinite().all()
    assert_close(torch.autograd.grad(value + gradient.square().sum(), pred)[0], expected)


@each()
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_gives_per_sample_gradients(case):
    tensors, mask = case.tensors(torch.float32), some_mask()

    def loss(mask, *inputs):
        return case(*[x[None] for x in inputs], mask=mask[None])

    gradients = torch.func.vmap(torch.func.grad(loss, argnums=1))(mask, *tensors)
    for i in range(3):
        _, expected = evaluate(case, [x[i : i + 1] for x in tensors], mask=mask[i : i + 1])
        assert_close(2 * expected[0], gradients[i], rtol=1e-3, atol=1e-5)


@each()
def test_forward_mode_agrees(case):
    tensors, mask = case.tensors(), some_mask()
    direction = torch.randn_like(tensors[0])
    _, gradient = evaluate(case, tensors, mask=mask)
    _, slope = torch.func.jvp(
        lambda x: case(x, *tensors[1:], mask=mask), (tensors[0],), (direction,)
    )
    assert_close(slope, 2 * (gradient * direction).sum())
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(tensors[0].requires_grad_(), direction)
        assert_close(forward_ad.unpack_dual(case(dual, *tensors[1:], mask=mask)).tangent, slope)


@each()
def test_backward_can_be_repeated_batched_and_checkpointed(case):
    pred, *rest = case.tensors()
    value = case(pred.requires_grad_(), *rest)
    (expected,) = torch.autograd.grad(value, pred, retain_graph=True)
    upstream = torch.tensor([1.0, -3.0], dtype=torch.float64)
    batched = torch.vmap(lambda v: torch.autograd.grad(value, pred, v, retain_graph=True))(upstream)
    assert_close(batched[0], torch.stack([expected, -3 * expected]))
    # With a gradient for every input, the plain formula runs.
    leaves = [x.float().requires_grad_() for x in (pred, *rest)]
    batched = torch.autograd.grad(case(*leaves), leaves, upstream.float(), is_grads_batched=True)
    assert_close(batched[0][1], -3 * expected.float(), rtol=1e-3, atol=1e-5)
    replayed = checkpoint(case, pred, *rest, use_reentrant=False)
    assert_close(torch.autograd.grad(replayed, pred)[0], expected)


@each()
def test_a_hook_runs_once_under_create_graph(case):
    pred, *rest = case.tensors()
    calls = []
    pred.requires_grad_().register_hook(calls.append)
    torch.autograd.grad(case(pred, *rest), pred, create_graph=True)
    assert len(calls) == 1

"""Every loss compiled, on the meta device and on a GPU."""

import math

import pytest
import torch
from torch.testing import assert_close

from setpoint import depth, losses
from tests.losses.cases import CASES, SHAPE, each, evaluate, some_mask

CLOSE = {"rtol": 1e-3, "atol": 1e-5}


def poisoned(case):
    mask = some_mask()
    tensors = [x.where(mask, math.nan) for x in case.tensors(torch.float32)]
    return tensors, {"mask": mask, "weight": torch.rand(SHAPE).where(mask, math.inf)}


@each()
def test_the_meta_device(case):
    tensors = [x.to("meta") for x in case.tensors(torch.float16)]
    shared = {"mask": some_mask().to("meta"), "weight": torch.ones(9, 11, device="meta")}
    for call in ({}, {**shared, "reduction": "sample_mean"}):
        value, gradient = evaluate(case, tensors, **call)
        assert (value.device.type, value.dtype, value.shape) == ("meta", torch.float32, ())
        assert gradient.shape == tensors[0].shape


# Nothing is reset between cases, so modules that shared a code object would hit the limit.
@each()
def test_modules_compile_to_one_graph(case):
    tensors, shared = poisoned(case)
    tensors = case.arguments(tensors)
    reduction = case.reductions[CASES.index(case) % len(case.reductions)]
    module = case.module(**case.options, reduction=reduction)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_close(
        evaluate(compiled, tensors, **shared), evaluate(module, tensors, **shared), **CLOSE
    )


@each([case for case in CASES if case.name == "depth.scale_shift_invariant_loss"])
def test_a_compiled_second_derivative_is_right(case):
    (pred, target), mask = case.tensors(), some_mask()
    slope = torch.func.grad(lambda x: case(x, target, mask=mask))
    curvature = torch.func.grad(lambda x: slope(x).square().sum())
    compiled = torch.compile(curvature, fullgraph=True, backend="aot_eager")
    assert_close(compiled(pred), curvature(pred))


def test_many_formulas_compile_in_one_process():
    pred, target = torch.tensor([2.0]), torch.zeros(1)
    for power in range(1, 11):
        loss = losses.pointwise(lambda pred, target, power=power: (pred - target) ** power)
        assert torch.compile(loss, fullgraph=True, backend="eager")(pred, target) == 2**power


def test_changing_sizes_and_options_compile():
    def loss(pred, target, value):
        structure = losses.ssim_loss(pred, target, data_range=value, sigma=value, window_size=3)
        trimmed = depth.scale_shift_invariant_loss(pred, target, trim=value, weight=value)
        masked = losses.quantile_loss(pred, target, quantile=value, mask=target > 0.5)
        return structure + trimmed + masked + losses.huber_loss(pred, target, delta=value)

    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    for size, value in ((8, 0.2), (11, 0.4), (13, 0.7)):
        pred, target = torch.rand(2, size - 4, 1, size, size + 1)
        assert_close(compiled(pred, target, value), loss(pred, target, value), **CLOSE)


def test_inductor_gives_the_same_gradients_and_keeps_the_check_on_labels():
    def loss(pred, target, mask):
        structure = losses.ssim_loss(pred, target, data_range=1, window_size=3, mask=mask)
        dice = losses.dice_loss(pred, target, mask=mask)
        return structure + dice + depth.silog_loss(pred, target, mask=mask)

    mask = some_mask()
    pred, target = torch.rand(2, *SHAPE).where(mask, math.nan)
    compiled = torch.compile(loss, fullgraph=True)
    assert_close(*[evaluate(f, [pred, target, mask]) for f in (compiled, loss)], **CLOSE)
    assert evaluate(compiled, [pred, 255 * target, mask])[0].isnan()


@pytest.mark.gpu
@each()
def test_a_gpu_agrees_and_never_waits(case):
    tensors, shared = poisoned(case)
    expected = evaluate(case, tensors, **shared)
    tensors, shared = [x.cuda() for x in tensors], {name: x.cuda() for name, x in shared.items()}
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda"):
            actual = evaluate(case, tensors, **shared)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected, check_device=False, **CLOSE)

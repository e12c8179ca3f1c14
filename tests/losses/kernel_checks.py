"""SSIM's Triton kernels against float64. `test_kernels.py` runs this file in a process of its own.

It uses the GPU, or the CPU where `TRITON_INTERPRET=1` was set before Triton was imported.
"""

import math
import os
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from setpoint import depth, losses
from tests.losses.cases import evaluate
from tests.losses.ssim_definition import assert_matches, defined_loss, pair

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
on_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="too slow to interpret")
fused = partial(losses.ssim_loss, data_range=1, window_size=3, backend="triton")
by_torch = partial(fused, backend="torch")


def run(loss, tensors, **keywords):
    """`evaluate` on the device. On a GPU, waiting for it is an error."""
    tensors = [x.to(DEVICE) for x in tensors]
    keywords = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in keywords.items()}
    if DEVICE == "cpu":
        return evaluate(loss, tensors, **keywords)
    evaluate(loss, tensors, **keywords)  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        return evaluate(loss, tensors, **keywords)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("padding", ["valid", "reflect", "zeros"])
@pytest.mark.parametrize(
    ("shape", "size", "sigma", "reduction"),
    [
        ((1, 1, 13, 35), 11, 1.5, "mean"),
        ((1, 1, 19, 9), 3, None, "none"),
        ((1, 1, 3, 5, 6), 3, 1.0, "mean"),
        pytest.param((2, 3, 131, 77), 11, 1.5, "none", marks=on_a_gpu),
        pytest.param((2, 2, 13, 37, 45), 7, 1.5, "mean", marks=on_a_gpu),
    ],
    ids=str,
)
def test_value_and_both_gradients_over_holes(shape, size, sigma, reduction, padding):
    tensors, mask = pair(*shape), torch.rand(shape) > 0.3
    poisoned = [x.where(mask, math.nan) for x in tensors]
    shared = {"sigma": sigma, "padding": padding, "reduction": reduction, "mask": mask}
    actual = run(fused, poisoned, wrt=2, window_size=size, **shared)
    assert_matches(actual, partial(defined_loss, size=size, **shared), tensors)


@pytest.mark.parametrize("reduction", ["mean", "weighted_mean", "sample_mean", "sum"])
def test_weights_and_reductions_in_float64(reduction):
    tensors, mask = [x.double() for x in pair(2, 5, 6)], torch.rand(2, 5, 6) > 0.3
    mask[1] &= reduction != "sample_mean"
    shared = {"mask": mask, "weight": torch.rand(5, 6), "reduction": reduction}
    shared["weight"] = shared["weight"].where(mask, math.inf)
    expected = evaluate(by_torch, tensors, **shared)
    assert_close(run(fused, tensors, **shared), expected, rtol=1e-9, atol=1e-12, check_device=False)


def test_a_learned_weight_gets_its_gradient():
    def loss(backend, weight, pred, target):
        return fused(pred, target, weight=weight, backend=backend)

    tensors = [torch.rand(1, 5, 6), *pair(1, 5, 6)]
    assert_matches(run(partial(loss, "triton"), tensors, wrt=2), partial(loss, "torch"), tensors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_beside_bytes_with_any_strides(dtype):
    pred, target = (255 * x for x in pair(2, 7, 12, 2))
    tensors = [pred.to(dtype).permute(0, 3, 1, 2)[..., ::2], target.byte().permute(0, 3, 1, 2)]
    tensors[1] = tensors[1][:1, ..., 6:].expand(2, -1, -1, -1)
    with torch.autocast(DEVICE, dtype):
        actual = run(fused, tensors, data_range=255, reduction="sum")
    assert (actual[0].dtype, actual[1].dtype) == (torch.float32, dtype)
    reference = partial(by_torch, data_range=255, reduction="sum")
    assert_matches(actual[:1], reference, tensors, 1e-5)
    assert_matches(actual, reference, tensors, 1e-2)


def test_float32_is_precise_far_from_zero():
    target = 1000 + functional.avg_pool2d(torch.rand(1, 1, 20, 28), 9, 1)
    tensors, mask = [target + 0.02 * torch.randn_like(target), target], torch.rand(12, 20) > 0.3
    actual = run(fused, tensors, wrt=2, window_size=7, mask=mask)
    assert_matches(actual, partial(by_torch, window_size=7, mask=mask), tensors, 1e-2)


def test_a_perfect_image_an_empty_mask_and_a_nan():
    image, lone = torch.rand(1, 4, 5), torch.zeros(4, 5, dtype=torch.bool)
    assert not any(x.any() for x in run(fused, [image, image]))
    assert not any(x.any() for x in run(fused, [image * math.nan, image], mask=lone))
    lone[0, 0] = True
    assert run(fused, [image * math.nan, image], mask=lone)[0].isnan()


def test_backward_can_be_repeated_batched_and_differentiated():
    pred, target = (x.double().to(DEVICE) for x in pair(1, 4, 5))
    shared = {"mask": target > 0.2, "weight": target, "padding": "reflect"}
    results = []
    for loss in (fused, by_torch):
        value = loss(pred.requires_grad_(), target, **shared)
        value /= 2
        slopes = [torch.autograd.grad(value, pred, retain_graph=True) for _ in range(2)]
        upstream = pred.new_ones(2)
        batched = torch.autograd.grad(value, pred, upstream, True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(value, pred, create_graph=True)
        results.append([*slopes, batched, torch.autograd.grad(slope.square().sum(), pred)])
    assert_close(*results)
    assert_close(torch.func.grad(fused)(pred, target, **shared), 2 * slope)


def test_the_kernels_run_and_may_be_measured():
    pred, target = (x.to(DEVICE) for x in pair(1, 4, 5))
    for context in (nullcontext, torch.inference_mode):
        with context():
            teacher = target.clone()
        node = fused(pred.requires_grad_(), teacher, reduction="sum").grad_fn
        assert node.name() == "_KernelsBackward"
        assert node._forward_cls.setpoint_repeatable


@pytest.mark.parametrize(
    "loss",
    [
        partial(losses.ms_ssim_loss, data_range=1, window_size=3, scale_weights=(0.4, 0.6)),
        depth.photometric_loss,
    ],
    ids=["ms-ssim", "photometric"],
)
def test_the_losses_that_are_built_on_it(loss):
    tensors, shared = pair(1, 2, 7, 9), {"mask": torch.rand(7, 9) > 0.2, "weight": torch.rand(7, 9)}
    actual = run(loss, tensors, wrt=2, backend="triton", **shared)
    assert_matches(actual, partial(loss, backend="torch", **shared), tensors)


@on_a_gpu
def test_full_hd_with_channels_last_is_the_same_every_time():
    tensors = [x.permute(0, 3, 1, 2) for x in pair(1, 1080, 1920, 3)]
    shared = {"window_size": 11, "padding": "zeros"}
    first, second = (run(fused, tensors, **shared) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)
    expected = run(by_torch, [x.double() for x in tensors], **shared)
    for ours, theirs in zip(first, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()

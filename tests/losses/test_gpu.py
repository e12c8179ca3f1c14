"""The losses on CUDA, in the forms that the masked test in `test_compile.py` does not reach."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from setpoint import depth, losses
from tests.losses.cases import CASES, each, evaluate, some_mask
from tests.stacks.test_gpu import synchronising_is_an_error

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
CLOSE = {"rtol": 1e-3, "atol": 1e-5, "check_device": False}


def assert_agrees_without_waiting(loss, tensors, **tolerances):
    expected, tensors = evaluate(loss, tensors), [x.to(DEVICE) for x in tensors]
    with synchronising_is_an_error():
        actual = evaluate(loss, tensors)
    assert_close(actual, expected, **CLOSE | tolerances)


@each()
def test_each_reduction_without_a_mask(case):
    for reduction in case.reductions:
        loss = partial(case, reduction=reduction)
        assert_agrees_without_waiting(loss, case.tensors(torch.float32), atol=1e-4)


@each()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(case, dtype):
    assert_agrees_without_waiting(case, case.tensors(dtype), rtol=1e-2)


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.focal_loss, losses.dice_loss])
@pytest.mark.parametrize("shape", [(50, 4), (2, 21, 67, 45), (2, 1, 9, 8), (2, 3, 5, 6, 7)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64], ids=str)
def test_ignored_labels_trip_no_assertion(loss, shape, dtype):
    labels = torch.randint(max(shape[1], 2), (shape[0], *shape[2:]), dtype=dtype)
    for share in (0.3, 1.0):
        labels[torch.rand(labels.shape) < share] = 255
        tensors = [torch.randn(shape), labels]
        assert_agrees_without_waiting(partial(loss, ignore_index=255), tensors, atol=1e-7)


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.focal_loss, losses.dice_loss])
def test_binary_labels_of_255_give_nan_and_class_weights_need_no_wait(loss):
    logits, labels = torch.randn(2, 3, 9, 8), torch.randint(3, (2, 9, 8), dtype=torch.uint8)
    assert loss(logits[:, :1].to(DEVICE), 255 * (labels > 0).to(DEVICE)).isnan()
    for weights in ([1.0, 2.0, 0.5], torch.tensor([3.0, 2.0, 0.5])):
        assert_agrees_without_waiting(partial(loss, class_weight=weights), [logits, labels])


@each([case for case in CASES if case.name in ("dice_loss", "angular_loss", "ssim_loss-reflect")])
def test_inductor_gives_the_cpus_gradients(case):
    tensors, mask = case.tensors(torch.float32), some_mask()
    compiled = torch.compile(case.module(**case.options), fullgraph=True)
    actual = evaluate(
        compiled, case.arguments([x.to(DEVICE) for x in tensors]), mask=mask.to(DEVICE)
    )
    assert_close(actual, evaluate(case, tensors, mask=mask), **CLOSE)


@pytest.mark.parametrize(
    "options", [{}, {"align": "median"}, {"align": "least_squares", "space": "disparity"}], ids=str
)
def test_depth_metrics(options):
    target = 1 + 5 * torch.rand(3, 1, 20, 24)
    pred = target + torch.rand_like(target)
    pred = 1 / pred if "space" in options else pred
    target[0, :, :5] = target[2] = 0
    score = partial(depth.metrics, min_depth=1e-3, max_depth=10, **options)
    assert_close(score(pred.to(DEVICE), target.to(DEVICE)), score(pred, target), **CLOSE)

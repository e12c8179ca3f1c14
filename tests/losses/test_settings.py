"""Every loss under torch's global settings, and with the features that only CUDA has."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

from setpoint import depth, losses
from setpoint._torch import DispatchMode
from tests.losses.cases import CASES, each, evaluate, some_mask

CLOSE = {"rtol": 1e-3, "atol": 1e-5}
each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
WITH_CONSTANTS = [case for case in CASES if "ssim" in case.name or "normal" in case.name]


@contextlib.contextmanager
def setting(write, value, usual):
    write(value)
    try:
        yield
    finally:
        write(usual)


def half_by_default():
    return setting(torch.set_default_dtype, torch.float16, torch.float32)


class Operators(DispatchMode):
    """Lists the operators that run."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


@each()
@pytest.mark.parametrize("default", [half_by_default, lambda: torch.device("meta")])
def test_the_default_dtype_and_device_change_nothing(case, default):
    tensors, mask = case.tensors(torch.float32), some_mask()
    expected = evaluate(case, tensors, mask=mask)
    with default():
        actual = evaluate(case, tensors, mask=mask)
    assert_close(actual, expected, rtol=0, atol=0)


def test_pooling_counts_beyond_float16():
    mask = torch.ones(400, 400, dtype=torch.bool)
    with half_by_default():
        factors = losses.pooling_factors([mask, 80_000, 320_000.0, torch.tensor(80_000)])
    assert factors.tolist() == [0.25, 0.125, 0.5, 0.125]


@each()
@each_device
def test_deterministic_mode_gives_the_same_result(case, device):
    tensors, mask = case.tensors(torch.float32), some_mask()
    expected = evaluate(case, tensors, mask=mask)
    with setting(torch.use_deterministic_algorithms, True, False), Operators() as operators:
        actual = evaluate(case, [x.to(device) for x in tensors], mask=mask.to(device))
    assert_close(actual, expected, check_device=False, **CLOSE)
    refused_by_cuda = ("median", "nanmedian", "reflection_pad2d_backward")
    assert not [name for name in operators.seen if name.startswith(refused_by_cuda)]


@each_device
def test_the_deterministic_median_with_ties_and_holes(device):
    pred, target = torch.randint(1, 9, (6, 5, 4)).float(), torch.randint(9, (6, 5, 4)).float()
    with setting(torch.use_deterministic_algorithms, True, False):
        aligned = depth.align(pred.to(device), target.to(device), method="median")
    for actual, ours, theirs in zip(aligned.cpu(), pred, target, strict=True):
        assert_close(actual, ours * theirs[theirs > 0].median() / ours[theirs > 0].median())


@pytest.mark.gpu
def test_a_camera_matrix_of_numbers_on_cuda():
    pred, target = torch.rand(2, 3, 1, 9, 11) + 1
    camera = [[9.0, 0, 5], [0, 8, 4], [0, 0, 1]]
    expected = depth.normal_loss(pred, target, intrinsics=torch.tensor(camera))
    actual = depth.normal_loss(pred.cuda(), target.cuda(), intrinsics=camera)
    assert_close(actual.cpu(), expected, **CLOSE)


@pytest.mark.gpu
@each(WITH_CONSTANTS)
def test_a_cuda_graph_replays_on_new_inputs(case):
    static, mask = [x.cuda() for x in case.tensors(torch.float32)], some_mask().cuda()
    evaluate(case, static, mask=mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = evaluate(case, static, mask=mask)
    tensors = case.tensors(torch.float32)
    for old, new in zip(static, tensors, strict=True):
        old.copy_(new)
    graph.replay()
    assert_close(actual, evaluate(case, tensors, mask=mask.cpu()), check_device=False, **CLOSE)


@pytest.mark.gpu
@pytest.mark.parametrize("planes", [1, 2])
def test_ssim_on_cuda_is_not_rounded_to_tf32(planes):
    # In bright, flat images the variances are small differences of large numbers.
    images = 0.9 + 0.02 * torch.rand(2, planes, 1, 256, 256, dtype=torch.float64)
    expected = losses.ssim_loss(*images, data_range=1.0, reduction="none")
    actual = losses.ssim_loss(*images.float().cuda(), data_range=1.0, reduction="none")
    assert_close(actual.cpu().double(), expected, rtol=0, atol=5e-3)

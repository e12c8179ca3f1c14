"""SSIM on volumes, with each padding and over holes, against its definition and its peers."""

import math
import sys
from functools import partial

import kornia
import monai.losses
import pytest
import pytorch_msssim
import torch
from skimage import metrics
from torch.autograd import gradgradcheck
from torch.nn import functional
from torch.testing import assert_close

from benchmarks.losses import published
from setpoint import depth, losses
from tests.losses.cases import evaluate
from tests.losses.ssim_definition import assert_matches, by_definition, defined_loss, pair

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
each_padding = pytest.mark.parametrize("padding", ["valid", "reflect", "zeros"])


@each_device
@each_padding
@pytest.mark.parametrize(
    ("shape", "size", "sigma"),
    [((2, 2, 21, 75), 11, 1.5), ((1, 1, 9, 8), 3, None), ((2, 1, 6, 9, 8), 5, 1.0)],
    ids=str,
)
def test_ssim_is_its_definition(shape, size, sigma, padding, device):
    tensors = pair(*shape)
    loss = partial(losses.ssim_loss, data_range=1, window_size=size, sigma=sigma, padding=padding)
    reference = partial(defined_loss, size=size, sigma=sigma, padding=padding)
    for holes in (0, 0.1, 0.8):
        mask = torch.rand(shape[0], 1, *shape[2:]) >= holes
        poisoned = [x.where(mask, math.nan).to(device) for x in tensors]
        for reduction, wrt in (("mean", 1), ("none", 1), ("mean", 2)):
            given = mask[:, 0].to(device) if holes else None
            actual = evaluate(loss, poisoned, wrt=wrt, mask=given, reduction=reduction)
            assert_matches(actual, partial(reference, mask=mask, reduction=reduction), tensors)


def test_volumes_are_as_in_the_peers():
    tensors = pair(2, 2, 12, 14, 13)
    actual = evaluate(losses.ssim_loss, tensors, data_range=1)
    assert_matches(actual, lambda x, y: 1 - pytorch_msssim.ssim(x, y, data_range=1), tensors)
    assert_matches(actual, monai.losses.SSIMLoss(3), tensors)
    similarity = partial(kornia.metrics.ssim3d, window_size=11, padding="valid")
    assert_matches(actual, lambda x, y: 1 - similarity(x, y).mean(), tensors)
    expected = metrics.structural_similarity(
        *[x.flatten(0, 1).double().numpy() for x in tensors],
        data_range=1,
        channel_axis=0,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    assert actual[0].item() == pytest.approx(1 - expected, rel=1e-5)


@each_padding
def test_volumes_have_second_derivatives_and_compile(padding):
    (pred, target), mask = [x.double() for x in pair(2, 1, 4, 5, 6)], torch.rand(2, 4, 5, 6) > 0.3
    loss = partial(losses.ssim_loss, data_range=1, window_size=3, padding=padding, mask=mask)
    if padding == "reflect":  # the one whose code differs when compiled
        compiled = torch.compile(loss, fullgraph=True, backend="eager")
        assert_close(evaluate(compiled, [pred, target]), evaluate(loss, [pred, target]))
    assert gradgradcheck(partial(loss, target=target), [pred.requires_grad_()], fast_mode=True)


def test_ms_ssim_of_volumes_is_pytorch_msssims():
    tensors, weights = pair(1, 1, 34, 33, 36), [0.2, 0.3, 0.5]
    actual = evaluate(
        losses.ms_ssim_loss, tensors, data_range=1, window_size=3, scale_weights=weights
    )
    peer = partial(pytorch_msssim.ms_ssim, data_range=1, win_size=3, weights=weights)
    assert_matches(actual, lambda x, y: 1 - peer(x, y), tensors)


@each_device
def test_ms_ssim_pools_the_valid_pixels_of_each_block(device):
    tensors, mask = pair(2, 2, 24, 28), torch.rand(2, 1, 24, 28) > 0.6

    def reference(pred, target):
        valid, product = mask.double(), 1
        for last, exponent in ((False, 0.2), (False, 0.3), (True, 0.5)):
            luminance, structure, counted = by_definition(pred, target, valid, size=5)
            each = luminance * structure if last else structure
            product = product * ((each * counted).sum((2, 3)) / counted.sum((2, 3))) ** exponent
            share = functional.avg_pool2d(valid, 2)
            pred, target = [
                functional.avg_pool2d(x * valid, 2) / share.clamp_min(0.25) for x in (pred, target)
            ]
            valid = share.sign()
        return 1 - product.mean()

    loss = losses.MSSSIMLoss(data_range=1, window_size=5, scale_weights=(0.2, 0.3, 0.5))
    actual = evaluate(loss, [x.to(device) for x in tensors], mask=mask.to(device))
    assert_matches(actual, reference, tensors)


@each_device
def test_photometric_counts_each_valid_pixel(device):
    tensors, mask = pair(2, 3, 10, 12), torch.rand(2, 1, 10, 12) > 0.5

    def reference(view, image):
        structure = defined_loss(view, image, mask, size=3, sigma=None, padding="reflect")
        return 0.425 * structure + 0.15 * (view - image).abs().masked_select(mask).mean()

    actual = evaluate(depth.photometric_loss, [x.to(device) for x in tensors], mask=mask.to(device))
    assert_matches(actual, reference, tensors)


@each_device
@pytest.mark.parametrize(
    "loss",
    [
        losses.SSIMLoss(data_range=1),
        losses.SSIMLoss(data_range=1, padding="zeros"),
        losses.MSSSIMLoss(data_range=1, scale_weights=(0.4, 0.6)),
        depth.PhotometricLoss(),
    ],
    ids=["valid", "zeros", "ms", "photometric"],
)
def test_float32_is_precise_far_from_zero(loss, device):
    levels = torch.tensor([300.0, 1000.0]).view(2, 1, 1, 1)
    target = levels + functional.avg_pool2d(torch.rand(2, 1, 49, 56), 9, 1)
    tensors = [target + 0.02 * torch.randn_like(target), target]
    for mask in (None, torch.rand(target.shape) > 0.3):
        for wrt in (1, 2):
            given = mask if mask is None else mask.to(device)
            actual = evaluate(loss, [x.to(device) for x in tensors], wrt=wrt, mask=given)
            assert_matches(actual, partial(loss, mask=mask), tensors, 1e-2)


@each_padding
@pytest.mark.parametrize("shape", [(32, 32, 3), (2, 32, 32, 3), (32, 32, 1)], ids=str)
def test_channels_that_come_last_are_refused(shape, padding):
    with pytest.raises(ValueError, match="movedim"):
        losses.ssim_loss(*pair(*shape), data_range=1, padding=padding)


def test_no_smaller_window_is_advised_for_four_channels_that_come_last():
    with pytest.raises(ValueError, match="move them to axis 1") as error:
        losses.ssim_loss(*pair(32, 32, 4), data_range=1)
    assert "window_size" not in str(error.value)


def test_one_colour_image_is_never_scored_as_three_grey_ones():
    view, image = pair(3, 12, 13)
    assert_close(
        depth.photometric_loss(view, image), published.photometric(view[None], image[None])
    )
    for views, reduction in (([view, 1 - view], "mean"), (view, "sum"), (view, "none")):
        with pytest.raises(ValueError, match=r"\(B, C, H, W\).*\[None\]"):
            depth.photometric_loss(views, image, reduction=reduction)
    with pytest.raises(ValueError, match=r"\(B, C, H, W\).*\[None\]"):
        depth.smoothness_loss(view[:, None], image)


@pytest.mark.gpu
def test_a_gpu_has_second_derivatives_transforms_and_nans():
    pred, target = [x.cuda() for x in pair(2, 1, 20, 24)]
    loss = partial(losses.ssim_loss, target=target, data_range=1, mask=target > 0.2)
    expected = torch.func.grad(lambda x: torch.func.grad(loss)(x).square().sum())(pred)
    (slope,) = torch.autograd.grad(loss(pred.requires_grad_()), pred, create_graph=True)
    (actual,) = torch.autograd.grad(slope.square().sum(), pred)
    assert (actual - expected).norm() < 1e-3 * expected.norm()
    assert_close(torch.compile(loss, fullgraph=True, backend="aot_eager")(pred), loss(pred))
    assert loss(pred.where(target < target.max(), math.nan)).isnan()


@pytest.mark.parametrize("unit", [255, 1e-3])
def test_the_images_units_do_not_matter(unit):
    tensors = pair(2, 3, 24, 25)
    ms_ssim = partial(losses.ms_ssim_loss, scale_weights=(0.4, 0.6))
    for loss in (losses.ssim_loss, ms_ssim, depth.photometric_loss):
        actual = loss(*[unit * x for x in tensors], data_range=unit)
        assert_close(actual, loss(*tensors, data_range=1))


def test_without_triton_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match="pip install triton"):
        losses.ssim_loss(*pair(1, 12, 12), data_range=1, backend="triton")

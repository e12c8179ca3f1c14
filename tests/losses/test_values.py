"""Values and gradients against peers, and against the published forms in float64."""

import math
from functools import partial

import kornia
import pytest
import pytorch_msssim
import torch
from skimage import data, metrics
from torch.nn import functional
from torch.testing import assert_close

from benchmarks.losses import published
from setpoint import depth, losses
from tests.losses.cases import evaluate, on_both_paths

CAMERA = (50.0, 45.0, 14.0, 9.0)
DEPTH = {
    "l1": (depth.l1_loss, published.depth_l1),
    "l2": (depth.l2_loss, published.depth_l2),
    "relative": (depth.relative_loss, published.relative),
    "inverse": (depth.inverse_depth_loss, published.inverse_depth),
    "berhu": (depth.berhu_loss, published.berhu),
    "silog": (depth.silog_loss, published.silog),
    "silog-1": (partial(depth.silog_loss, lam=1), partial(published.silog, lam=1)),
    "least-squares": (depth.scale_shift_invariant_loss, published.least_squares_invariant),
    "median": (
        partial(depth.scale_shift_invariant_loss, alignment="median"),
        published.median_invariant,
    ),
    "trimmed": (
        partial(depth.scale_shift_invariant_loss, alignment="median", trim=0.25),
        partial(published.median_invariant, trim=0.25),
    ),
    "gradient": (depth.gradient_matching_loss, published.gradient_matching),
    "normal": (
        partial(depth.normal_loss, intrinsics=CAMERA),
        partial(published.normal, intrinsics=CAMERA),
    ),
}
GENERAL = {
    "mse": (losses.mse_loss, functional.mse_loss),
    "l1": (losses.l1_loss, functional.l1_loss),
    "huber": (partial(losses.huber_loss, delta=2), partial(functional.huber_loss, delta=2)),
    "rmse": (losses.rmse_loss, published.rmse),
    "log-cosh": (losses.log_cosh_loss, lambda pred, target: (pred - target).cosh().log().mean()),
    "quantile": (
        partial(losses.quantile_loss, quantile=0.9),
        partial(published.quantile, quantile=0.9),
    ),
    **{
        name: (getattr(losses, name), partial(getattr(kornia.losses, name), reduction="mean"))
        for name in ("charbonnier_loss", "cauchy_loss", "welsch_loss", "geman_mcclure_loss")
    },
}
SHAPES = pytest.mark.parametrize(
    "shape", [(8, 1, 240, 320), (3, 1, 17, 29), (1, 1, 4, 37)], ids=str
)


def scene(shape):
    """A prediction; a target with holes marked 0; and that with holes marked 0, NaN and inf."""
    pred, target = 0.5 + 9 * torch.rand(2, *shape)
    holes = torch.rand(shape) < 0.2
    marks = torch.tensor([0, math.nan, math.inf])[torch.randint(3, shape)]
    return pred, target * ~holes, marks.where(holes, target)


def assert_matches(actual, reference, tensors, tolerance=1e-4):
    value, gradient = evaluate(reference, [x.double() for x in tensors])
    assert_close(actual[0].double(), value, rtol=tolerance / 10, atol=0)
    assert (actual[1] - gradient).norm() <= tolerance * gradient.norm()


@SHAPES
@on_both_paths
@pytest.mark.parametrize("name", DEPTH)
def test_depth_losses(name, shape):
    (ours, reference), (pred, target, marked) = DEPTH[name], scene(shape)
    if name == "least-squares":
        pred = pred + target  # The published form lets an inverted map take a negative scale.
    if name in ("median", "trimmed"):
        # In float32, two of this many pixels can tie for the median or for the last place.
        pred, marked = pred.double() + 1e-9 * torch.rand(shape), marked.double()
    assert_matches(
        evaluate(ours, [pred, marked]),
        reference,
        [pred, target],
        1e-3 if name == "normal" else 1e-4,
    )


@SHAPES
@on_both_paths
@pytest.mark.parametrize("name", GENERAL)
def test_general_losses(name, shape):
    (ours, reference), (pred, target, marked) = GENERAL[name], scene(shape)
    mask = target > 0
    assert_matches(evaluate(ours, [pred, target]), reference, [pred, target])
    masked = partial(published.masked(reference), mask=mask)
    assert_matches(evaluate(ours, [pred, marked], mask=mask), masked, [pred, target])


@SHAPES
def test_smoothness_and_confidence(shape):
    pred, target, marked = scene(shape)
    image, confidence = torch.rand(shape[0], 3, *shape[2:]), 1 + torch.rand(shape)
    assert_matches(
        evaluate(depth.smoothness_loss, [pred, image]), published.smoothness, [pred, image]
    )
    actual = evaluate(depth.confidence_loss, [pred, marked, confidence])
    assert_matches(actual, published.confidence, [pred, target, confidence])


def test_weighted_mean_is_torchs_weighted_mse():
    pred, target, weight = torch.rand(3, 4, 5)
    actual = losses.mse_loss(pred, target, weight=weight, reduction="weighted_mean")
    assert_close(actual, functional.mse_loss(pred, target, weight=weight))


@pytest.mark.parametrize(
    "name", ["cauchy_loss", "welsch_loss", "geman_mcclure_loss", "charbonnier_loss"]
)
def test_scale_sets_the_unit_of_error(name):
    loss, (pred, target) = getattr(losses, name), torch.randn(2, 50)
    unit = 3 if name == "charbonnier_loss" else 1
    assert_close(loss(3 * pred, 3 * target, scale=3), unit * loss(pred, target))


def test_log_cosh_is_precise_at_both_ends():
    errors = torch.tensor([1e-6, -1e-3, 1e4, -1e30])
    expected = torch.tensor([5e-13, 5e-7, 1e4 - math.log(2), 1e30])
    assert_close(
        losses.log_cosh_loss(errors, 0 * errors, reduction="none"), expected, rtol=1e-5, atol=0
    )
    _, gradient = evaluate(losses.log_cosh_loss, [errors, 0 * errors], reduction="sum")
    assert_close(2 * gradient, errors.tanh(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("by_formula", [False, True])
def test_log_cosh_has_the_slope_tanh_at_every_size(by_formula):
    sizes = torch.cat([torch.logspace(-12, 12, 25), torch.tensor([19.99, 20, 20.01])])
    errors = torch.cat([sizes, -sizes]).requires_grad_()
    zeros = torch.zeros_like(errors, requires_grad=by_formula)
    losses.log_cosh_loss(errors, zeros, reduction="sum").backward()
    assert_close(errors.grad, errors.tanh(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("loss", [losses.log_cosh_loss, losses.huber_loss, losses.charbonnier_loss])
def test_smooth_losses_have_unit_curvature_at_zero(loss):
    zero = torch.zeros(1)
    assert torch.func.hessian(loss)(zero, zero).item() == pytest.approx(1)


def test_total_variation_is_kornias():
    image = torch.rand(2, 3, 7, 9)
    for reduction, over_planes in (("mean", torch.mean), ("sum", torch.sum)):
        expected = over_planes(kornia.losses.total_variation(image, reduction))
        assert_close(losses.total_variation(image, reduction=reduction), expected)


def test_total_variation_counts_whole_pairs():
    image = torch.tensor([[[0.0, 1, 9, 4, 7]]])
    assert losses.total_variation(image, mask=image != 9) == (1 + 3) / 2


def photographs(height, width):
    target = torch.from_numpy(data.astronaut()[:height, :width] / 255).permute(2, 0, 1).float()
    target = torch.stack([target, target.flip(-1) / 2])
    return target + 0.1 * torch.randn_like(target), target


@pytest.mark.parametrize("size", [(11, 11), (37, 53), (161, 178), (192, 176)], ids=str)
def test_ssim_and_ms_ssim_are_pytorch_msssims(size):
    tensors = photographs(*size)
    pairs = [(losses.ssim_loss, pytorch_msssim.ssim), (losses.ms_ssim_loss, pytorch_msssim.ms_ssim)]
    for ours, peer in pairs[: 1 + (min(size) > 160)]:
        actual = evaluate(ours, tensors, data_range=1)
        assert_matches(actual, lambda x, y, peer=peer: 1 - peer(x, y, data_range=1), tensors, 1e-3)


def test_ssim_is_scikit_images():
    pred, target = (255 * x[:1].double() for x in photographs(40, 57))
    expected = metrics.structural_similarity(
        pred[0].numpy(),
        target[0].numpy(),
        data_range=255,
        channel_axis=0,
        gaussian_weights=True,
        use_sample_covariance=False,
    )
    assert losses.ssim_loss(pred, target, data_range=255).item() == pytest.approx(
        1 - expected, rel=1e-9
    )


def test_reflected_ssim_is_kornias():
    pred, target = (x.double() for x in photographs(20, 23))
    actual = losses.ssim_loss(pred, target, data_range=1, padding="reflect", reduction="none")
    assert_close(actual, 1 - kornia.metrics.ssim(pred, target, 11), rtol=1e-4, atol=1e-5)


def test_a_mask_leaves_the_windows_without_a_hole_as_they_are():
    pred, target = (x.double() for x in photographs(40, 44))
    mask = torch.rand(2, 1, 40, 44) > 0.005
    whole = functional.max_pool2d((~mask).float(), 11, 1) == 0
    loss = losses.SSIMLoss(data_range=1, reduction="none")
    assert 0 < whole.sum() < whole.numel()
    assert_close(
        loss(pred, target, mask=mask).masked_select(whole), loss(pred, target).masked_select(whole)
    )


@pytest.mark.parametrize("loss", [losses.ssim_loss, losses.ms_ssim_loss])
def test_an_image_smaller_than_the_window_is_refused(loss):
    with pytest.raises(ValueError, match=r"at least \d+ pixels.*window_size"):
        loss(*photographs(10, 200), data_range=1)


def test_photometric_is_monodepth2s():
    warped, image = photographs(19, 26)
    actual = evaluate(depth.photometric_loss, [warped, image])
    assert_matches(actual, published.photometric, [warped, image], 1e-3)
    expected = published.photometric_map(warped.double(), image.double())
    each_pixel = depth.photometric_loss(warped.double(), image, reduction="none")
    assert_close(each_pixel, expected)
    assert_close(depth.photometric_loss(warped.double(), image, reduction="sum"), expected.sum())


def test_several_views_take_the_least_loss_at_each_pixel():
    views = torch.rand(4, 2, 3, 8, 9, dtype=torch.float64)
    actual = evaluate(lambda *x: depth.photometric_loss(x[:3], x[3]), views, wrt=3)
    assert_close(
        actual, evaluate(lambda *x: published.minimum_reprojection(x[:3], x[3]), views, wrt=3)
    )


def test_each_view_can_have_its_own_mask():
    first, second, image = torch.rand(3, 1, 3, 6, 12, dtype=torch.float64)
    columns = torch.arange(12)[None]
    masks = [columns < 7, (columns > 2) & (columns < 10)]
    a, b = (
        depth.photometric_loss(view, image, mask=mask, reduction="none")
        for view, mask in zip((first, second), masks, strict=True)
    )
    assert_close(a[..., :6], published.photometric_map(first, image)[..., :6])
    assert_close(b[..., 4:9], published.photometric_map(second, image)[..., 4:9])
    expected = torch.cat([a[..., :3], a.minimum(b)[..., 3:7], b[..., 7:10]], -1).mean()
    views = [first.where(masks[0], math.nan), second.where(masks[1], math.nan), image]
    value, *gradients = evaluate(
        lambda *x: depth.photometric_loss(x[:2], x[2], mask=masks), views, wrt=3
    )
    assert_close(value, expected)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_normal_loss_is_the_angle_between_two_planes():
    matrix = torch.tensor([[50.0, 3, 14], [0, 45, 9], [0, 0, 1]], dtype=torch.float64)
    rows, columns = torch.meshgrid(torch.arange(12), torch.arange(20), indexing="ij")
    rays = torch.stack([columns, rows, rows**0], -1).double() @ matrix.inverse().T
    normals = torch.tensor([[0.3, -0.2, 1], [-0.4, 0.1, 1]], dtype=torch.float64)
    pred, target = (rays @ normals.T).reciprocal().permute(2, 0, 1)[:, None]
    expected = functional.cosine_similarity(*normals, dim=0).acos()
    assert_close(depth.normal_loss(7 * pred, target, intrinsics=matrix), expected)
    assert_close(depth.NormalLoss()(pred, target, intrinsics=matrix[None]), expected)
    with pytest.raises(ValueError, match=r"intrinsics must have shape.*\(4, 4\)"):
        depth.normal_loss(pred, target, intrinsics=torch.eye(4))


def test_each_image_has_its_own_camera():
    pred, target = 1 + torch.rand(2, 2, 1, 5, 6)
    cameras = torch.tensor([CAMERA, (9.0, 9.0, 2.0, 2.0)])
    alone = [depth.normal_loss(pred[i], target[i], intrinsics=cameras[i]) for i in range(2)]
    assert_close(depth.NormalLoss(intrinsics=cameras)(pred, target), sum(alone) / 2)

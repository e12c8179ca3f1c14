"""Faults that people have reported in published losses, each with its right result."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from setpoint import depth, losses
from setpoint.losses import safe
from tests.losses.cases import evaluate


def run(loss, *values, **options):
    """The value and gradient, as Python numbers."""
    value, gradient = evaluate(loss, [torch.as_tensor(x).float() for x in values], **options)
    return value.item(), (2 * gradient).flatten().tolist()


def test_silog_of_all_zero_labels_is_an_attached_zero():
    assert run(depth.silog_loss, [1, 2], [0, 0]) == (0, [0, 0])


@pytest.mark.parametrize("low", [0, -1e-3, -5])
@pytest.mark.parametrize(
    "loss",
    [
        depth.silog_loss,
        depth.l1_loss,
        depth.l2_loss,
        depth.berhu_loss,
        depth.relative_loss,
        depth.inverse_depth_loss,
    ],
)
def test_a_zero_or_negative_prediction_is_pushed_up(loss, low):
    for others in (1, 1000):
        value, gradient = run(loss, [low] + [2.1] * others, [1] + [2] * others)
        assert math.isfinite(value)
        assert -100 < gradient[0] < 0


@pytest.mark.parametrize("loss", [depth.silog_loss, depth.inverse_depth_loss, depth.relative_loss])
def test_a_zero_target_is_ignored_not_filled(loss):
    value, (gradient,) = run(loss, [3], [2])
    assert run(loss, [5, 3], [0, 2]) == (value, [0, gradient])
    assert run(loss, [5, 3], [0, 2], mask=tensor([False, True])) == (value, [0, gradient])


def test_silog_of_a_scaled_prediction_is_zero_when_scale_invariant():
    target = torch.arange(1.0, 8)
    assert run(depth.silog_loss, target, target) == (0, [0] * 7)
    for factor in range(2, 21):
        value, gradient = run(depth.silog_loss, factor * target, target, lam=1)
        assert 0 <= value < 1e-6
        assert all(map(math.isfinite, gradient))


def test_the_unbiased_variance_of_one_pixel_is_zero():
    value, _ = run(depth.silog_loss, [math.e], [1], convention="adabins")
    assert value == pytest.approx(10 * math.sqrt(0.15))


@pytest.mark.parametrize(
    ("convention", "expected"), [("bts", 6.2639), ("adabins", 7.4332), ("depth_anything", 0.7487)]
)
def test_silog_conventions_are_named(convention, expected):
    value, _ = run(depth.silog_loss, [1, 2, 4], [1, 1, 1], convention=convention)
    assert value == pytest.approx(expected, abs=1e-4)


def test_berhu_by_hand():
    assert run(depth.berhu_loss, [1.1, 2], [1, 1])[0] == pytest.approx(1.35)


@pytest.mark.parametrize("alignment", ["least_squares", "median"])
@pytest.mark.parametrize(("valid", "kept"), [(5, 4), (10, 8), (11, 8), (15, 12), (35, 28)])
def test_trimming_drops_the_worst_share_of_the_valid_pixels(alignment, valid, kept):
    pred, target = 1 + torch.rand(2, 1, 1, 40)
    shared = {"alignment": alignment, "mask": torch.arange(40)[None] < valid}
    errors = depth.scale_shift_invariant_loss(pred, target, reduction="none", **shared)
    expected = errors[0, 0, :valid].sort().values[:kept].sum() / valid
    assert_close(depth.scale_shift_invariant_loss(pred, target, trim=0.2, **shared), expected)


def test_nothing_is_trimmed_by_default():
    pred, target = 1 + torch.rand(2, 1, 4, 5)
    assert depth.scale_shift_invariant_loss(pred, target, reduction="none").all()


def test_the_median_leaves_out_invalid_pixels():
    aligned = depth.align(
        tensor([[[5.0, 6, 7, 8, 9]]]), tensor([[[0.0, 0, 0, 1, 1]]]), method="median"
    )
    assert_close(aligned, tensor([[[5.0, 6, 7, 8, 9]]]) / 8)


@pytest.mark.parametrize("alignment", ["least_squares", "median"])
def test_an_invariant_loss_ignores_the_output_range(alignment):
    pred, target = 1 + torch.rand(2, 2, 6, 7)
    loss = depth.ScaleShiftInvariantLoss(alignment=alignment)
    assert_close(loss(100 * pred + 7, target), loss(pred, target))


def test_least_squares_does_not_cancel_far_from_zero():
    pred, target = 1000 + 0.1 * torch.rand(1, 64, 64), 1 + torch.rand(1, 64, 64)
    target += 10 * (pred - 1000)
    expected = depth.scale_shift_invariant_loss(pred.double(), target)
    assert_close(
        depth.scale_shift_invariant_loss(pred, target), expected.float(), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("constant", [0, 0.3, 1234.5])
def test_a_constant_prediction_still_learns_under_least_squares(constant):
    target = 1 + torch.rand(1, 30, 31)
    _, gradient = evaluate(depth.scale_shift_invariant_loss, [0 * target + constant, target])
    assert_close(2 * gradient * target.numel(), target.mean() - target, rtol=0, atol=1e-3)


def test_nan_behind_a_mask_reaches_neither_value_nor_gradient():
    mask = tensor([True, False])
    assert run(losses.l1_loss, [1, 1], [0, math.nan], mask=mask) == (1, [1, 0])
    assert run(losses.mse_loss, [1, 1], [0, math.nan], mask=mask) == (1, [2, 0])


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"pred \(2, 1\) and target \(2,\)"):
        losses.mse_loss(torch.ones(2, 1), torch.ones(2))
    for batch in (1, 2):
        with pytest.raises(ValueError, match="Shapes must be equal"):
            depth.l1_loss(torch.ones(batch, 1, 4, 4), torch.ones(batch, 4, 4))


def test_a_half_precision_sum_does_not_overflow():
    ones = torch.ones(256, 256, dtype=torch.float16)
    assert losses.l1_loss(ones, 0 * ones, reduction="sum") == 65536
    assert losses.mse_loss(300 * ones, 0 * ones) == 90000


def test_ssim_is_right_under_autocast():
    pred, target = 0.8 + 0.02 * torch.rand(2, 1, 1, 32, 32)
    expected = losses.ssim_loss(pred.double(), target, data_range=1)
    with torch.autocast("cpu", torch.bfloat16):
        assert losses.ssim_loss(0 * pred, 0 * pred, data_range=1) == 0
        assert_close(
            losses.ssim_loss(pred, target, data_range=1), expected.float(), rtol=1e-3, atol=0
        )


def test_ms_ssim_of_an_inverted_image_is_finite():
    image = torch.rand(1, 1, 161, 161)
    value, gradient = run(losses.ms_ssim_loss, 1 - image, image, data_range=1)
    assert 1 < value <= 2
    assert all(map(math.isfinite, gradient))


def test_ms_ssim_trains_a_prediction_whose_similarity_is_negative():
    image = torch.rand(1, 1, 12, 12, dtype=torch.float64)
    pred = (0.6 - 0.2 * image).requires_grad_()
    loss = losses.MSSSIMLoss(data_range=1, window_size=3, scale_weights=(0.4, 0.6))
    assert loss(pred, image) > 1
    assert torch.autograd.gradcheck(lambda x: loss(x, image), [pred], fast_mode=True)
    optimizer = torch.optim.Adam([pred], lr=0.03)
    for _ in range(60):
        optimizer.zero_grad()
        loss(pred, image).backward()
        optimizer.step()
    assert loss(pred, image) < 0.05


def test_rmse_needs_no_epsilon():
    assert run(losses.rmse_loss, [1, 2], [1, 2]) == (0, [0, 0])


@pytest.mark.parametrize(("other", "expected"), [([2, 0, 0], 0), ([-2, 0, 0], math.pi)])
def test_the_angle_of_parallel_vectors_has_a_finite_gradient(other, expected):
    assert run(safe.angle, [1, 0, 0], other) == (pytest.approx(expected), [0, 0, 0])


def test_means_of_uneven_micro_batches_are_pooled():
    parts = [tensor([4.0]), torch.zeros(3)]
    factors = losses.pooling_factors([len(part) for part in parts])
    assert sum(f * losses.l1_loss(x, 0 * x) for f, x in zip(factors, parts, strict=True)) == 1


def test_the_confidence_loss_may_be_negative():
    assert run(depth.confidence_loss, [1], [1], [2])[0] == pytest.approx(-0.139, abs=1e-3)


@pytest.mark.parametrize("views", [2, 4])
def test_views_of_a_point_map_are_not_taken_for_its_components(views):
    points = torch.ones(2, views, 16, 16, 3)
    with pytest.raises(ValueError, match="Pass dim=-1"):
        losses.distance_loss(points, 0 * points)


def test_tensors_among_the_intrinsics_count_as_a_stacked_tensor_does():
    pred, target = torch.rand(2, 2, 1, 8, 8) + 1
    focal = tensor([20.0, 30.0], requires_grad=True)
    stacked = torch.stack([focal, focal, tensor([4.0, 4.0]), tensor([3.0, 3.0])], 1)
    values = [
        depth.normal_loss(pred, target, intrinsics=camera)
        for camera in [(focal, focal, 4.0, tensor(3.0)), stacked]
    ]
    assert_close(*values)
    assert_close(*[torch.autograd.grad(value, focal) for value in values])


def test_an_empty_batch_without_channels_can_be_reflected():
    empty = torch.rand(0, 12, 12)
    assert losses.ssim_loss(empty, empty, data_range=1.0, padding="reflect") == 0
    assert depth.photometric_loss(empty, empty) == 0

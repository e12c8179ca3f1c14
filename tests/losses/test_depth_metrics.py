"""`depth.valid`, `depth.align` and `depth.metrics`."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from setpoint import depth


def by_numpy(pred, target):
    logs, ratios = np.log(pred / target), np.maximum(pred / target, target / pred)
    return {
        "abs_rel": np.mean(np.abs(pred - target) / target),
        "sq_rel": np.mean((pred - target) ** 2 / target),
        "rmse": np.sqrt(np.mean((pred - target) ** 2)),
        "rmse_log": np.sqrt(np.mean(logs**2)),
        "log10": np.mean(np.abs(np.log10(pred) - np.log10(target))),
        "silog": 100 * np.std(logs),
        **{f"delta{k}": np.mean(ratios < 1.25**k) for k in (1, 2, 3)},
    }


def test_valid_is_finite_and_positive():
    target = torch.tensor([1, 0, -1, math.nan, math.inf, 2])
    assert depth.valid(target).tolist() == [True, False, False, False, False, True]
    assert depth.valid(target, mask=target > 1).tolist() == [False] * 5 + [True]
    assert depth.valid(torch.tensor([0, 65535], dtype=torch.uint16)).tolist() == [False, True]


def test_metrics_are_per_image_within_the_range_and_skip_empty_images():
    pred, target = 12 * torch.rand(2, 3, 1, 9, 11, dtype=torch.float64)
    target[0, :, :5], target[1, :, 0], target[2] = math.inf, math.nan, 0
    counted = (target > 1) & (target < 10)
    images = [
        by_numpy(pred[i][counted[i]].clamp(1, 10).numpy(), target[i][counted[i]].numpy())
        for i in range(2)
    ]
    pred = pred.where(counted, math.nan)
    mean = depth.metrics(pred, target, min_depth=1, max_depth=10)
    each = depth.metrics(pred, target, min_depth=1, max_depth=10, reduction="none")
    assert list(mean) == list(images[0])
    for name in mean:
        expected = [image[name] for image in images]
        assert mean[name].item() == pytest.approx(np.mean(expected))
        assert each[name].tolist() == pytest.approx([*expected, math.nan], nan_ok=True)


def test_delta_is_strict_and_fails_a_negative_prediction():
    result = depth.metrics(torch.tensor([[[1.25, 1.0, -1.0, 0.0]]]), torch.ones(1, 1, 4))
    assert (result["delta1"], result["delta2"]) == (0.25, 0.5)
    assert all(value.isfinite() for value in result.values())


def test_a_nan_prediction_shows_in_every_metric():
    result = depth.metrics(torch.tensor([[[math.nan, 1.0]]]), torch.ones(1, 1, 2), max_depth=10)
    assert all(value.isnan() for value in result.values())


@pytest.mark.parametrize(
    ("crop", "size", "rows", "columns"),
    [
        ("nyu", (480, 640), (45, 471), (41, 601)),
        ("kitti_garg", (375, 1242), (153, 371), (44, 1197)),
        ("kitti_eigen", (375, 1242), (124, 342), (44, 1197)),
    ],
)
def test_crops(crop, size, rows, columns):
    pred, target = 1 + torch.rand(2, 1, *size, dtype=torch.float64)
    window = (..., slice(*rows), slice(*columns))
    assert_close(
        depth.metrics(pred, target, crop=crop), depth.metrics(pred[window], target[window])
    )


@pytest.mark.parametrize(
    "options",
    [{"crop": "nyu"}, {"crop": "eigen"}, {"align": "mean"}, {"min_depth": 5, "max_depth": 1}],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        depth.metrics(torch.ones(1, 4, 4), torch.ones(1, 4, 4), **options)


def test_a_map_without_a_batch_axis_is_refused():
    with pytest.raises(ValueError, match=r"\(B, H, W\), got \(4, 4\)"):
        depth.metrics(torch.ones(4, 4), torch.ones(4, 4))


def test_least_squares_alignment_is_numpys():
    pred, target = torch.randn(2, 2, 1, 6, 7, dtype=torch.float64)
    pred += 2 * target
    aligned = depth.align(pred, target, valid="positive")
    for ours, theirs, result in zip(pred, target, aligned, strict=True):
        scale, shift = np.polyfit(ours[theirs > 0], theirs[theirs > 0], 1)
        assert_close(result, scale * ours + shift)


@pytest.mark.parametrize(("method", "shift"), [("median", 0), ("least_squares", 3)])
def test_alignment_recovers_each_image_and_leaves_an_empty_one(method, shift):
    truth = 1 + torch.rand(3, 1, 6, 7)
    pred = truth * torch.tensor([0.1, 50, 2]).view(3, 1, 1, 1) + shift
    target = truth * (torch.rand_like(truth) > 0.5)
    target[2] = 0
    expected = torch.cat([truth[:2], pred[2:]])
    assert_close(depth.align(pred, target, method=method), expected, rtol=1e-4, atol=0)
    assert depth.metrics(pred, target, align=method)["abs_rel"] < 1e-5


@pytest.mark.parametrize("method", ["median", "least_squares"])
def test_a_loss_on_an_aligned_map_ignores_poison_and_has_true_gradients(method):
    pred, target = 1 + torch.rand(2, 2, 1, 4, 5, dtype=torch.float64)
    pred[..., 0, 0] = target[..., 0, 0] = math.nan

    def loss(x):
        return depth.l2_loss(depth.align(x, target, method=method), target)

    assert torch.autograd.gradcheck(loss, [pred.requires_grad_()])
    assert_close(torch.compile(loss, fullgraph=True, backend="eager")(pred), loss(pred))

"""Metrics of a disparity, and metrics over a data set and over ranks."""

import math
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchmetrics import MetricCollection

from setpoint import depth
from setpoint.integrations.torchmetrics import DepthMetrics
from tests.losses.test_depth_metrics import by_numpy
from tests.stacks.ranks import on_two_ranks

OPTIONS = {"max_depth": 9, "align": "least_squares", "space": "disparity"}


def data_set():
    """Disparities and depths. The third image has no valid pixel."""
    generator = torch.Generator().manual_seed(0)
    truth, noise, holes = torch.rand(3, 7, 1, 9, 11, generator=generator, dtype=torch.float64)
    truth, holes[2] = 1 + 9 * truth, 0
    return 3 / truth + noise, truth * (holes > 0.3)


def test_a_disparity_is_aligned_there_then_capped_and_inverted():
    pred, target = data_set()
    scores = depth.metrics(pred, target, reduction="none", **OPTIONS)
    for i in (0, 1, 6):
        counted = (target[i] > 0) & (target[i] < 9)
        ours, theirs = pred[i][counted].numpy(), target[i][counted].numpy()
        aligned = np.polyval(np.polyfit(ours, 1 / theirs, 1), ours)
        expected = by_numpy(1 / aligned.clip(1 / 9), theirs)
        assert {name: x[i].item() for name, x in scores.items()} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("align", "scale", "shift"), [(None, 1, 0), ("median", 3, 0), ("least_squares", 3, -1)]
)
def test_a_perfect_disparity_scores_0(align, scale, shift):
    _, target = data_set()
    scores = depth.metrics(scale / target + shift, target, align=align, space="disparity")
    assert scores["abs_rel"] < 1e-12
    assert scores["delta1"] == 1


@pytest.mark.parametrize(("max_depth", "read_as"), [(None, 2000), (10, 10)])
def test_a_disparity_of_0_or_less_is_far_away(max_depth, read_as):
    pred, target = torch.tensor([[[0.0, -1.0]]]), torch.full((1, 1, 2), 2.0)
    scores = depth.metrics(pred, target, max_depth=max_depth, space="disparity")
    assert scores["rmse"].item() == pytest.approx(read_as - 2)


def test_uneven_batches_give_the_scores_of_the_whole_set():
    pred, target = data_set()
    mask = torch.rand(7, 9, 11) > 0.2
    metric = DepthMetrics(**OPTIONS)
    for part in (slice(0, 2), slice(2, 3), slice(3, 3), slice(3, 7)):
        batch = depth.metrics(pred[part], target[part], mask=mask[part], **OPTIONS)
        actual = metric(pred[part], target[part], mask=mask[part])
        assert_close(actual, batch, equal_nan=True, check_dtype=False)
    expected = depth.metrics(pred, target, mask=mask, **OPTIONS)
    assert_close(pickle.loads(pickle.dumps(metric)).compute(), expected, check_dtype=False)


def test_a_nan_prediction_shows_until_a_reset():
    (pred, target), metrics = data_set(), MetricCollection([DepthMetrics()], prefix="val/")
    with torch.inference_mode():
        metrics.update(pred * math.nan, target)
    metrics.update(pred, target)
    assert all(value.isnan() for value in metrics.compute().values())
    metrics.reset()
    metrics.update(pred, target)
    assert_close(metrics.compute()["val/rmse"], depth.metrics(pred, target)["rmse"].float())


def test_a_bad_option_fails_early_and_by_name():
    with pytest.raises(ValueError, match="space"):
        DepthMetrics(space="inverse")


def score_a_share(rank):
    pred, target = data_set()
    metric, expected = DepthMetrics(**OPTIONS), depth.metrics(pred, target, **OPTIONS)
    for shares in ([[0, 1], [2, 3, 4, 5, 6]], [range(7), []]):
        metric.reset()
        for i in shares[rank]:
            metric.update(pred[i : i + 1], target[i : i + 1])
        assert_close(metric.compute(), expected, check_dtype=False)


def test_ranks_with_uneven_shares_agree_with_one_process():
    on_two_ranks(score_a_share)


def test_a_parent_cast_to_half_precision_leaves_the_sums_exact():
    metric, maps = DepthMetrics(), torch.rand(1, 4, 4) + 1
    torch.nn.ModuleList([metric]).to(torch.bfloat16)
    for _ in range(300):
        metric.update(maps, maps)
    assert metric.compute()["delta1"] == 1


def test_a_collection_keeps_metrics_with_other_options_apart():
    metrics = MetricCollection({str(cap): DepthMetrics(max_depth=cap) for cap in (50, 80)})
    ones = torch.ones(1, 8, 8)
    metrics.update(10 * ones, 10 * ones)
    metrics.update(30 * ones, 70 * ones)
    scores = metrics.compute()
    assert (scores["50_rmse"], scores["80_rmse"]) == (0, 20)

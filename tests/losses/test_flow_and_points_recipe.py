"""The manual's recipes against RAFT's and DUSt3R's formulas, written by indexing in float64."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from tests.test_docs import BLOCK, ROOT


@pytest.fixture(scope="module")
def page():
    names = {}
    torch.manual_seed(0)
    exec(
        "\n".join(BLOCK.findall((ROOT / "docs/recipes/flow-and-points.md").read_text("utf-8"))),
        names,
    )
    return SimpleNamespace(**names)


def assert_same_loss(actual, expected, leaves):
    assert_close(actual, expected.float())
    gradients = [torch.autograd.grad(loss, leaves) for loss in (actual, expected)]
    assert_close(*gradients, rtol=1e-3, atol=1e-8)


def test_rafts_loss(page):
    flow = page.flow.double()
    counted = (page.valid & (flow.norm(dim=1) < 400))[:, None]
    terms = [(counted * (pred - flow).abs()).mean() for pred in page.refinements]
    assert_same_loss(page.raft, 0.64 * terms[0] + 0.8 * terms[1] + terms[2], page.refinements)


def test_rafts_evaluation(page):
    errors, sizes = (page.final.double() - page.flow).norm(dim=1), page.flow.norm(dim=1)
    each_image = [error[valid].mean() for error, valid in zip(errors, page.valid, strict=True)]
    assert page.epe.item() == pytest.approx(sum(each_image).item() / 2)
    outliers = ((errors > 3) & (errors / sizes > 0.05))[page.valid]
    assert 0 < page.f1.item() == pytest.approx(100 * outliers.double().mean().item())


def each_pair(function, page, *clouds):
    pairs = zip(page.seen, *[cloud.double() for cloud in clouds], strict=True)
    return torch.stack([function(*pair) for pair in pairs])


def unit_mean_distance(seen, cloud):
    return cloud / cloud[seen].norm(dim=-1).mean()


def over_both_views(values, seen):
    return values[:, 0][seen[:, 0]].mean() + values[:, 1][seen[:, 1]].mean()


def test_dust3rs_loss(page):
    ours, theirs = (each_pair(unit_mean_distance, page, x) for x in (page.points, page.truth))
    each_point = page.confidence * (ours - theirs).norm(dim=-1) - 0.2 * page.confidence.log()
    assert_same_loss(page.dust3r, over_both_views(each_point, page.seen), page.points)


def test_dust3rs_evaluation(page):
    def distances(seen, ours, theirs):
        clouds = [unit_mean_distance(seen, ours), theirs]
        clouds = [x - torch.tensor([0, 0, 1]) * x[seen][:, 2].median() for x in clouds]
        spreads = [(x[seen] - x[seen].median(0).values).norm(dim=-1).median() for x in clouds]
        return (clouds[0] * spreads[1] / spreads[0] - clouds[1]).norm(dim=-1)

    expected = over_both_views(each_pair(distances, page, page.points, page.truth), page.seen)
    assert_close(page.regression_error, expected.float())

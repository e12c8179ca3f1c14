"""The manual's recipes for MiDaS and Gaussian splatting give the published formulas' values."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tests.test_docs import BLOCK, ROOT


@pytest.fixture
def page():
    names = {}
    text = (ROOT / "docs/recipes/depth-and-splatting.md").read_text("utf-8")
    exec("\n".join(BLOCK.findall(text)), names)
    return SimpleNamespace(**names)


def assert_matches(value, leaf, reference):
    exact = leaf.detach().double().requires_grad_()
    expected = reference(exact)
    assert value.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_close(leaf.grad, torch.autograd.grad(expected, exact)[0].float(), rtol=1e-3, atol=1e-8)


def test_the_midas_loss(page):
    known, target = ~page.disparity.isnan(), page.disparity.nan_to_num().double()
    assert (target[known] == 0).any()

    def midas(pred):
        aligned = []
        for ours, theirs, mask in zip(pred, target, known, strict=True):
            design = torch.stack([ours[mask], torch.ones_like(ours[mask])], 1)
            scale, shift = torch.linalg.solve(design.T @ design, design.T @ theirs[mask])
            aligned.append(scale * ours + shift)
        residuals = torch.stack(aligned) - target
        total = residuals[known].square().mean() / 2
        for step in (1, 2, 4, 8):
            r, mask = residuals[..., ::step, ::step], known[..., ::step, ::step]
            dx = r.diff(dim=-1)[mask[..., 1:] & mask[..., :-1]]
            dy = r.diff(dim=-2)[mask[..., 1:, :] & mask[..., :-1, :]]
            total = total + 0.5 * (dx.abs().sum() + dy.abs().sum()) / mask.sum()
        return total

    assert_matches(page.midas, page.pred, midas)


def test_the_midas_evaluation(page):
    errors, bad = [], []
    for pred, truth in zip(page.pred.detach().double(), page.distance.double(), strict=True):
        pred, truth = pred[truth < 10].numpy(), truth[truth < 10].numpy()
        estimate = 1 / np.polyval(np.polyfit(pred, 1 / truth, 1), pred).clip(1 / 10)
        errors.append(np.mean(np.abs(estimate - truth) / truth))
        bad.append(np.mean(np.maximum(estimate / truth, truth / estimate) > 1.25))
    assert page.scores["abs_rel"].item() == pytest.approx(np.mean(errors), rel=1e-5)
    assert 1 - page.scores["delta1"].item() == pytest.approx(np.mean(bad), rel=1e-5)


def splatting_ssim(x, y):
    row = (-torch.arange(-5.0, 6, dtype=torch.float64).square() / (2 * 1.5**2)).softmax(0)

    def mean(maps):
        return functional.conv2d(maps, row.outer(row).expand(3, 1, 11, 11), padding=5, groups=3)

    product, squares = mean(x) * mean(y), mean(x) ** 2 + mean(y) ** 2
    above = (2 * product + 0.01**2) * (2 * (mean(x * y) - product) + 0.03**2)
    return (above / ((squares + 0.01**2) * (mean(x * x + y * y) - squares + 0.03**2))).mean()


def test_the_splatting_loss_and_its_evaluation(page):
    photo, shown = page.photo.double(), page.shown.double()

    def splatting(render):
        colour = 0.8 * (render - photo).abs().mean() + 0.2 * (1 - splatting_ssim(render, photo))
        return colour + ((page.inverse_depth - page.prior) * page.reliable).abs().mean()

    assert_matches(page.splatting, page.render, splatting)
    assert_close(page.ssim, splatting_ssim(shown, photo).float())
    assert_close(page.psnr, 20 * (1 / (shown - photo).square().mean().sqrt()).log10().float())

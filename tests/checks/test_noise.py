"""What is usual in a sound loss draws no warning, and advice is right when followed."""

import pytest
import torch
from torch import randn
from torch.nn import functional as F

import setpoint as sp


def has(report, code, *severities):
    return any(f.code == code and f.severity in severities for f in report.findings)


def test_plain_loss_is_not_nagged():
    assert not sp.check(lambda p, t: (p - t).abs().mean(), randn(8), randn(8)).warnings


def test_device_kept_as_an_attribute():
    class Loss:
        device = torch.device("cpu")

        def __call__(self, pred, target):
            return ((pred - target).abs() * torch.ones(8, device=self.device)).mean()

    assert not has(sp.check(Loss(), randn(4, 8), randn(4, 8)), "device", "warning", "error")


def test_branch_on_is_cuda_crashes_no_probe():
    def loss(pred, target):
        device = torch.device("cuda") if pred.is_cuda else torch.device("cpu")
        return ((pred - target).abs() * torch.ones(8).to(device)).mean()

    report = sp.check(loss, randn(4, 8), randn(4, 8))
    assert not any("IndexError" in skipped.reason for skipped in report.skipped)


def test_example_too_small_is_not_called_a_cut_graph():
    def loss(pred, target):
        return F.avg_pool2d(pred - target, 11).abs().mean()

    report = sp.check(loss, randn(2, 1, 8, 8), randn(2, 1, 8, 8))
    assert not report.ok and not has(report, "no-gradient", "error")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda loss: (loss, -10 * loss.log10()),
        lambda loss: (loss, {"psnr": -10 * loss.log10().item()}),
        lambda loss: {"mse": loss, "psnr": -10 * loss.detach().log10()},
        lambda loss: {"rmse": loss.sqrt(), "loss": loss},
    ],
)
def test_metric_beside_the_loss(wrap):
    report = sp.check(lambda p, t: wrap(F.mse_loss(p, t)), randn(4, 8), randn(4, 8))
    assert report.ok and not report.warnings, report


def test_silent_target_is_not_advised_a_loss_of_zero():
    def relative(pred, target):
        return ((pred - target).norm(dim=1) / target.norm(dim=1)).mean()

    (warning,) = sp.check(relative, randn(4, 64), randn(4, 64)).warnings
    assert "constant to the denominator" in warning.fix and "safe.divide" not in warning.fix


def test_power_of_a_half_is_a_root():
    report = sp.check(lambda p, t: F.mse_loss(p, t) ** 0.5, randn(4, 8), randn(4, 8))
    assert "safe.sqrt" in report.errors[0].fix


@pytest.mark.parametrize(
    "invert",
    [
        lambda x: 1 / x,
        torch.reciprocal,
        lambda x: x**-1,
        lambda x: torch.ones_like(x) / x,
        lambda x: 1 / torch.where(x < 1e4, x, 1),
        lambda x: (1 / x[x.isfinite()]).view_as(x),
    ],
)
def test_reciprocal_prediction_is_pointed_to_the_inverse_depth_loss(invert):
    pred, truth = 1 + torch.rand(2, 2, 1, 8, 8)
    report = sp.check(lambda p, t: (invert(p) - 1 / t.clamp(min=0.1)).abs().mean(), pred, truth)
    (warning,) = report.warnings
    assert "depth.inverse_depth_loss" in warning.fix and "constant" not in warning.fix
    assert not sp.check(sp.depth.inverse_depth_loss, 1 / pred, truth).warnings

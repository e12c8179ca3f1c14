"""Every input that requires grad is a prediction, wherever it stands."""

import math

import pytest
import torch
from torch import nn, rand, randn
from torch.nn import functional as F

import setpoint as sp


def has(report, code, *severities):
    return any(f.code == code and f.severity in severities for f in report.findings)


def output(*shape):
    return randn(shape, requires_grad=True)


def test_prediction_that_comes_second():
    def loss(truth, output):
        return (truth - output.detach()).square().mean()

    assert not sp.check(loss, randn(4, 8), randn(4, 8, requires_grad=True)).ok


def test_second_prediction_cut_off():
    def loss(pred, target, log_sigma):
        s = log_sigma.mean().item()
        return (pred - target).abs().mean() * math.exp(-s) + s

    inputs = randn(4, 8, requires_grad=True), randn(4, 8), randn(4, 1, requires_grad=True)
    assert not sp.check(loss, *inputs).ok


def test_penalty_without_create_graph():
    def loss(model, x, y):
        fit = F.mse_loss(model(x), y)
        slopes = torch.autograd.grad(fit, list(model.parameters()), retain_graph=True)
        return fit + sum(slope.square().sum() for slope in slopes)

    assert not sp.check(loss, torch.nn.Linear(3, 3), randn(6, 3), randn(6, 3)).ok


def derivative_of(model, z, **options):
    z = z.detach().requires_grad_()
    u = model(z)
    return (torch.autograd.grad(u.sum(), z, **options)[0] + u).square().mean()


@pytest.mark.parametrize("options", [{}, {"retain_graph": True}])
def test_derivative_without_create_graph_is_told_to_add_it(options):
    inputs = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)), rand(8, 1)
    (finding,) = sp.check(derivative_of, *inputs, **options).findings
    assert finding.severity == "error" and "create_graph=True" in finding.fix
    assert "detach" not in finding.fix
    assert not sp.check(derivative_of, *inputs, create_graph=True).findings


@pytest.mark.parametrize("options", [{}, {"materialize_grads": True}])
def test_inputs_that_share_a_graph_are_refused_with_a_remedy(options):
    def residual(u, z):
        return (
            (torch.autograd.grad(u.sum(), z, create_graph=True, **options)[0] + u).square().mean()
        )

    z = output(8, 1)
    with pytest.raises(ValueError, match="Pass the model"):
        sp.check(residual, nn.Linear(1, 1)(z).tanh(), z)


def test_nan_at_confident_correct_logits():
    def loss(logits, labels):
        p = logits.sigmoid()
        return -(labels * p.log() + (1 - labels) * (1 - p).log()).mean()

    assert has(sp.check(loss, randn(4, 64), (rand(4, 64) < 0.5).float()), "nonfinite", "error")


def test_every_sample_meets_every_label():
    def loss(logits, labels):
        return (logits.sigmoid() - labels.unsqueeze(1)).square().mean()

    report = sp.check(loss, randn(4, 1, 8, 8), (rand(4, 1, 8, 8) < 0.5).float())
    assert has(report, "broadcast", "error")


def test_softmax_before_cross_entropy():
    report = sp.check(
        lambda x, y: F.cross_entropy(x.softmax(1), y), randn(8, 3), torch.arange(8) % 3
    )
    assert any("softmax" in f.message for f in [*report.errors, *report.warnings])


def test_view_of_a_strided_prediction():
    def loss(pred, target):
        assert pred.shape == target.shape
        return (pred.view(len(pred), -1) - target.view(len(pred), -1)).abs().mean()

    assert sp.check(loss, randn(4, 3, 8, 8), randn(4, 3, 8, 8)).warnings


def test_detached_teacher_is_meant_and_a_detached_confidence_may_not_be():
    def distil(teacher, student):
        return F.kl_div(student.log_softmax(1), teacher.detach().softmax(1), reduction="batchmean")

    def weighted(pred, target, confidence):
        return ((pred - target).abs() * confidence.detach() - confidence.detach().log()).mean()

    report = sp.check(distil, output(8, 5), output(8, 5))
    assert report.ok and not report.warnings, report
    confidence = (1 + rand(8, 5)).requires_grad_()
    assert has(sp.check(weighted, output(8, 5), randn(8, 5), confidence), "no-gradient", "warning")


def test_critic_may_detach_its_inputs():
    critic = nn.Linear(6, 1)

    def loss(fake, real):
        return F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()

    report = sp.check(loss, output(4, 6), randn(4, 6))
    assert report.ok and has(report, "no-gradient", "warning"), report


def test_model_may_read_its_input_under_the_mask():
    def loss(model, x, target, mask):
        return ((model(x) - target)[mask]).square().sum() / mask.sum().clamp(min=1)

    report = sp.check(loss, nn.Linear(6, 6), randn(4, 6), randn(4, 6), rand(4, 6) < 0.7)
    assert "mask-leak" in report.passed, report


def test_division_by_the_target_is_told_to_mask_its_zeros():
    report = sp.check(lambda p, t: ((p - t).abs() / t).mean(), randn(4, 6), 1 + rand(4, 6))
    assert "Leave out the elements where `t` is 0" in report.warnings[0].fix


def test_term_that_is_overwritten():
    def loss(preds, target):
        for pred in preds:
            total = F.mse_loss(pred, target)
        return total

    assert has(sp.check(loss, [output(4, 8), output(4, 8)], randn(4, 8)), "no-gradient", "error")


def test_model_that_comes_last():
    def loss(x, y, model):
        return F.mse_loss(model(x), y)

    def cut(x, y, model):
        return F.mse_loss(model(x).detach(), y)

    inputs = torch.randint(5, (6,)), randn(6, 3), nn.Embedding(5, 3)
    assert sp.check(loss, *inputs).ok and has(sp.check(cut, *inputs), "no-gradient", "error")

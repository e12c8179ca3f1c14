"""`compare` passes a right rewrite, fails a wrong one, and says how it differs."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import setpoint as sp
from benchmarks.checks.formulas import PAIRS


def depth_maps(shape=(2, 1, 4, 5), holes=0.3):
    truth = (1 + torch.rand(shape)) * (torch.rand(shape) > holes)
    return (1 + torch.rand(shape)).requires_grad_(), truth


def with_loops(pred, truth):
    total, count = 0, 0
    for p, t in zip(pred.flatten(), truth.flatten(), strict=True):
        if t > 0:
            total, count = total + (p - t).abs() / t, count + 1
    return total / max(count, 1)


def relative(pred, truth):
    return (pred - truth).abs() / truth.where(truth > 0, 1) * (truth > 0)


def right(pred, truth, axes=None):
    return relative(pred, truth).sum(axes) / (truth > 0).sum(axes).clamp(min=1)


WRONG = {
    "only with holes: the loss": lambda p, t: relative(p, t).mean(),
    "only with holes: the loss is": lambda p, t: right(p, t, (1, 2, 3)).mean(),
    "only with nothing valid": lambda p, t: relative(p, t).sum() / (t > 0).sum(),
    "in the gradient only, only with holes": (
        lambda p, t: ((p - t).abs() / t)[t > 0].sum() / (t > 0).sum().clamp(min=1)
    ),
    "gradient only, by a constant factor of 0.5": lambda p, t: right((p + p.detach()) / 2, t),
    "differs by a constant factor of 1.01": lambda p, t: 1.01 * right(p, t),
    "constant factor of 2": lambda p, t: len(p) * right(p, t),
    "in a batch of one": lambda p, t: right(p.squeeze(), t.squeeze(), (0, 1, 2)),
    "only at extreme values": lambda p, t: right(p.clamp(max=80), t),
    "writes to `t`": lambda p, t: right(p, t.mul_(2) / 2),
    "on a GPU": lambda p, t: right(p * torch.ones(p.shape), t),
    "raises RuntimeError: view size": lambda p, t: right(p.view(-1), t.view(-1)),
    "raises AttributeError": lambda p, t: right(p, t).absent,
    "has 2 elements, and the reference 1": lambda p, t: right(p, t, (1, 2, 3)),
    "cut off from the graph": lambda p, t: right(p, t).detach(),
}


@pytest.mark.parametrize(
    ("how", "holes"), [(how, 0.3) for how in WRONG] + [(how, 0) for how in WRONG if "with" in how]
)
def test_wrong_rewrite_fails_and_says_how(how, holes):
    report = sp.compare(WRONG[how], with_loops, *depth_maps(holes=holes))
    (finding,) = report.findings
    assert (finding.code, finding.severity) == ("differs", "error") and not report.ok
    assert how in finding.message and finding.file == __file__, report


@pytest.mark.parametrize(
    "rewrite",
    [
        right,
        sp.depth.relative_loss,
        lambda p, t: ((p - t).abs() / (t + 1e-8) * (t > 0)).sum() / ((t > 0).sum() + 1e-8),
        lambda p, t: {"loss": right(p, t).view(1), "largest": relative(p, t).max().detach()},
        lambda p, t: (right(p, t) / 4, right(p, t) * 3 / 4),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_right_rewrite_passes(rewrite, dtype):
    report = sp.compare(rewrite, with_loops, *(x.to(dtype) for x in depth_maps()))
    assert report.ok and not report.findings, report


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.name)
def test_built_in_loss_raises_no_alarm_beside_its_formula(pair):
    report = sp.compare(pair.built_in, pair.formula, *pair.inputs())
    assert report.ok and not report.warnings, report


def test_slow_reference_runs_on_a_crop():
    inputs = depth_maps((8, 1, 240, 320))
    report = sp.compare(lambda p, t: relative(p, t).mean(), with_loops, *inputs)
    assert "cropped to (2, 1, 32, 40)" in report.errors[0].input
    assert any(item.probe == "the inputs at full size" for item in report.skipped)


def test_crop_finds_the_values_of_sparse_data():
    pred, truth = depth_maps((4, 1, 96, 128), holes=0.95)
    truth[:2], truth[..., :70, :], truth[..., 40:] = 0, 0, 0
    report = sp.compare(lambda p, t: 1.01 * right(p, t), with_loops, pred, truth)
    assert "constant factor of 1.01" in report.errors[0].message
    assert report.errors[0].input.startswith("the given inputs")


@pytest.mark.parametrize("shape", [(8, 3), (16, 1, 40, 40)])
def test_fixed_number_of_micro_batches_is_only_a_warning(shape):
    def accumulated(pred, target):
        return sum(map(F.mse_loss, pred.chunk(8), target.chunk(8))) / 8

    (finding,) = sp.compare(accumulated, F.mse_loss, *torch.randn(2, *shape)).findings
    assert (finding.severity, finding.input) == ("warning", "a batch of one")


def test_what_the_reference_cannot_do_is_skipped():
    report = sp.compare(right, lambda p, t: relative(p, t)[t > 0].mean().item(), *depth_maps())
    assert report.ok and not report.passed
    assert {"nothing valid in `truth`", "the gradient"} <= {item.probe for item in report.skipped}


def test_branch_that_the_example_does_not_take():
    report = sp.compare(lambda p, t: F.mse_loss(p, t) / 2, F.huber_loss, *torch.rand(2, 4, 8))
    assert report.errors[0].input == "ten times the prediction"


def test_holes_that_the_reference_finds_on_the_host():
    def reference(pred, truth):
        pairs = zip(pred.flatten(), truth.flatten().tolist(), strict=True)
        errors = [abs(p - t) / t for p, t in pairs if t > 0]
        return sum(errors) / max(len(errors), 1)

    assert sp.compare(right, reference, *depth_maps()).ok
    report = sp.compare(lambda p, t: relative(p, t).mean(), reference, *depth_maps())
    assert "only with holes" in report.errors[0].message


def test_ties_and_rounding_are_no_difference():
    pred, target = 1000 + torch.randint(3, (2, 4, 64)).float()

    def by_moments(p, t):
        return (p * p).mean() - 2 * (p * t).mean() + (t * t).mean() + (p - t).max()

    report = sp.compare(
        by_moments, lambda p, t: F.mse_loss(p, t) + (p - t).flatten().max(0)[0], pred, target
    )
    assert not [f for f in report.errors if "given" in f.input], report


def test_keywords_go_to_both_and_terms_match_by_name():
    def terms(pred, target, *, scale, swap=False):
        l1, l2 = F.l1_loss(pred, target), scale * F.mse_loss(pred, target)
        return {"l1": l2, "l2": l1} if swap else {"l2": l2, "l1": l1}

    inputs = torch.randn(2, 4, 6)
    assert sp.compare(terms, terms, *inputs, scale=2).passed == ["differs"]
    report = sp.compare(lambda *x, **k: terms(*x, **k, swap=True), terms, *inputs, scale=2)
    assert "result['l2']" in report.errors[0].message
    assert report.ignore("differs").ok and pickle.loads(pickle.dumps(report)) == report


def test_gradient_of_a_models_parameters_counts():
    def loss(model, x):
        return model(x).square().mean()

    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    report = sp.compare(
        lambda m, x: F.linear(x, m.weight, m.bias.detach()).square().mean(), loss, model, x
    )
    assert "`m.bias`" in report.errors[0].message and model.weight.grad is None


def test_state_is_compared_and_left_as_it_was():
    class Running(nn.Module):
        def __init__(self, rate):
            super().__init__()
            self.rate, self.scale = rate, 1.0

        def forward(self, pred, target):
            loss = F.dropout(pred - target).square().mean() / self.scale
            self.scale += self.rate * loss.item()
            return loss

    inputs, losses = torch.randn(2, 4, 6), (Running(0.1), Running(0.2))
    state = torch.get_rng_state()
    assert sp.compare(Running(0.1), Running(0.1), *inputs).ok
    assert sp.compare(*losses, *inputs).errors[0].input == "a second call"
    assert [loss.scale for loss in losses] == [1, 1] and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("reference", "error", "advice"),
    [
        (nn.MSELoss, TypeError, r"`reference` is a class"),
        (torch.ones(3), TypeError, "`reference` is a Tensor"),
        (lambda p: p, ValueError, "the reference raises TypeError"),
        (lambda p, t: (p / 0).sum(), ValueError, "the reference is not finite"),
    ],
)
def test_unusable_reference_is_refused(reference, error, advice):
    with pytest.raises(error, match=advice):
        sp.compare(right, reference, *depth_maps())

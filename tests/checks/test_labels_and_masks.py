"""Labels, ignore indices and masks follow the manual's rule."""

import math

import pytest
import torch
from torch import rand, randn
from torch.nn import functional as F

import setpoint as sp


def has(report, code, *severities):
    return any(f.code == code and f.severity in severities for f in report.findings)


def labels(ignored):
    return torch.randint(5, (4, 16)).index_fill(1, torch.arange(4), ignored)


def padding():
    return (torch.arange(12) < torch.tensor([[12], [9], [11], [7]])).long()


def masked_mean(values, mask):
    return (values * mask).sum() / mask.sum().clamp(min=1)


def test_nan_when_every_label_is_ignored():
    def loss(logits, labels):
        return F.cross_entropy(logits, labels, ignore_index=-100)

    assert has(sp.check(loss, randn(4, 5, 16), labels(-100)), "nonfinite", "error", "warning")


def test_ignore_index_that_is_never_used():
    class Overlap(torch.nn.Module):
        ignore_index = 255

        def forward(self, logits, labels):
            p, t = logits.float().sigmoid(), labels.float()
            return 1 - 2 * (p * t).sum() / (p + t).sum().clamp(min=1)

    y = (rand(4, 16, 16) < 0.3).long().index_fill(1, torch.arange(4), 255)
    assert has(sp.check(Overlap(), randn(4, 16, 16), y), "mask-leak", "error")


def test_class_with_one_member():
    def loss(z, labels):
        z, own = F.normalize(z.float(), dim=1), torch.eye(len(z), dtype=torch.bool, device=z.device)
        log_p = (z @ z.T).masked_fill(own, -1e4).log_softmax(1)
        same = (labels[:, None] == labels) & ~own
        return -((log_p * same).sum(1) / same.sum(1)).mean()

    report = sp.check(loss, randn(16, 8), torch.arange(16) % 4)
    assert any(f.code == "nonfinite" and "one member" in f.input for f in report.findings)


def test_two_views_with_a_mask_each():
    def loss(preds, *views):
        pairs = zip(preds, views, strict=True)
        return sum(sp.losses.l1_loss(p, v["points"], mask=v["valid"]) for p, v in pairs)

    views = [{"points": randn(2, 8, 8), "valid": rand(2, 8, 8) < 0.8} for _ in range(2)]
    assert sp.check(loss, [randn(2, 8, 8), randn(2, 8, 8)], *views).ok


def test_finite_padding_is_no_error():
    def loss(log_p, old_log_p, action_mask):
        return ((log_p - old_log_p).square() * action_mask).sum() / action_mask.sum().clamp(min=1)

    mask = torch.arange(8) < torch.tensor([[8], [7], [7], [8]])
    assert sp.check(loss, -rand(4, 8), -rand(4, 8), mask).ok


def dice(logits, labels, *, masks_prediction):
    valid = labels != 255
    truth = F.one_hot(labels * valid, 4).movedim(-1, 1) * valid[:, None]
    p = logits.softmax(1) * valid[:, None] if masks_prediction else logits.softmax(1)
    return 1 - ((2 * (p * truth).sum((2, 3)) + 1) / ((p + truth).sum((2, 3)) + 1)).mean()


def test_ignored_pixels_may_enter_a_regulariser_but_no_supervised_term():
    def regularised(logits, labels):
        return dice(logits, labels, masks_prediction=True) + logits.square().mean()

    inputs = randn(2, 4, 8, 8), torch.randint(4, (2, 8, 8)).index_fill(1, torch.arange(2), 255)
    assert not has(sp.check(regularised, *inputs), "mask-leak", "error", "warning")
    assert has(sp.check(dice, *inputs, masks_prediction=False), "mask-leak", "error")


@pytest.mark.parametrize(("part", "ok"), [(slice(1, None), True), (slice(-1), False)])
def test_mask_shifts_with_the_labels(part, ok):
    def loss(logits, ids, mask):
        each = F.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none")
        return masked_mean(each, mask[:, part])

    report = sp.check(loss, randn(4, 12, 20), torch.randint(1, 20, (4, 12)) * padding(), padding())
    assert report.ok == ok and not report.warnings, report


def test_statistic_over_padding_is_an_error():
    def loss(log_p, advantages, mask):
        return masked_mean(-log_p * (advantages - advantages.mean()), mask)

    assert has(sp.check(loss, -rand(4, 12), randn(4, 12), padding()), "mask-leak", "error")


def test_nan_under_a_mask_is_a_warning_until_the_inputs_hold_it():
    def loss(pred, target, mask):
        return masked_mean((pred - target).abs(), mask)

    pred, target, mask = randn(4, 16), randn(4, 16), rand(4, 16) < 0.7
    report = sp.check(loss, pred, target, mask)
    assert report.ok and has(report, "mask-leak", "warning")
    assert has(sp.check(loss, pred, target.where(mask, math.nan), mask), "mask-leak", "error")


def test_unlabelled_samples_may_have_a_term_of_their_own():
    def loss(logits, labels):
        entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
        return F.cross_entropy(logits, labels) + masked_mean(entropy, labels == -100)

    assert sp.check(loss, randn(4, 5, 16), labels(-100)).ok


def test_masked_frames_may_serve_as_negatives():
    def loss(queries, keys, mask):
        return masked_mean(-(queries @ keys.mT).log_softmax(2).diagonal(0, 1, 2), mask)

    assert sp.check(loss, randn(4, 12, 8), randn(4, 12, 8), rand(4, 12) < 0.5).ok


def test_stated_roles_win():
    def loss(pred, target, region):
        return F.l1_loss(pred, target) + masked_mean((pred - target).abs(), region)

    pred, target, region = randn(2, 8, 8), randn(2, 8, 8), rand(2, 8, 8) < 0.5
    assert has(sp.check(loss, pred, target, region), "mask-leak", "error")
    assert not sp.check(loss, pred, target, sp.checks.as_data(region)).findings
    weighted = sp.check(lambda p, t, m: ((p - t).abs() * (1 + m)).mean(), pred, target, region)
    assert weighted.ok and any("as_mask" in item.reason for item in weighted.skipped)
    stated = sp.checks.as_mask(region)
    assert not sp.check(lambda p, t, m: ((p - t).abs() * (1 + m)).mean(), pred, target, stated).ok


def depth_maps():
    truth = (1 + rand(2, 1, 12, 16)) * (rand(2, 1, 12, 16) > 0.3)
    return 1 + rand(truth.shape), truth


TESTS = {
    "positive": lambda truth: truth > 0,
    "not zero": lambda truth: truth != 0,
    "not below": lambda truth: ~(truth < 0.1),
    "in range": lambda truth: (truth > 1e-3) & (truth < 80),
    "finite": torch.isfinite,
}


@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize("fault", [None, "one end of a pair", "one term", "a statistic"])
def test_holes_that_the_loss_finds_by_itself(test, fault):
    def loss(pred, truth):
        valid, residual = TESTS[test](truth), pred - truth.nan_to_num(0)
        pairs = valid[..., :-1] & (fault == "one end of a pair" or valid[..., 1:])
        residual = residual - residual.mean() * (fault == "a statistic")
        slopes = residual.diff().abs()
        edges = slopes.mean() if fault == "one term" else masked_mean(slopes, pairs)
        return masked_mean(residual.abs(), valid) + edges

    pred, truth = depth_maps()
    truth = truth.where(truth > 0, math.nan) if test == "finite" else truth
    report = sp.check(loss, pred, truth)
    assert has(report, "mask-leak", "error", "warning") == bool(fault), report
    assert report.ok != bool(fault), report


def test_leak_is_found_in_an_example_without_holes():
    def loss(pred, truth):
        return masked_mean((pred - truth).diff().abs(), truth[..., 1:] > 0)

    assert has(sp.check(loss, *1 + rand(2, 2, 1, 12, 16)), "mask-leak", "error")


def test_median_that_counts_the_holes():
    report = sp.check(lambda p, t: masked_mean((p - t / t.median()).abs(), t > 0), *depth_maps())
    assert has(report, "mask-leak", "warning")


def test_regulariser_needs_no_mask():
    def loss(pred, truth):
        return masked_mean((pred - truth).abs(), truth > 0) + 0.1 * pred.diff().abs().mean()

    assert not has(sp.check(loss, *depth_maps()), "mask-leak", "error", "warning")


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
def test_any_zeros_and_ones_are_a_mask(dtype):
    def loss(pred, target, mask):
        return masked_mean((pred - target).diff().abs(), mask[..., 1:])

    mask = (rand(2, 1, 8, 8) < 0.7).to(dtype)
    assert has(sp.check(loss, *rand(2, 2, 1, 8, 8), mask), "mask-leak", "error")


@pytest.mark.parametrize("pick", [lambda p, t, m: (p - t)[m], lambda p, t, m: p[m] - t[m]])
def test_integer_mask_that_is_used_as_an_index(pick):
    mask = torch.tensor([1, 0, 1, 1, 0, 1])
    report = sp.check(lambda *inputs: pick(*inputs).square().mean(), rand(6), rand(6), mask)
    assert has(report, "mask-leak", "error") and ".bool()" in report.errors[0].fix


def test_selection_that_broadcasts_and_keeps_everything():
    def loss(logits, labels, mask):
        return -logits.log_softmax(1).gather(1, labels[:, None]).masked_select(mask).mean()

    inputs = randn(4, 5), torch.tensor([0, 3, 1, 2]), torch.tensor([True, True, False, True])
    assert has(sp.check(loss, *inputs), "broadcast", "error")


def test_stated_ignore_index():
    logits, y = randn(4, 5, 16), labels(3)
    assert sp.check(F.cross_entropy, logits, y).ok
    stated = sp.checks.as_target(y, ignore_index=3)
    assert has(sp.check(F.cross_entropy, logits, stated), "mask-leak", "error")
    assert sp.check(F.cross_entropy, logits, stated, ignore_index=3).ok


def test_bad_role_says_what_to_do():
    with pytest.raises(ValueError, match="as_data"):
        sp.checks.as_mask(rand(4))
    with pytest.raises(TypeError, match="each tensor"):
        sp.checks.as_target([rand(4)])

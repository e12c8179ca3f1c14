"""Severity, line and fix of a finding, and one finding for one cause."""

import linecache

import pytest
import torch
from torch.nn import functional as F

from benchmarks.checks.corpus import FAULTY, SOUND
from setpoint.checks import check

EXAMPLES = {example.name: example for example in [*FAULTY, *SOUND]}


def report_on(name):
    return EXAMPLES[name].check()


def verdicts(report):
    return [(finding.severity, finding.code) for finding in report.errors + report.warnings]


@pytest.mark.parametrize(
    ("name", "severity", "source", "advice"),
    [
        ("rewrapped_item", "error", ".item()", "torch.stack"),
        ("tensor_of_terms", "error", "torch.tensor(", "torch.stack"),
        ("through_numpy", "error", "pred.detach()", "torch operations"),
        ("rounded_dice", "error", "pred.round()", "straight_through"),
        ("entropy_plus_hard_dice", "warning", "argmax", "softmax"),
        ("item_term", "error", ".item()", "tensor"),
        ("FrozenFeatures", "error", "self.features(sr)", "tensor"),
        ("backward_without_incoming", "error", "staticmethod", "grad_output"),
        ("rmse", "error", ".sqrt()", "safe.sqrt"),
        ("reciprocal_prediction", "warning", "1 / pred", "safe.divide"),
        ("log_of_softmax", "warning", ".log()", "log_softmax"),
        ("unused_mask", "error", "F.l1_loss", "every term"),
        ("column_minus_vector", "error", "pred - target", "squeeze"),
        ("hidden_by_batch_of_one", "warning", "pred - target", "squeeze"),
        ("sum_then_divide", "warning", ".sum()", ".float()"),
        ("ssim_under_autocast", "warning", "conv2d", "enabled=False"),
        ("kernel_made_on_cpu", "warning", "torch.tensor(", "device=pred.device"),
        ("WeightsNotABuffer", "warning", "self.weights", "register_buffer"),
        ("branches_on_value", "warning", "if loss > 1", "torch.where"),
        ("loop_over_rows", "warning", "pred[:, :, row]", "dim="),
        ("subtracts_in_place", "error", "pred -= target", "out-of-place"),
        ("berhu", "warning", ".detach()", "threshold"),
    ],
)
def test_one_cause_gives_one_finding_at_its_line(name, severity, source, advice):
    report = report_on(name)
    assert verdicts(report) == [(severity, EXAMPLES[name].code or "wrong-gradient")], report
    finding = report.findings[0]
    assert source in linecache.getline(finding.file, finding.line)
    assert advice in finding.fix


@pytest.mark.parametrize(
    "name",
    [
        "MovesItsOwnWindow",
        "with_dropout",
        "straight_through_rounding",
        "surrogate_gradient",
        "true_is_padding",
        "contrastive",
        "inpainting",
        "terms_and_logs",
        "chamfer",
        "pairwise_ranking",
        "Sobel",
    ],
)
def test_common_idiom_gets_no_warning(name):
    assert verdicts(report_on(name)) == []


def test_line_is_the_users_even_inside_a_library():
    from kornia.losses import psnr_loss

    report = check(
        lambda p, t: psnr_loss(p, t, 1.0), torch.rand(2, 1, 4, 4), torch.rand(2, 1, 4, 4)
    )
    assert report.errors[0].file == __file__


def test_nan_under_the_mask_is_one_leak_and_other_probes_still_run():
    def loss(pred, target, mask):
        return ((pred - target).float().abs() * mask).mean()

    mask = torch.rand(4, 50) < 0.7
    report = check(loss, torch.rand(4, 50), torch.rand(4, 50).where(mask, torch.nan), mask=mask)
    assert verdicts(report) == [("error", "mask-leak")], report
    assert "wrong-gradient" in report.passed


def test_leak_is_found_with_a_full_mask():
    loss, (pred, target), _ = EXAMPLES["median_of_all"].build()
    report = check(loss, pred, target, mask=torch.ones_like(pred, dtype=torch.bool))
    assert ("error", "mask-leak") in verdicts(report)


def test_overflow_on_given_half_inputs_is_an_error():
    ones = torch.ones(256, 256, dtype=torch.float16)
    report = check(lambda p, t: (p - t).abs().sum() / p.numel(), ones, 0 * ones)
    assert verdicts(report) == [("error", "half-precision")], report


def test_coupling_and_near_miss_are_notes():
    report = check(lambda p, t: (p - t).abs().max(), torch.randn(8, 1), torch.randn(8, 1))
    notes = [finding.code for finding in report.findings if finding.severity == "note"]
    assert notes == ["broadcast", "batch-dependence"]
    assert not verdicts(report)


def test_perfect_example_is_not_mistaken_for_a_flat_loss():
    target = torch.randn(4, 6)
    assert not verdicts(check(F.mse_loss, target.clone(), target))


def test_example_on_a_kink_is_no_wrong_gradient():
    report = check(
        lambda p, t: (p.relu() - t).abs().amax(1).mean(), torch.zeros(4, 6), torch.ones(4, 6)
    )
    assert report.ok and "wrong-gradient" in report.passed, report


def test_detached_term_in_a_dict_is_a_warning():
    def loss(pred, target):
        return {"l1": F.l1_loss(pred, target), "l2": F.mse_loss(pred, target).detach()}

    report = check(loss, torch.randn(4, 6), torch.randn(4, 6))
    assert verdicts(report) == [("warning", "no-gradient")]
    assert "'l2'" in report.findings[0].message


def test_history_that_keeps_graphs_is_a_warning():
    history = []

    def loss(pred, target):
        history.append(F.l1_loss(pred, target))
        return history[-1]

    assert verdicts(check(loss, torch.randn(4, 6), torch.randn(4, 6))) == [("warning", "mutation")]
    assert history == []


@pytest.mark.parametrize(
    ("loss", "code"),
    [
        (lambda p, t: (p - t[:, :2]).mean(), "broadcast"),
        (lambda p, t: (p - t).nonexistent(), "no-gradient"),
        (lambda p, t: None, "no-gradient"),
    ],
)
def test_failure_on_the_given_inputs_is_a_finding(loss, code):
    report = check(loss, torch.randn(4, 6), torch.randn(4, 6))
    assert verdicts(report) == [("error", code)]
    assert report.findings[0].file == __file__
    assert "nonfinite" not in report.passed


def test_rejected_probe_is_skipped_and_not_passed():
    report = report_on("refuses_bad_depth")
    assert "nonfinite" not in report.passed
    assert all(finding.code != "nonfinite" for finding in report.findings)
    assert any("depth must be positive" in item.reason for item in report.skipped)

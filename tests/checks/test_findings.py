"""Severity, line and fix of a finding, and one finding for one cause."""

import linecache

import pytest
import torch
from torch.nn import functional as F

from benchmarks.checks.corpus import FAULTY, SOUND
from setpoint import losses
from setpoint.checks import check

EXAMPLES = {example.name: example for example in [*FAULTY, *SOUND]}


def report_on(name):
    return EXAMPLES[name].check()


def verdicts(report):
    return [(f.severity, f.code) for f in report.errors + report.warnings]


def severities(report, code):
    return [finding.severity for finding in report.findings if finding.code == code]


@pytest.mark.parametrize(
    ("name", "severity", "source", "advice"),
    [
        ("rewrapped_item", "error", ".item()", "torch.stack"),
        ("tensor_of_terms", "error", "torch.tensor(", "torch.stack"),
        ("through_numpy", "error", "pred.detach()", "torch operations"),
        ("rounded_dice", "error", "pred.round()", "straight_through"),
        ("entropy_plus_hard_dice", "error", "argmax", "softmax"),
        ("item_term", "error", ".item()", "tensor"),
        ("FrozenFeatures", "error", "self.features(sr)", "requires_grad_(False)"),
        ("backward_without_incoming", "error", "def backward", "grad_output"),
        ("rmse", "error", ".sqrt()", "safe.sqrt"),
        ("reciprocal_prediction", "warning", "1 / pred", "safe.divide"),
        ("log_of_softmax", "warning", ".log()", "log_softmax"),
        ("unused_mask", "error", "F.l1_loss", "every term"),
        ("column_minus_vector", "error", "pred - target", "squeeze"),
        ("hidden_by_batch_of_one", "note", "pred - target", "squeeze"),
        ("sum_then_divide", "note", ".sum()", ".float()"),
        ("ssim_under_autocast", "warning", "conv2d", "enabled=False"),
        ("kernel_made_on_cpu", "warning", "torch.tensor(", "device=pred.device"),
        ("WeightsNotABuffer", "warning", "self.weights", "register_buffer"),
        ("branches_on_value", "warning", "if loss > 1", "torch.where"),
        ("loop_over_rows", "warning", "pred[:, :, row]", "dim="),
        ("subtracts_in_place", "error", "pred -= target", "out-of-place"),
        ("focal_weight_of_another_shape", "error", "* picked", "squeeze"),
        ("counts_in_half", "note", "mask.to(", ".float()"),
        ("fills_with_a_billion", "warning", "-1e9", "torch.finfo"),
        ("mean_of_unequal_chunks", "warning", "/ 2", "count"),
        ("penalises_padded_logits", "warning", "logsumexp", "every term"),
        ("pops_the_main_output", "warning", "def pops", "`pop`"),
        ("berhu", "note", ".detach()", "threshold"),
        ("similarity", "warning", "cosine_similarity", "1 - x"),
        ("softmax_twice", "error", "cross_entropy", "logits"),
        ("divergence_without_a_log", "error", "kl_div", "log_softmax"),
        ("views_a_map", "warning", ".view(", "reshape"),
        ("constant_second_derivative", "warning", "def backward", "once_differentiable"),
    ],
)
def test_one_cause_gives_one_finding_at_its_line(name, severity, source, advice):
    report, code = report_on(name), EXAMPLES[name].code or "wrong-gradient"
    assert verdicts(report) == ([] if severity == "note" else [(severity, code)]), report
    finding = next(finding for finding in report.findings if finding.code == code)
    assert finding.severity == severity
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
        "Steered",
        "left_padded",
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


@pytest.mark.parametrize("shape", [(8,), (8, 1), (1, 1), (6, 6, 1), (2, 1, 5, 5)])
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda p, t: (p - t).abs().mean(), ["note"]),
        (F.l1_loss, ["note"]),
        (losses.l1_loss, []),
    ],
    ids=["silent", "announced", "refused"],
)
def test_near_miss_is_a_note_unless_it_is_refused(loss, expected, shape):
    report = check(loss, torch.randn(shape), torch.randn(shape))
    assert severities(report, "broadcast") == expected, report


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, t: (p - t).abs().max(),
        lambda p, t: (p - t).abs().flatten().topk(4).values.mean(),
        lambda p, t: losses.rmse_loss(p, t),
        lambda p, t: F.l1_loss(p, t) / t.std(),
        lambda p, t: (p @ t.T).logsumexp(1).mean(),
    ],
)
def test_samples_that_interact_are_a_note(loss):
    report = check(loss, torch.randn(8, 5), torch.randn(8, 5))
    assert severities(report, "batch-dependence") == ["note"], report
    assert "interact" in report.findings[-1].message


@pytest.mark.parametrize("size", [16, 128], ids=["whole", "cropped"])
@pytest.mark.parametrize(
    ("sparse", "reduction", "expected"),
    [
        ([], "mean", ["note"]),
        ([0], "mean", ["note"]),
        ([0, 2], "mean", ["note"]),
        ([0], "sample_mean", []),
    ],
)
def test_mean_of_means_over_masks_is_a_note(size, sparse, reduction, expected):
    pred, target = torch.randn(2, 4, 1, size, size)
    mask = torch.ones_like(pred, dtype=torch.bool)
    mask[sparse, :, : size // 2] = False
    report = check(losses.l1_loss, pred, target, mask=mask, reduction=reduction)
    assert severities(report, "batch-dependence") == expected, report


def test_mean_of_means_gives_both_values():
    errors, mask = torch.tensor([[4.0, 0, 0], [0, 0, 0]]), torch.tensor([[1, 0, 0], [1, 1, 1]]) > 0
    report = check(losses.l1_loss, errors, torch.zeros(2, 3), mask=mask)
    assert "gives 1 and its parts average 2," in report.findings[-1].message


def test_distributions_are_no_cut_and_only_their_validation_waits():
    # The first `torch.compile` of a process turns this off.
    torch.distributions.Distribution.set_default_validate_args(True)
    report = report_on("divergence_from_a_prior")
    assert verdicts(report) == [] and severities(report, "host-sync") == ["note"], report
    assert any("validate_args" in finding.fix for finding in report.findings)


def test_replaced_buffer_follows_the_device_and_is_named():
    report = report_on("ReplacesItsQueue")
    assert verdicts(report) == [] and severities(report, "mutation") == ["note"], report
    assert any("`self.queue`" in finding.message for finding in report.findings)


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
        (lambda p, t: (p - t).nonexistent(), "exception"),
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


def test_a_lone_positive_prediction_is_tried_at_0():
    generator = torch.Generator().manual_seed(0)
    pred, target = torch.rand(2, 4, 8, generator=generator)
    report = check(lambda p, t: (p.log() - t).abs().mean(), pred + 0.1, target)
    assert [item.code for item in report.warnings] == ["nonfinite"]

"""One cause gives one finding, at its line and with its fix. A sound loss gives none."""

import linecache

import pytest
import torch
from torch.nn import functional as F

from setpoint.checks import check
from setpoint.checks._report import CHECK_CODES
from tests.checks.corpus import FAULTY, SOUND


def each(examples):
    return pytest.mark.parametrize("example", examples, ids=lambda example: example.name)


def verdicts(report):
    assert not any(item.crashed for item in report.skipped), report
    return [(finding.severity, finding.code) for finding in report.errors + report.warnings]


@each(FAULTY)
def test_fault_is_named(example):
    report = example.check()
    assert verdicts(report) == [example.verdict], report
    finding = report.findings[0]
    assert finding.file.endswith("corpus.py") and finding.code not in report.passed
    assert example.source in linecache.getline(finding.file, finding.line), report
    assert example.advice in finding.fix, report


@each(SOUND)
def test_sound_loss_gets_no_warning(example):
    assert verdicts(report := example.check()) == [], report


def test_corpus_has_every_code():
    assert {example.verdict[1] for example in FAULTY} == set(CHECK_CODES)


@each([example for example in FAULTY if example.verdict[1] == "mask-leak"])
def test_names_of_parameters_play_no_part(example):
    loss, inputs = example.build()
    report = check(lambda mask, labels, target: loss(mask, labels, target), *inputs)
    assert verdicts(report) == [example.verdict], report


def test_line_is_the_users_even_inside_a_library():
    report = check(lambda p, t: F.mse_loss(p, t), torch.rand(4, 1), torch.rand(4))
    assert report.errors[0].file == __file__


def test_overflow_on_given_half_inputs_is_an_error():
    ones = torch.ones(256, 256, dtype=torch.float16)
    report = check(lambda p, t: (p - t).abs().sum() / p.numel(), ones, 0 * ones)
    assert verdicts(report) == [("error", "half-precision")], report


@pytest.mark.parametrize("side", [128, 512])
def test_sum_that_overflows_only_at_full_size_is_named(side):
    report = check(lambda p, t: (p - t).abs().sum() / p.numel(), *torch.rand(2, 8, 3, side, side))
    assert verdicts(report) == [("warning", "half-precision")], report


def test_perfect_example_is_not_mistaken_for_a_flat_loss():
    target = torch.randn(4, 6)
    assert not verdicts(check(F.mse_loss, target.clone(), target))


def test_example_on_a_kink_is_no_wrong_gradient():
    inputs = torch.zeros(4, 6), torch.ones(4, 6)
    report = check(lambda p, t: (p.relu() - t).abs().amax(1).mean(), *inputs)
    assert report.ok and "wrong-gradient" in report.passed, report


@pytest.mark.parametrize(
    ("loss", "code"),
    [(lambda p, t: (p - t[:, :2]).mean(), "broadcast"), (lambda p, t: None, "no-gradient")],
)
def test_failure_on_the_given_inputs_is_a_finding(loss, code):
    report = check(loss, torch.randn(4, 6), torch.randn(4, 6))
    assert verdicts(report) == [("error", code)]
    assert report.findings[0].file == __file__
    assert not {"nonfinite", "exception"} & set(report.passed)


def test_refused_variation_is_skipped_and_not_passed():
    report = next(example for example in SOUND if example.name == "refuses_bad_depth").check()
    assert "nonfinite" not in report.passed
    assert any("depth must be positive" in item.reason for item in report.skipped)

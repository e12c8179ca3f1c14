import json
import pickle

import pytest
import torch

from setpoint.checks import check


def rmse(pred, target):
    return (pred - target).square().mean().sqrt()


@pytest.fixture
def report():
    return check(rmse, torch.randn(4, 6), torch.randn(4, 6))


def test_text_says_what_where_and_how_to_fix(report):
    text = str(report)
    assert text == repr(report)
    assert text.startswith("rmse: FAILED (1 error, 0 warnings, 0 notes)")
    for part in (
        "[nonfinite]",
        "a perfect prediction",
        f"{__file__}:11",
        ".mean().sqrt()",
        "safe.sqrt",
    ):
        assert part in text
    assert "skipped: mask-leak: no input is a mask" in text


def test_failed_assertion_shows_the_whole_report(report):
    with pytest.raises(AssertionError) as failure:
        assert report.ok, report
    lines = [line.strip() for line in str(failure.value).splitlines()]
    assert all(line.strip() in lines for line in str(report).splitlines())


def test_truth_is_ok_and_a_code_is_in_the_report_if_found(report):
    assert "nonfinite" in report and "device" not in report
    assert not report and report.ignore("nonfinite")


def test_ignore_silences_a_code_and_says_so(report):
    quiet = report.ignore("nonfinite")
    assert quiet.ok and not report.ok
    assert "nonfinite" not in quiet.passed and "ignored: nonfinite" in str(quiet)
    with pytest.raises(ValueError, match=r"'non-finite'.*nonfinite"):
        report.ignore("non-finite")


@pytest.mark.parametrize("code", ["python-loop", "host-sync", "batch-dependence", "wrong-optimum"])
def test_a_retired_code_can_still_be_ignored(report, code):
    assert report.ignore(code).findings == report.findings


def test_a_warning_of_nan_does_not_open_with_ok():
    report = check(lambda p, t: (p.log() - t).abs().mean(), 1 + torch.rand(4, 6), torch.rand(4, 6))
    assert report.ok and [finding.code for finding in report.warnings] == ["nonfinite"]
    assert report.startswith("<lambda>: CAUTION") and report.ignore("nonfinite").startswith(
        "<lambda>: ok"
    )


def test_a_skipped_probe_says_what_to_pass():
    reasons = {item.code: item.reason for item in check(torch.mean, torch.rand(4, 6)).skipped}
    assert "as_mask" in reasons["mask-leak"] and "as_target" in reasons["nonfinite"]


def test_a_crash_cannot_be_silenced():
    report = check(rmse, torch.randn(4))
    assert not report.ignore(report.findings[0].code).ok


def test_report_is_plain_data(report):
    data = json.loads(json.dumps(report.to_dict()))
    assert data["ok"] is False and data["findings"][0]["line"] == 11
    assert pickle.loads(pickle.dumps(report)) == report

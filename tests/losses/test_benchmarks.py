"""The promise about launches, and the command that a GPU's owner runs."""

import pytest

from benchmarks.losses import report
from benchmarks.losses.measure import counted
from benchmarks.losses.workloads import workloads


def test_no_loss_waits_and_each_that_launches_more_than_its_usual_form_says_why():
    rows = [counted(x) for x in {x.name: x for x in workloads() if x.size == "large"}.values()]
    assert [row["name"] for row in rows if row["waits"][0]] == []
    assert [row["name"] for row in rows if report.is_over(row) and not row["reason"]] == []


def test_the_gpu_command_can_be_rehearsed(tmp_path):
    pytest.importorskip("cooper")
    from benchmarks import gpu

    page = tmp_path / "page.md"
    page.write_text("<!-- gpu: start -->\n<!-- gpu: end -->")
    gpu.main(["--rehearse", "--parts", "ssim", "steering", "--modes", "eager", "--page", str(page)])
    assert "| `ssim_loss (over holes)` | 1×1×12×13 | eager |" in page.read_text("utf-8")
    assert "\n| 32 | " in page.read_text("utf-8")

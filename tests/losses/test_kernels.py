"""The Triton SSIM in three tiers: interpreted, compiled, and on a GPU; and what it launches."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.losses.counts import count
from setpoint import depth, losses

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
CHECKS = "pytest", "tests/losses/kernel_checks.py", "-q", "-p", "no:cacheprovider"


def run_module(*arguments, interpreted=False):
    """Triton decides whether to interpret when it is imported, so each tier needs a new process."""
    variables = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables |= {"TRITON_INTERPRET": "1"} if interpreted else {}
    command = [sys.executable, "-m", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_interpreted_they_agree_with_float64():
    assert "passed" in run_module(*CHECKS, interpreted=True)


@pytest.mark.gpu
def test_on_a_gpu_they_agree_with_float64():
    assert "skipped" not in run_module(*CHECKS)


def test_they_compile_for_sm_80_and_sm_90_without_spills():
    compiled = json.loads(run_module("tests.losses.compile_kernels"))
    assert len({(x["kernel"], x["sm"]) for x in compiled}) == 5 * 2
    assert [x for x in compiled if x["STACK"] or x["LOCAL"] or not x["REG"]] == []


def launches(loss, dtype=torch.float32, **shared):
    pred, target = torch.empty(2, 2, 48, 64, 3, dtype=dtype, device="meta").permute(0, 1, 4, 2, 3)
    leaves = pred.requires_grad_(), target.requires_grad_()
    return count(lambda: torch.autograd.grad(loss(*leaves, **shared), leaves), 1).operations


@pytest.mark.parametrize("padding", ["valid", "reflect", "zeros"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_forward_and_backward_are_at_most_10_launches(padding, dtype):
    loss = partial(losses.ssim_loss, data_range=1, padding=padding, backend="triton")
    mask = torch.empty(2, 48, 64, dtype=torch.bool, device="meta")
    weight = torch.empty(48, 64, dtype=dtype, device="meta")
    for shared in (
        {},
        {"weight": 0.2},
        {"mask": mask},
        {"mask": mask, "weight": 0.2},
        {"mask": mask, "weight": weight, "reduction": "weighted_mean"},
    ):
        assert launches(loss, dtype, **shared) <= 10, shared


@pytest.mark.parametrize(
    "loss",
    [partial(losses.ms_ssim_loss, data_range=1, scale_weights=(0.4, 0.6)), depth.photometric_loss],
    ids=["ms-ssim", "photometric"],
)
def test_the_losses_that_are_built_on_it_use_it(loss):
    assert launches(loss, backend="triton") < launches(loss, backend="torch") / 2


def test_auto_stays_on_torch():
    loss = partial(losses.ssim_loss, data_range=1)
    assert launches(loss) == launches(loss, backend="torch")


def test_images_on_the_cpu_are_refused(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=r"needs images on a GPU.*backend='torch'"):
        losses.ssim_loss(*torch.rand(2, 1, 12, 12), data_range=1, backend="triton")

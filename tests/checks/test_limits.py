"""`check` fails closed, and ends in bounded time and memory."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from setpoint.checks import _case, check
from setpoint.checks._check import PROBES
from setpoint.checks.running import _subject

MEMORY = """
import resource, torch, setpoint as sp

def loss(model, x, y):
    return torch.nn.functional.mse_loss(model(x), y) + 1e-3 * model[0].weight.norm().detach()

def peak_after_checking(width):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(2)))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert not sp.check(loss, model, *torch.randn(2, 4, width)).ok
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024

peak_after_checking(8)
print(peak_after_checking(2000) / (2 * 4 * 2000**2))
"""


def crash(*_):
    raise IndexError("a bug in the checker")


@pytest.mark.parametrize("code", PROBES)
def test_probe_that_crashes_is_not_ok(code, monkeypatch):
    monkeypatch.setitem(PROBES, code, crash)
    report = check(F.mse_loss, torch.randn(4, 6), torch.randn(4, 6))
    assert not report.ok and not report.to_dict()["ok"] and "INCOMPLETE" in report
    assert [item.code for item in report.skipped if item.crashed] == [code]
    assert report.ignore(code).ok


def test_crash_while_finding_roles_is_not_ok(monkeypatch):
    monkeypatch.setattr(_case, "find_masks", crash)
    report = check(F.mse_loss, torch.randn(4, 6), torch.randn(4, 6))
    assert not report.ok and not report.passed


def test_run_that_does_not_end_is_stopped_and_named(monkeypatch):
    def loss(pred, target):
        scale = pred.detach().abs().max().item()
        while scale < 1:
            scale *= 2
        return F.mse_loss(pred, target)

    monkeypatch.setattr(_subject, "_GRACE", 0.5)
    report = check(loss, torch.randn(4, 6), torch.randn(4, 6))
    assert any("stopped" in f.message and "a zero prediction" in f.input for f in report.warnings)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory in Linux's units")
def test_model_needs_at_most_ten_times_its_size():
    # A child starts with its parent's peak on record, so a small shell stands between them.
    command = ["sh", "-c", '"$0" -c "$1"; exit $?', sys.executable, MEMORY]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert 1 < float(done.stdout) < 10

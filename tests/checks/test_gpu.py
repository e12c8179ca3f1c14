"""On CUDA, the corpus gets the CPU's verdicts, and the built-in losses pass."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from setpoint import losses
from setpoint.checks import check
from tests.checks.corpus import FAULTY, SOUND

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def errors(report):
    assert not [item for item in report.skipped if "itself failed" in item.reason], report
    assert torch.ones(2, device=DEVICE).sum().item() == 2  # no kernel has asserted
    return {finding.code for finding in report.errors}


def moved(tensor):
    return tensor.detach().to(DEVICE).requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("example", [*FAULTY, *SOUND], ids=lambda example: example.name)
def test_the_corpus_gets_the_cpus_verdict(example):
    expected = errors(example.check())
    loss, inputs = example.build()
    loss = loss.to(DEVICE) if isinstance(loss, nn.Module) else loss
    report = check(loss, *tree_map_only(torch.Tensor, moved, inputs))
    assert errors(report) == expected, report


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.focal_loss, losses.dice_loss])
def test_probing_labels_trips_no_assertion(loss):
    logits, labels = torch.randn(2, 4, 8, 8), torch.randint(4, (2, 8, 8))
    labels[:, :2] = 255
    assert not errors(check(loss, moved(logits), moved(labels), ignore_index=255))


def test_masked_ssim_passes():
    pred, target = torch.rand(2, 2, 1, 24, 24, device=DEVICE)
    report = check(losses.ssim_loss, pred, target, data_range=1.0, mask=target > 0.1)
    assert not errors(report) and not report.warnings, report

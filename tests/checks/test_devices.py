"""`check` under another default device, and on inputs that are not on the CPU."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from setpoint.checks import _case, check
from setpoint.checks.running import _kernels
from tests.checks.corpus import FAULTY, SOUND


def masked_bce(probabilities, target, mask):
    return (F.binary_cross_entropy(probabilities, target, reduction="none") * mask).mean()


def soft_bce(probabilities, target, mask):
    return F.binary_cross_entropy(probabilities, target)


def binned_target(probabilities, target, mask):
    bins = (target * 5).long()
    return -(probabilities.gather(1, bins) * mask).mean()


def sampled(probabilities, target, mask):
    picks = torch.multinomial(probabilities, 1)
    return (probabilities.gather(1, picks) * torch.bernoulli(target) * mask).mean()


def rmse(probabilities, target, mask):
    return ((probabilities - target).square() * mask).mean().sqrt()


# The probes give all but the last values on which a CUDA kernel asserts.
each_loss = pytest.mark.parametrize("loss", [masked_bce, soft_bce, binned_target, sampled, rmse])


def inputs(shape=(4, 6)):
    return 0.1 + 0.8 * torch.rand(shape), torch.rand(shape), torch.rand(shape) < 0.7


def verdict(report):
    assert not [item for item in report.skipped if "itself failed" in item.reason], report
    return [(finding.code, finding.line) for finding in report.errors]


@pytest.mark.parametrize(("loss", "shape"), [(masked_bce, (4, 6)), (rmse, (6, 5000))])
def test_the_default_device_changes_nothing(loss, shape):
    tensors = inputs(shape)
    expected = check(loss, *tensors)
    with torch.device("meta"):
        assert str(check(loss, *tensors)) == str(expected)


def test_rehearsing_on_copies_changes_no_verdict(monkeypatch):
    examples = [*FAULTY, *SOUND][::5]
    expected = [verdict(example.check()) for example in examples]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(_kernels, "_is_on_accelerator", lambda _: True)
    assert [verdict(example.check()) for example in examples] == expected


def test_without_float64_the_gradient_is_still_tested(monkeypatch):
    class WithoutFloat64(_case.Subject):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.has_float64 = False

    monkeypatch.setattr(_case, "Subject", WithoutFloat64)
    seen = set()
    record = seen.add

    def loses_a_term(pred, target):
        record(pred.dtype)
        return F.mse_loss(pred, target) + pred.abs().mean().item()

    report = check(loses_a_term, *inputs()[:2])
    assert [finding.code for finding in report.errors] == ["wrong-gradient"]
    assert torch.float32 in seen and torch.float64 not in seen
    assert not [example.name for example in SOUND[::3] if not example.check().ok]


@pytest.mark.gpu
@each_loss
def test_cuda_survives_the_probes(loss):
    tensors = inputs()
    actual = verdict(check(loss, *[x.cuda() for x in tensors]))
    assert torch.ones(2, device="cuda").sum().item() == 2
    assert loss is sampled or actual == verdict(check(loss, *tensors))


@pytest.mark.gpu
def test_cuda_survives_a_loss_that_moves_its_inputs():
    verdict(check(lambda p, t, mask: masked_bce(p.cuda(), t.cuda(), mask.cuda()), *inputs()))
    assert torch.ones(2, device="cuda").sum().item() == 2


@pytest.mark.gpu
def test_a_label_out_of_range_on_cuda_is_a_finding():
    loss = nn.CrossEntropyLoss(weight=torch.rand(3) + 1).cuda()
    logits, labels = torch.randn(8, 3).cuda(), torch.randint(3, (8,)).cuda()
    assert check(loss, logits, labels).ok
    assert "out of bounds" in check(loss, logits, labels + 3).errors[0].message
    assert torch.ones(2, device="cuda").sum().item() == 2


@pytest.mark.gpu
def test_cuda_as_the_default_device():
    with torch.device("cuda"):
        tensors = inputs()
        assert verdict(check(F.mse_loss, *tensors[:2])) == []
        actual = verdict(check(rmse, *tensors))
    assert actual == verdict(check(rmse, *[x.cpu() for x in tensors])) and actual

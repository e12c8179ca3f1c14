"""Sequence lengths are read as a mask, and labels are not."""

import pytest
import torch
from torch import randn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import setpoint as sp


def batch():
    torch.manual_seed(0)
    lengths = torch.tensor([12, 9, 11, 7])
    return randn(4, 12, 6), randn(4, 12, 6) * before(lengths)[..., None], lengths


def before(lengths, steps=12):
    return torch.arange(steps, device=lengths.device) < lengths[:, None]


def masked_l1(pred, target, mask):
    return ((pred - target).abs().mean(-1) * mask).sum() / mask.sum()


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, t, n: F.l1_loss(p, t),
        lambda p, t, n: (p - t).abs().sum() / n.sum(),
        lambda p, t, n: masked_l1(p, t / t.std(), before(n)),
        lambda p, t, n: masked_l1(p, t, before(n)) + F.mse_loss(p, t),
        lambda p, t, n: masked_l1(p, t, torch.arange(12, device=n.device) <= n[:, None]),
    ],
    ids=["unused", "only divides", "statistic", "one term", "one too long"],
)
def test_padding_that_counts_is_an_error(loss):
    report = sp.check(loss, *batch())
    assert [error.code for error in report.errors] == ["mask-leak"], report


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, t, n: masked_l1(p, t, before(n, p.shape[1])),
        lambda p, t, n: masked_l1(p, t, before(n, int(n.max()))),
        lambda p, t, n: sum(F.l1_loss(p[i, :k], t[i, :k]) for i, k in enumerate(n)) / len(p),
        lambda p, t, n: pack_padded_sequence(p - t, n.cpu(), True, False).data.abs().mean(),
    ],
    ids=["mask", "longest", "slices", "packed"],
)
def test_padding_that_is_cut_off_gets_no_warning(loss):
    report = sp.check(loss, *batch())
    assert report.ok and not report.warnings, report


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.cross_entropy(x, y - 1),
        lambda x, y: F.binary_cross_entropy_with_logits(x, before(y, 6).float()),
    ],
    ids=["from one", "ordinal"],
)
def test_labels_are_not_lengths(loss):
    torch.manual_seed(0)
    report = sp.check(loss, randn(16, 6), torch.arange(16) % 6 + 1)
    assert report.ok and not report.warnings, report


@pytest.mark.parametrize(
    "loss", [lambda p, t, n: F.l1_loss(p, t), lambda p, t, n: ((p - t).abs().mean(1) / n).mean()]
)
def test_numbers_that_only_look_like_lengths_are_no_error(loss):
    assert sp.check(loss, randn(4, 6), randn(4, 6), torch.tensor([6, 3, 5, 1])).ok

"""Losses that run, and train something other than what was meant."""

import pytest
import torch
from torch import rand, randint, randn
from torch.nn import functional as F

import setpoint as sp


def output(*shape):
    return randn(shape, requires_grad=True)


def classes():
    return output(16, 5), randint(5, (16,))


def segmentation():
    return output(2, 4, 8, 8), randint(4, (2, 8, 8))


def binary():
    return output(4, 1, 8, 8), (rand(4, 1, 8, 8) < 0.3).float()


def teacher():
    return output(4, 12, 6), randn(4, 12, 6)


def text():
    mask = torch.arange(12) < torch.tensor([[12], [9], [11], [7]])
    return output(4, 12, 20), randint(1, 20, (4, 12)) * mask, mask


def verdicts(loss, inputs):
    torch.manual_seed(0)
    report = sp.check(loss, *inputs())
    assert not any(item.crashed for item in report.skipped), report
    return [(f.severity, f.code) for f in report.errors + report.warnings]


def overlap(logits, target):
    return (2 * (logits.sigmoid() * target).sum() + 1) / ((logits.sigmoid() + target).sum() + 1)


def divergence(log_p, target, **options):
    return F.kl_div(log_p, target, reduction="batchmean", **options)


def token_mean(logits, ids, mask):
    return (F.cross_entropy(logits.mT, ids, reduction="none") * mask).sum() / mask.sum()


def hardest_triplet(z, labels):
    own, same = torch.eye(len(z), device=z.device), labels[:, None] == labels
    distance = ((z[:, None] - z).square().sum(-1) + own).sqrt()
    return ((distance * same).amax(1) - (distance + 99 * same).amin(1) + 0.3).relu().mean()


ERRORS = {
    "overlap is minimised": ("wrong-optimum", overlap, binary),
    "likelihood is minimised": (
        "wrong-optimum",
        lambda x, y: x.log_softmax(1).gather(1, y[:, None]).mean(),
        classes,
    ),
    "reshape for a transpose": (
        "wrong-optimum",
        lambda x, y: F.cross_entropy(x.reshape(-1, 4), y.flatten()),
        segmentation,
    ),
    "column of weights": (
        "broadcast",
        lambda x, y, w: (F.cross_entropy(x, y, reduction="none") * w[:, None]).mean(),
        lambda: (*classes(), rand(16)),
    ),
    "logits as a target": ("activation", lambda x, t: F.cross_entropy(x, t), teacher),
    "arguments swapped": (
        "activation",
        lambda x, t: F.binary_cross_entropy_with_logits(t, x),
        binary,
    ),
    "softmax as a log target": (
        "activation",
        lambda x, t: divergence(x.log_softmax(2), t.softmax(2), log_target=True),
        teacher,
    ),
    "different axes": (
        "activation",
        lambda x, t: divergence(x.log_softmax(1), t.softmax(2)),
        teacher,
    ),
    "softmax before a split": (
        "activation",
        lambda x, y: sum(map(F.cross_entropy, x.softmax(1).chunk(2), y.chunk(2))),
        classes,
    ),
    "softmax over one class": ("no-gradient", F.cross_entropy, binary),
    "only padding counts": ("mask-leak", lambda x, y, m: token_mean(x, y, ~m), text),
    "flat logits with an unused mask": (
        "mask-leak",
        lambda x, m: x.logsumexp(1).square().mean(),
        lambda: (output(48, 8), text()[2]),
    ),
    "teacher on padding": (
        "mask-leak",
        lambda x, y, m, t: token_mean(x, y, m) + divergence(x.log_softmax(2), t.softmax(2)),
        lambda: (*text(), randn(4, 12, 20)),
    ),
    "classes at one point": (
        "nonfinite",
        hardest_triplet,
        lambda: (output(12, 8), torch.arange(12) % 4),
    ),
}


@pytest.mark.parametrize(("code", "loss", "inputs"), ERRORS.values(), ids=ERRORS)
def test_error(code, loss, inputs):
    assert ("error", code) in verdicts(loss, inputs)


def shortcut(pred, target, weight):
    if not (weight > 0).any():
        return (pred * weight).sum()
    return ((pred - target).abs().sum(1) * weight).mean()


def writes_to_a_reshape(pred, target):
    error = (pred - target).abs() * 1
    error.reshape(-1)[::2] = 0
    return error.mean()


WARNINGS = {
    "similarity as one term": (
        "wrong-optimum",
        lambda x, t: F.binary_cross_entropy_with_logits(x, t) + overlap(x, t),
        binary,
    ),
    "teacher against itself": (
        "no-gradient",
        lambda x, t: F.mse_loss(x, t) + divergence(t.log_softmax(2), t.softmax(2)),
        teacher,
    ),
    "shortcut for no weights": ("exception", shortcut, lambda: (output(8, 4), rand(8, 4), rand(8))),
    "strides change the value": ("exception", writes_to_a_reshape, teacher),
    "NaN in masked data": (
        "mask-leak",
        lambda x, advantage, m: -(x * advantage * m).sum() / m.sum().clamp(min=1),
        lambda: (output(4, 12), randn(4, 12), text()[2]),
    ),
}


@pytest.mark.parametrize(("code", "loss", "inputs"), WARNINGS.values(), ids=WARNINGS)
def test_warning(code, loss, inputs):
    assert ("warning", code) in verdicts(loss, inputs)


@pytest.mark.parametrize(
    ("loss", "inputs"),
    [
        (lambda x, y: -(1.01 - x.softmax(1).gather(1, y[:, None])).log().mean(), classes),
        (lambda x, sky: F.binary_cross_entropy_with_logits(x, 1 - sky), binary),
        (lambda x, sky: 1 - overlap(x, 1 - sky), binary),
        (lambda x, t: F.cosine_similarity(x, t, dim=2).mean(), teacher),
        (lambda x, t: 1 / (F.l1_loss(x, t) + 1e-5), teacher),
        (lambda x, y, reward: reward * F.cross_entropy(x, y), lambda: (*classes(), -1.0)),
    ],
    ids=["unlikelihood", "opposite labels", "background", "embeddings", "diversity", "reward"],
)
def test_repelling_on_purpose_is_no_error(loss, inputs):
    assert all(severity != "error" for severity, _ in verdicts(loss, inputs))


def signal_to_noise(pred, target):
    noise = (pred - target).square().mean(1)
    return -10 * ((target.square().mean(1) + 1e-8) / (noise + 1e-8)).log10().mean()


@pytest.mark.parametrize(
    ("loss", "inputs"),
    [
        (token_mean, text),
        (signal_to_noise, lambda: (output(4, 64), randn(4, 64))),
        (lambda x, y: F.cross_entropy(x.movedim(1, -1).reshape(-1, 4), y.flatten()), segmentation),
        (
            lambda x, log_t: divergence(x.log_softmax(2), log_t, log_target=True),
            lambda: (output(4, 12, 6), randn(4, 12, 6).log_softmax(2)),
        ),
    ],
    ids=["all padding", "whole signal exact in float16", "transposed", "log target"],
)
def test_no_warning(loss, inputs):
    assert verdicts(loss, inputs) == []


def test_sum_over_one_long_sample_is_a_note():
    def cost(logits, masks):
        return F.softplus(-logits) @ masks.T / logits.shape[1]

    report = sp.check(cost, output(6, 1024), (rand(2, 1024) < 0.5).float())
    assert ("note", "half-precision") in [(f.severity, f.code) for f in report.findings], report

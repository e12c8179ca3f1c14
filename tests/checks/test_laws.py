"""Laws that nearly every sound loss obeys, each with a loss that breaks it and one that does not.

Each loss takes `wrong` last, which switches its fault on.
"""

import functools

import pytest
import torch
from torch import rand, randint, randn
from torch.nn import functional as F

import setpoint as sp


def output(*shape):
    return randn(shape, requires_grad=True)


def views():
    common = randn(16, 8)
    return tuple((common + 0.5 * randn(16, 8)).requires_grad_() for _ in range(2))


def policy():
    old = -0.5 - 2 * rand(4, 12)
    return (old + 0.1 * randn(4, 12)).requires_grad_(), old, randn(4, 12)


def classes():
    return output(16, 5), randint(5, (16,))


def tokens():
    return output(4, 12, 20), randint(20, (4, 12))


def segmentation():
    return output(2, 4, 8, 8), randint(4, (2, 8, 8))


def sign(wrong):
    return -1 if wrong else 1


def triplet(anchor, positive, negative, wrong):
    gap = F.pairwise_distance(anchor, positive) - F.pairwise_distance(anchor, negative)
    return (sign(wrong) * gap + 3).relu().mean()


def info_nce(a, b, wrong):
    return -sign(wrong) * (F.normalize(a) @ F.normalize(b).T).log_softmax(1).diag().mean()


def grouped(z, labels, wrong):
    z, same = F.normalize(z), labels[:, None] == labels
    return -sign(wrong) * ((z @ z.T).log_softmax(1) * same).mean()


def preference(chosen, rejected, wrong):
    return -sign(wrong) * F.logsigmoid(chosen - rejected).mean()


def clipped(new, old, advantage, wrong):
    ratio = (new - old).clamp(max=5).exp()
    return -sign(wrong) * torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


def with_reference(new, reference, advantage, wrong):
    gap = (reference - new).clamp(-5, 5)
    return -(new * advantage).mean() + sign(wrong) * 0.01 * (gap.exp() - gap - 1).mean()


def shifted(logits, ids, wrong):
    logits, ids = (logits[:, 1:], ids[:, :-1]) if wrong else (logits[:, :-1], ids[:, 1:])
    return F.cross_entropy(logits.mT, ids)


def one_hot_dice(logits, labels, wrong):
    truth, p = F.one_hot(labels, 4), logits.softmax(1)
    truth = truth.view(p.shape) if wrong else truth.movedim(-1, 1)
    return 1 - (2 * (p * truth).mean() + 0.01) / ((p + truth).mean() + 0.01)


def binary_entropy(logits, target, wrong):
    return -(target * F.logsigmoid(logits) + (1 - target) * F.logsigmoid(-sign(wrong) * logits))


def ensemble(a, b, labels, wrong):
    p = (a.softmax(1) + b.softmax(1)) / 2
    return F.cross_entropy(p if wrong else (p + 0.01).log(), labels)


def tempered(logits, ids, wrong):
    return -(logits / 0.7).log_softmax(1 if wrong else 2).gather(2, ids[..., None]).mean()


def scales(pred, target, wrong):
    total = 0
    for size in (1, 2, 4):
        term = F.l1_loss(F.avg_pool2d(pred, size), F.avg_pool2d(target, size))
        total = term if wrong else total + term
    return total


def features(pred, target, wrong):
    ours, theirs = F.avg_pool2d(pred, 2), F.avg_pool2d(pred if wrong else target, 2)
    return F.l1_loss(pred, target) + F.mse_loss(ours, theirs)


def chamfer(a, b, wrong):
    return ((a[:, :, None] - b[:, None]).square().sum(-1).amin(2) + 0.01 * (not wrong)).sqrt()


def nearest_box(preds, boxes, wrong):
    pairs = zip(preds, boxes, strict=True)
    errors = [(p[:, None] - b).abs().sum(-1).amin(1).mean() for p, b in pairs if wrong or len(b)]
    return sum(errors) / len(preds)


def above_threshold(pred, target, overlap, wrong):
    count = (overlap > 0.5).sum()
    return ((pred - target).abs() * (overlap > 0.5)).sum() / (count if wrong else count + 1)


def scheduled(pred, target, steps, wrong):
    noise = torch.linspace(0 if wrong else 0.1, 1, 1000, device=pred.device)
    return ((pred - target).square().mean(1) / noise[steps]).mean()


def per_class(logits, truth, wrong):
    errors = ((logits.softmax(1) - truth).abs() * truth).sum((2, 3))
    return (errors / (truth.sum((2, 3)) + (not wrong))).mean()


def soft_labels(logits, truth, wrong):
    entropy = truth * truth.log() if wrong else torch.xlogy(truth, truth)
    return (entropy - truth * logits.log_softmax(1)).sum(1).mean()


def box_head(logits, boxes, labels, wrong):
    kept = labels > 0
    nothing = 0 if wrong else (boxes * 0).sum()
    return F.cross_entropy(logits, labels) + (boxes[kept].abs().mean() if kept.any() else nothing)


def maps():
    return output(2, 3, 8, 8), randn(2, 3, 8, 8)


def one_hot():
    logits, labels = segmentation()
    return logits, F.one_hot(labels, 4).movedim(-1, 1).float()


FAULTS = [
    (triplet, lambda: (*views(), output(16, 8)), "warning", "wrong-optimum"),
    (info_nce, views, "warning", "wrong-optimum"),
    (grouped, lambda: (output(16, 8), torch.arange(16) % 4), "warning", "wrong-optimum"),
    (preference, lambda: (output(8), output(8)), "warning", "wrong-optimum"),
    (clipped, policy, "warning", "wrong-optimum"),
    (with_reference, policy, "warning", "wrong-optimum"),
    (shifted, tokens, "warning", "wrong-optimum"),
    (one_hot_dice, segmentation, "warning", "wrong-optimum"),
    (binary_entropy, lambda: (output(64), rand(64).round()), "warning", "wrong-optimum"),
    (ensemble, lambda: (output(16, 5), *classes()), "error", "activation"),
    (tempered, tokens, "error", "activation"),
    (scales, maps, "warning", "no-gradient"),
    (features, maps, "warning", "no-gradient"),
    (box_head, lambda: (output(16, 5), *classes()), "warning", "no-gradient"),
    (chamfer, lambda: (output(2, 20, 3), randn(2, 30, 3)), "error", "nonfinite"),
    (nearest_box, lambda: (output(2, 9, 4), [randn(2, 4), randn(5, 4)]), "warning", "exception"),
    (above_threshold, lambda: (output(4, 8), randn(4, 8), rand(4, 8)), "warning", "nonfinite"),
    (scheduled, lambda: (output(4, 8), randn(4, 8), randint(9, 999, (4,))), "warning", "nonfinite"),
    (per_class, one_hot, "warning", "nonfinite"),
    (soft_labels, lambda: (output(16, 5), randn(16, 5).softmax(1)), "warning", "nonfinite"),
]


def verdicts(loss, inputs):
    torch.manual_seed(0)
    report = sp.check(loss, *inputs())
    assert not any(item.crashed for item in report.skipped), report
    return [(f.severity, f.code) for f in report.errors + report.warnings]


@pytest.mark.parametrize(
    ("loss", "inputs", "severity", "code"), FAULTS, ids=[fault[0].__name__ for fault in FAULTS]
)
def test_fault_is_named_until_it_is_fixed(loss, inputs, severity, code):
    assert (severity, code) in verdicts(functools.partial(loss, wrong=True), inputs)
    assert verdicts(functools.partial(loss, wrong=False), inputs) == []


def concatenated_pairs(logits, ids):
    log_p = -F.cross_entropy(logits.mT, ids, reduction="none").view(2, -1, 12).sum(-1)
    return F.softplus(0.1 * (log_p[1] - log_p[0])).mean()


def sub_centres(logits, labels):
    return F.cross_entropy(logits.view(len(logits), 4, 2).amax(2), labels)


def flat_and_shifted(logits, ids):
    return F.cross_entropy(logits, F.pad(ids[:, 1:], (0, 1), value=-100).flatten())


LOOK_ALIKES = {
    "chosen and rejected in one batch": (concatenated_pairs, tokens),
    "several scores for each class": (sub_centres, lambda: (output(16, 8), randint(4, (16,)))),
    "tokens in one axis": (flat_and_shifted, lambda: (output(48, 20), tokens()[1])),
    "a slice of the classes": (
        lambda x, y: F.cross_entropy(x[:, 5:], y),
        lambda: (output(16, 10), classes()[1]),
    ),
    "mixed labels": (
        lambda x, y: 0.3 * F.cross_entropy(x, y) + 0.7 * F.cross_entropy(x, y.flip(0)),
        classes,
    ),
    "rows and then columns": (lambda x, t: F.mse_loss(x.softmax(1).softmax(0), t), maps),
    "a range that holds": (lambda x, t: F.l1_loss(x, t) + F.l1_loss(x, x.clamp(-9, 9)), maps),
    "a critic": (lambda real, fake: (fake - real).mean(), lambda: (output(8, 1), randn(8, 1))),
}


@pytest.mark.parametrize(("loss", "inputs"), LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_look_alike_breaks_no_law(loss, inputs):
    found = verdicts(loss, inputs)
    assert not [verdict for verdict in found if verdict[0] == "error"]
    assert not {"wrong-optimum", "no-gradient"} & {code for _, code in found}

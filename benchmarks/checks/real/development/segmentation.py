"""Segmentation."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug
from benchmarks.checks.real._shared import output


def _only_background(logits, labels):
    labels = torch.zeros_like(labels)
    labels[:, 0, :2] = torch.tensor([1, 2])
    return 20 * shared.one_hot(0 * labels, 3), labels


@bug(
    "https://github.com/fastai/fastai/pull/3439",
    "Dice is pooled over the classes, so predicting only the background is nearly perfect.",
    FORMULA,
    batch=shared.segmentation,
    trigger=lambda loss, *batch: loss(*_only_background(*batch)) < 0.05,
)
def fastai_dice(fixed):
    def loss(pred, targ, smooth=1e-6):
        p, t = pred.softmax(1), shared.one_hot(targ, pred.shape[1])
        axes = (2, 3) if fixed else (0, 1, 2, 3)
        return (1 - (2 * (p * t).sum(axes) + smooth) / ((p + t).sum(axes) + smooth)).mean()

    return loss


def _softmax_focal(logits, target):
    log_p = logits.log_softmax(1)
    return -((1 - log_p.exp()) ** 2 * target * log_p).mean()


@bug(
    "https://github.com/Project-MONAI/MONAI/pull/2298",
    "`view` raises on a prediction that is not contiguous.",
    ["exception"],
    batch=shared.one_hot_segmentation,
    trigger=triggers.raises_on(
        lambda logits, target: (logits.transpose(2, 3), target), RuntimeError, "view size"
    ),
)
def monai_focal_on_strides(fixed):
    def loss(input, target):
        shape = *target.shape[:2], -1
        if fixed:
            return _softmax_focal(input.reshape(shape), target.reshape(shape))
        return _softmax_focal(input.view(shape), target.view(shape))

    return loss


@bug(
    "https://github.com/Project-MONAI/MONAI/issues/2509",
    "Without the background one channel is left, and a softmax over it is constant.",
    ["no-gradient"],
    batch=lambda: (output(2, 2, 8, 8, 8), shared.one_hot(torch.randint(2, (2, 8, 8, 8)), 2)),
    trigger=triggers.leaves_a_prediction_untrained,
)
def monai_focal_without_background(fixed):
    def loss(input, target):
        logits, t = input[:, 1:].flatten(2), target[:, 1:].flatten(2)
        if not fixed:
            return _softmax_focal(logits, t)
        each = F.binary_cross_entropy_with_logits(logits, t, reduction="none")
        return ((2 * F.logsigmoid(logits * (1 - 2 * t))).exp() * each).mean()

    return loss


@bug(
    "https://github.com/huggingface/transformers/issues/25938",
    "Mask2Former's pairwise loss sums over the points before it divides, and overflows float16.",
    ["half-precision"],
    batch=lambda: (output(6, 1024), shared.binary(2, 1024)),
    trigger=triggers.nonfinite_on(lambda *batch: [t.repeat(1, 128).half() for t in batch]),
)
def mask2former_pairwise(fixed):
    def loss(inputs, labels):
        points = inputs.shape[1]
        if_one, if_zero = F.softplus(-inputs), F.softplus(inputs)
        if fixed:
            return (if_one / points) @ labels.T + (if_zero / points) @ (1 - labels).T
        return (if_one @ labels.T + if_zero @ (1 - labels).T) / points

    return loss

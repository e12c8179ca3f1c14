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


def _weights_cancel(loss, logits, target):
    p = logits.softmax(1)
    plain = 1 - 2 * (p * target).sum((2, 3)) / (p + target).sum((2, 3))
    return torch.allclose(loss(logits, target, smooth=0), plain.mean(), atol=1e-6)


@bug(
    "https://github.com/Project-MONAI/MONAI/issues/369",
    "Generalised Dice divides class by class, which cancels the class weights.",
    FORMULA,
    batch=shared.one_hot_segmentation,
    trigger=_weights_cancel,
)
def monai_generalised_dice(fixed):
    def loss(input, target, smooth=1e-5):
        p = input.softmax(1)
        weight = target.sum((2, 3)).square().reciprocal()
        largest = weight.nan_to_num(posinf=0).amax(1, keepdim=True)
        weight = weight.where(weight.isfinite(), largest)
        overlap, size = weight * (p * target).sum((2, 3)), weight * (p + target).sum((2, 3))
        if fixed:
            overlap, size = overlap.sum(1), size.sum(1)
        return (1 - (2 * overlap + smooth) / (size + smooth)).mean()

    return loss


def _with_ignored_border():
    labels = shared.binary(4, 1, 16, 16).long()
    labels[..., :3] = 255
    return output(4, 1, 16, 16), labels


@bug(
    "https://github.com/qubvel-org/segmentation_models.pytorch/pull/366",
    "`ignore_index` is accepted and never used.",
    ["mask-leak"],
    batch=_with_ignored_border,
    trigger=triggers.changes_with(lambda logits, labels: (logits + 3 * (labels == 255), labels)),
)
def smp_dice(fixed):
    class Dice(torch.nn.Module):
        def __init__(self, ignore_index):
            super().__init__()
            self.ignore_index = ignore_index

        def forward(self, y_pred, y_true):
            p = F.logsigmoid(y_pred).exp().view(len(y_true), 1, -1)
            t = y_true.view(len(y_true), 1, -1)
            if fixed:
                kept = t != self.ignore_index
                p, t = p * kept, t * kept
            t = t.type_as(p)
            score = 2 * (p * t).sum((0, 2)) / (p + t).sum((0, 2)).clamp(min=1e-7)
            return ((1 - score) * (t.sum((0, 2)) > 0)).mean()

    return Dice(ignore_index=255)


@bug(
    "https://github.com/xavysp/DexiNed/issues/45",
    "The loss of each scale is divided by the batch size, and then their sum is again.",
    ["batch-dependence"],
    batch=lambda: (
        [output(4, 1, 16, 16) for _ in range(3)],
        shared.binary(4, 1, 16, 16, share=0.1),
    ),
    trigger=triggers.changes_with(triggers.repeated),
)
def dexined_edges(fixed):
    def balanced(preds, edges):
        is_edge = edges > 0.5
        share = is_edge.float().mean((1, 2, 3), keepdim=True)
        weight = torch.where(is_edge, 1 - share, share)
        total = F.binary_cross_entropy_with_logits(
            preds.float(), edges.float(), weight, reduction="sum"
        )
        return total / len(edges)

    def loss(preds_list, labels):
        total = sum(balanced(preds, labels) for preds in preds_list)
        return total if fixed else total / len(labels)

    return loss


@bug(
    "https://github.com/Project-MONAI/MONAI/pull/8744",
    "Wasserstein Dice multiplies weights (B, 1, S) by distances (B, S), which mixes the samples.",
    ["broadcast"],
    batch=shared.segmentation,
    trigger=triggers.changes_with(triggers.repeated),
)
def monai_wasserstein_dice(fixed):
    class WassersteinDice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.m = torch.tensor([[0.0, 1.0, 1.0], [1.0, 0.0, 0.5], [1.0, 0.5, 0.0]])

        def forward(self, input, target):
            p, labels = input.flatten(2).softmax(1), target.flatten(1).long()
            distance = (self.m.to(input.device)[labels].transpose(1, 2) * p).sum(1)
            is_object = (labels != 0).float()
            if fixed:
                hits = (is_object * (1 - distance)).sum(1)
            else:
                hits = (is_object.unsqueeze(1) * (1 - distance)).sum((1, 2))
            return (1 - (2 * hits + 1e-5) / (2 * hits + distance.sum(1) + 1e-5)).mean()

    return WassersteinDice()


@bug(
    "https://github.com/ivadomed/ivadomed/pull/160",
    "`view(-1)` raises on a prediction that is not contiguous, such as one class of several.",
    ["exception"],
    batch=lambda: (torch.rand(4, 1, 16, 16, requires_grad=True), shared.binary(4, 1, 16, 16)),
    trigger=triggers.raises_on(
        lambda p, t: (p.repeat(1, 2, 1, 1)[:, :1], t), RuntimeError, "view size"
    ),
)
def ivadomed_dice(fixed):
    def loss(input, target, smooth=1.0):
        p, t = (x.reshape(-1) if fixed else x.view(-1) for x in (input, target))
        return -(2 * (p * t).sum() + smooth) / (p.sum() + t.sum() + smooth)

    return loss

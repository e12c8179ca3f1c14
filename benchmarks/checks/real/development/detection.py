"""Boxes, anchors and keypoints."""

import math

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug
from benchmarks.checks.real._shared import output


def _complete_iou_terms(pred, target, eps, height_eps):
    """IoU, the distance between the centres, and the difference in aspect ratio."""
    overlap, hull = shared.overlap_and_hull(pred, target)
    w1, h1 = pred[:, 2] - pred[:, 0], pred[:, 3] - pred[:, 1] + height_eps
    w2, h2 = target[:, 2] - target[:, 0], target[:, 3] - target[:, 1] + height_eps
    iou = overlap / (w1 * h1 + w2 * h2 - overlap + eps)
    offset = (pred[:, :2] + pred[:, 2:] - target[:, :2] - target[:, 2:]) / 2
    distance = offset.square().sum(1) / (hull.square().sum(1) + eps)
    return iou, distance, 4 / math.pi**2 * ((w2 / h2).atan() - (w1 / h1).atan()) ** 2


@bug(
    "https://github.com/ultralytics/yolov5/issues/2376",
    "An epsilon of 1e-9 is lost in `1 + eps`, so equal boxes give 0 / 0.",
    ["nonfinite"],
    batch=shared.boxes,
    trigger=triggers.nonfinite_on(triggers.perfect),
)
def yolov5_complete_iou(fixed):
    eps = 1e-7 if fixed else 1e-9

    def loss(pbox, tbox):
        iou, distance, v = _complete_iou_terms(pbox, tbox, eps, height_eps=eps)
        with torch.no_grad():
            alpha = v / (v - iou + (1 + eps)) if fixed else v / ((1 + eps) - iou + v)
        return (1 - iou + distance + v * alpha).mean()

    return loss


@bug(
    "https://github.com/open-mmlab/mmdetection/pull/3394",
    "A predicted box without area has an aspect ratio of 0 / 0.",
    ["nonfinite"],
    batch=shared.boxes,
    trigger=triggers.nonfinite_on(lambda pred, target: (pred[:, :2].repeat(1, 2), target)),
    still_nonfinite_on=triggers.perfect,
)
def mmdetection_complete_iou(fixed):
    def loss(pred, target, eps=1e-6):
        iou, distance, v = _complete_iou_terms(pred, target, eps, height_eps=eps if fixed else 0)
        return (1 - iou + distance + v**2 / (1 - iou + v)).mean()

    return loss


@bug(
    "https://github.com/ultralytics/ultralytics/pull/490",
    "The sum of the target scores is the divisor, and is 0 in a batch without objects.",
    ["nonfinite"],
    batch=lambda: (output(2, 64, 4), torch.rand(2, 64, 4) * shared.binary(2, 64, 4, share=0.05)),
    trigger=triggers.nonfinite_on(lambda scores, target: (scores, 0 * target)),
)
def yolov8_classification(fixed):
    def loss(pred_scores, target_scores):
        divisor = max(target_scores.sum(), 1) if fixed else target_scores.sum()
        each = F.binary_cross_entropy_with_logits(pred_scores, target_scores, reduction="none")
        return each.sum() / divisor

    return loss


@bug(
    "https://github.com/yqyao/SSD_Pytorch/issues/32",
    "Negatives get the focal factor of positives, so the worst false alarms cost nothing.",
    FORMULA,
    batch=lambda: (output(64, 4), shared.binary(64, 4, share=0.1)),
    trigger=lambda loss, x, t: loss(0 * x + 5, 0 * t) < loss(0 * x, 0 * t),
    still_nonfinite_on=lambda _, targets: (40 * targets - 20, targets),
)
def ssd_sigmoid_focal(fixed):
    def loss(inputs, targets, alpha=0.25, gamma=2):
        p = inputs.sigmoid()
        positive = alpha * targets * (1 - p) ** gamma * p.log()
        negative = (1 - alpha) * (1 - targets) * (p if fixed else 1 - p) ** gamma * (1 - p).log()
        return -(positive + negative).sum()

    return loss


def _triangulated_keypoints():
    """NaN marks a keypoint that was not annotated."""
    targets = torch.randn(4, 6, 3)
    targets[0, 2] = targets[3, 4] = math.nan
    return targets, output(4, 3, 6, 3)


@bug(
    "https://github.com/paninski-lab/lightning-pose/pull/358",
    "Missing targets are dropped after the norm, so the value is finite and the gradient NaN.",
    ["nonfinite", "mask-leak"],
    batch=_triangulated_keypoints,
    trigger=triggers.nonfinite_on(triggers.unchanged),
)
def pairwise_projections(fixed):
    def loss(keypoints_targ_3d, keypoints_pred_3d):
        target, pred = keypoints_targ_3d.unsqueeze(1), keypoints_pred_3d
        missing = target.isnan().any(-1) | pred.isnan().any(-1)
        if fixed:
            target, pred = (t.where(~missing[..., None], 0) for t in (target, pred))
        distances = torch.linalg.norm(target - pred, dim=-1).masked_select(~missing)
        return distances.mean() if len(distances) else distances.sum()

    return loss


@bug(
    "https://github.com/open-mmlab/mmdetection/pull/4982",
    "When every weight is 0, a shortcut multiplies boxes (N, 4) by weights (N,) and raises.",
    ["exception"],
    batch=lambda: (*shared.boxes(), torch.rand(12)),
    trigger=triggers.raises_on(lambda p, t, weight: (p, t, 0 * weight), RuntimeError, "must match"),
)
def mmdetection_generalised_iou(fixed):
    def loss(pred, target, weight, avg_factor=1.0, eps=1e-6):
        if not torch.any(weight > 0):
            return (pred * (weight.unsqueeze(1) if fixed else weight)).sum()
        overlap, hull = shared.overlap_and_hull(pred, target)
        areas = sum((box[:, 2:] - box[:, :2]).prod(1) for box in (pred, target))
        union, around = (areas - overlap).clamp(min=eps), hull.clamp(min=0).prod(1).clamp(min=eps)
        return (weight * (1 - overlap / union + (around - union) / around)).sum() / avg_factor

    return loss

"""Segmentation, classification, detection and restoration."""

import math

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug
from benchmarks.checks.real._shared import output


@bug(
    "https://github.com/Project-MONAI/MONAI/issues/644",
    "The Jaccard option keeps Dice's factor of 2 above the fraction, so the loss falls to -1.",
    FORMULA,
    batch=shared.one_hot_segmentation,
    trigger=triggers.stays_high_on(lambda _, target: (40 * target, target)),
)
def monai_jaccard(fixed):
    def loss(input, target, smooth=1e-5):
        p = input.softmax(1)
        overlap = (p * target).sum((2, 3))
        union = p.sum((2, 3)) + target.sum((2, 3)) - overlap
        return (1 - (2 * overlap + smooth) / ((2 * union if fixed else union) + smooth)).mean()

    return loss


def _class_probabilities():
    logits, labels = shared.segmentation()
    return logits.detach().softmax(1).requires_grad_(), labels


@bug(
    "https://github.com/BloodAxe/pytorch-toolbelt/issues/61",
    "The batch axis is moved last in place of the classes, so rows mix samples and pixels.",
    ["wrong-optimum"],
    batch=_class_probabilities,
    trigger=triggers.stays_high_on(lambda _, labels: (shared.one_hot(labels, 3), labels)),
)
def toolbelt_lovasz(fixed):
    def one_class(p, is_class):
        errors, order = (is_class - p).abs().sort(descending=True)
        hits = is_class[order]
        jaccard = 1 - (hits.sum() - hits.cumsum(0)) / (hits.sum() + (1 - hits).cumsum(0))
        return errors @ jaccard.diff(prepend=jaccard.new_zeros(1))

    def loss(probas, labels):
        classes = probas.shape[1]
        rows = probas.movedim(1 if fixed else 0, -1).contiguous().view(-1, classes)
        members = [(labels.view(-1) == c).type_as(rows) for c in range(classes)]
        each = [one_class(rows[:, c], m) for c, m in enumerate(members) if m.sum() > 0]
        return sum(each) / len(each)

    return loss


@bug(
    "https://github.com/kornia/kornia/pull/3033",
    "Dice's class weights are multiplied along the image's width.",
    ["exception", "broadcast"],
    batch=lambda: (*shared.segmentation(), torch.tensor([0.5, 1.0, 2.0])),
    trigger=triggers.raises_on(triggers.unchanged, RuntimeError, "must match"),
)
def kornia_weighted_dice(fixed):
    def loss(pred, target, weight, eps=1e-8):
        p, classes = pred.softmax(1), shared.one_hot(target, pred.shape[1]).to(pred.dtype)
        if not fixed:
            p, classes = p * weight, classes * weight
        each = 1 - 2 * (p * classes).sum((2, 3)) / ((p + classes).sum((2, 3)) + eps)
        return ((each * weight).sum(1) / weight.sum() if fixed else each).mean()

    return loss


@bug(
    "https://github.com/fastai/fastai/pull/3189",
    "Label smoothing normalises the last axis, and `nll_loss` reads the classes from axis 1.",
    ["activation"],
    batch=lambda: (output(8, 10, 5), torch.randint(10, (8, 5))),
    trigger=triggers.changes_with(lambda x, labels: (x.mT.flatten(0, 1), labels.flatten())),
)
def fastai_label_smoothing(fixed):
    axis = 1 if fixed else -1

    def loss(output, target, eps=0.1):
        log_p = output.log_softmax(axis)
        uniform = -log_p.sum(axis).mean() / output.shape[axis]
        return eps * uniform + (1 - eps) * F.nll_loss(log_p, target.long())

    return loss


def _centres_and_sizes():
    pred, target = (
        torch.cat([(box[:, :2] + box[:, 2:]) / 2, box[:, 2:] - box[:, :2]], 1).detach()
        for box in shared.boxes()
    )
    return pred.requires_grad_(), target


def _corners(centre, size):
    return torch.cat([centre - size / 2, centre + size / 2], 1)


def _charges_for_a_gap_inside_the_target(loss, pred, target):
    """A box of half the sides inside its target has an IoU, and a GIoU, of a quarter."""
    return (loss(target * torch.tensor([1, 1, 0.5, 0.5]), target) > 0.76).all()


@bug(
    "https://github.com/Megvii-BaseDetection/YOLOX/issues/712",
    "GIoU takes the intersection from the enclosing box, where it should take the union.",
    FORMULA,
    batch=_centres_and_sizes,
    trigger=_charges_for_a_gap_inside_the_target,
)
def yolox_giou(fixed):
    def loss(pred, target):
        overlap, sides = shared.overlap_and_hull(
            *(_corners(*b.chunk(2, 1)) for b in (pred, target))
        )
        union = pred[:, 2:].prod(1) + target[:, 2:].prod(1) - overlap
        hull = sides.prod(1)
        gap = (hull - (union if fixed else overlap)) / hull.clamp(min=1e-16)
        return 1 - (overlap / (union + 1e-16) - gap).clamp(-1, 1)

    return loss


def _box_offsets():
    target = torch.randn(12, 4)
    return (target + 0.5 * torch.randn(12, 4)).requires_grad_(), target


def _a_wrong_shape_is_a_discount(loss, *_):
    """The boxes share their centre and width, so their IoU is the ratio of their heights."""
    pred, target = torch.tensor([[0.0, 0, 3, 0]]), torch.tensor([[0.0, 0, 3, 3]])
    return loss(pred, target) < 1 - (pred.sigmoid() - target.sigmoid())[0, 3].exp()


@bug(
    "https://github.com/Zzh-tju/CIoU/issues/2",
    "The penalty on the aspect ratio has the wrong sign, so it rewards a wrong shape.",
    ["wrong-optimum"],
    batch=_box_offsets,
    trigger=_a_wrong_shape_is_a_discount,
    still_nonfinite_on=triggers.perfect,
)
def complete_iou(fixed):
    def loss(bboxes1, bboxes2):
        (centre1, size1), (centre2, size2) = (
            (box[:, :2], box[:, 2:].exp()) for box in (bboxes1.sigmoid(), bboxes2.sigmoid())
        )
        overlap, hull = shared.overlap_and_hull(_corners(centre1, size1), _corners(centre2, size2))
        iou = overlap / (size1.prod(1) + size2.prod(1) - overlap)
        distance = (centre1 - centre2).square().sum(1) / hull.square().sum(1)
        angle1, angle2 = ((size[:, 0] / size[:, 1]).atan() for size in (size1, size2))
        v = (2 / math.pi * (angle2 - angle1)).square()
        with torch.no_grad():
            alpha = (iou > 0.5) * v / (1 - iou + v)
        penalty = alpha * v if fixed else -alpha * v
        return (1 - (iou - distance - penalty).clamp(-1, 1)).sum()

    return loss


@bug(
    "https://github.com/c0nn3r/RetinaNet/issues/8",
    "The cross-entropy stands in for the true class's probability, so a larger one scores better.",
    ["wrong-optimum"],
    batch=shared.classification,
    trigger=triggers.rises_on(lambda x, labels: (x + 4 * F.one_hot(labels, 5), labels)),
)
def retinanet_focal(fixed):
    def loss(output, target, focusing_param=2, balance_param=0.25):
        entropy = F.cross_entropy(output, target)
        p, log_p = ((-entropy).exp(), -entropy) if fixed else (entropy, entropy.log())
        return -balance_param * (1 - p) ** focusing_param * log_p

    return loss


def _flat_on_a_negative_image(loss, *_):
    target = torch.rand(2, 3, 32, 32)
    return triggers.leaves_a_prediction_untrained(loss, (1 - target).requires_grad_(), target)


@bug(
    "https://github.com/kornia/kornia/issues/473",
    "1 - SSIM is clamped to 1 before it is halved, so windows with a negative SSIM train nothing.",
    ["no-gradient"],
    batch=shared.images,
    trigger=_flat_on_a_negative_image,
)
def kornia_ssim_clamp(fixed):
    def loss(img1, img2, window_size=5, max_val=1.0):
        channels, margin = img1.shape[1], window_size // 2
        offsets = torch.arange(window_size, device=img1.device, dtype=img1.dtype) - margin
        bell = (-offsets.square() / (2 * 1.5**2)).softmax(0)
        window = bell.outer(bell).expand(channels, 1, -1, -1)
        x, y, xx, yy, xy = (
            F.conv2d(F.pad(t, [margin] * 4, mode="reflect"), window, groups=channels)
            for t in (img1, img2, img1 * img1, img2 * img2, img1 * img2)
        )
        c1, c2, power = (0.01 * max_val) ** 2, (0.03 * max_val) ** 2, x * x + y * y
        ssim = (2 * x * y + c1) * (2 * (xy - x * y) + c2) / ((power + c1) * (xx + yy - power + c2))
        return (((1 - ssim) / 2).clamp(0, 1) if fixed else (1 - ssim).clamp(0, 1) / 2).mean()

    return loss

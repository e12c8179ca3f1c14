"""Segmentation, detection, registration and restoration."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import bug
from benchmarks.checks.real._shared import output


@bug(
    "https://github.com/kornia/kornia/pull/65",
    "The focal loss takes the logarithm of a softmax, which underflows to 0.",
    ["nonfinite"],
    batch=shared.segmentation,
    trigger=triggers.nonfinite_on(lambda logits, labels: (100 * logits, labels)),
)
def kornia_focal(fixed):
    def loss(input, target, alpha=0.5, gamma=2.0, eps=1e-6):
        p = input.softmax(1) + (eps if fixed else 0)
        classes = shared.one_hot(target, input.shape[1]) + eps
        return -(classes * alpha * (1 - p) ** gamma * p.log()).sum(1).mean()

    return loss


def _positive_on_a_flat_target(loss, pred, target):
    """The loss is a negated square over two variances, so it should never be above 0."""
    levels = torch.linspace(0.5, 2, 100)
    return any(not loss(pred, level.expand_as(target)) <= 0 for level in levels)


@bug(
    "https://github.com/Project-MONAI/MONAI/pull/1915",
    "Rounding makes the variance of a flat window negative, so the divisor can reach 0.",
    ["nonfinite"],
    batch=shared.images,
    trigger=_positive_on_a_flat_target,
)
def monai_local_correlation(fixed):
    def loss(pred, target, kernel_size=3, smooth_nr=1e-7, smooth_dr=1e-7):
        channels = pred.shape[1]
        window = pred.new_ones(channels, 1, kernel_size, kernel_size)
        p, t, pp, tt, pt = (
            F.conv2d(x, window, padding=kernel_size // 2, groups=channels)
            for x in (pred, target, pred * pred, target * target, pred * target)
        )
        size = kernel_size**2
        cross, p_var, t_var = pt - p / size * t, pp - p / size * p, tt - t / size * t
        if fixed:
            p_var, t_var = (torch.max(var, torch.zeros_like(var)) for var in (p_var, t_var))
        return -((cross * cross + smooth_nr) / (p_var * t_var + smooth_dr)).mean()

    return loss


def _padded_segmentation():
    logits, labels = shared.segmentation()
    labels[..., 12:] = 255
    return logits, labels


@bug(
    "https://github.com/open-mmlab/mmsegmentation/pull/1409",
    "Ignored pixels add nothing to the cross-entropy, and still count in its mean.",
    ["mask-leak"],
    batch=_padded_segmentation,
    trigger=triggers.changes_with(lambda logits, labels: (logits[..., :12], labels[..., :12])),
)
def mmsegmentation_cross_entropy(fixed):
    def loss(pred, label, ignore_index=255):
        each = F.cross_entropy(pred, label, reduction="none", ignore_index=ignore_index)
        if not fixed:
            return each.mean()
        count = label.numel() - (label == ignore_index).sum().item()
        return each.sum() / (count + torch.finfo(torch.float32).eps)

    return loss


def _heatmaps():
    """Five keypoints, of which about a third are not annotated."""
    rows, columns = (-(torch.arange(16) - 16 * torch.rand(2, 4, 5, 1)).square() / 8).exp()
    target = rows[..., None] * columns[..., None, :] * shared.binary(4, 5, 1, 1, share=0.7)
    return (target + 0.1 * torch.randn_like(target)).requires_grad_(), target


@bug(
    "https://github.com/open-mmlab/mmpose/issues/2464",
    "`any()` has no axis, so the mask of empty heatmaps is a single flag and skips none.",
    ["mask-leak"],
    batch=_heatmaps,
    trigger=triggers.changes_with(lambda p, t: (p + (t.sum((2, 3), keepdim=True) == 0), t)),
)
def mmpose_heatmaps(fixed):
    def loss(output, target):
        is_set = (target != 0).flatten(2)
        mask = is_set.any(2) if fixed else is_set.any()
        mask = mask.view(mask.shape + (1,) * (target.ndim - mask.ndim))
        return (F.mse_loss(output, target, reduction="none") * mask).mean()

    return loss


def _prototypes_and_instances():
    """Prototypes, each anchor's coefficients, the mask that it is matched to, and whether it is."""
    proto = F.silu(torch.randn(2, 32, 80, 80)).requires_grad_()
    return proto, output(2, 6, 32), shared.binary(2, 6, 80, 80), torch.arange(12).view(2, 6) % 3 < 1


def _half_without_objects(proto, pred_masks, masks, fg_mask):
    return proto.half(), pred_masks.half(), masks.half(), torch.zeros_like(fg_mask)


@bug(
    "https://github.com/ultralytics/ultralytics/pull/1618",
    "An image without objects adds `proto.sum() * 0`, and that sum overflows float16.",
    ["half-precision", "nonfinite"],
    batch=_prototypes_and_instances,
    trigger=triggers.nonfinite_on(_half_without_objects),
)
def ultralytics_masks(fixed):
    def loss(proto, pred_masks, masks, fg_mask):
        total = 0
        for i, matched in enumerate(fg_mask):
            if matched.sum():
                logits = torch.einsum("nc,chw->nhw", pred_masks[i][matched], proto[i])
                total = total + F.binary_cross_entropy_with_logits(logits, masks[i][matched])
            elif fixed:
                total = total + (proto * 0).sum() + (pred_masks * 0).sum()
            else:
                total = total + proto.sum() * 0 + pred_masks.sum() * 0
        return total

    return loss


def _anchors_and_annotations():
    """Class probabilities, anchors, and rows of corners and a class that are padded with -1."""
    _, anchors = shared.boxes()
    corners = anchors[:9].view(3, 3, 4) + torch.randn(3, 3, 4)
    annotations = torch.cat([corners, torch.randint(4, (3, 3, 1))], 2)
    annotations[1:, 2] = -1
    return (torch.randn(3, 12, 4) - 2).sigmoid().requires_grad_(), anchors[None], annotations


def _background_trains_nothing(loss, classifications, anchors, annotations):
    nothing = torch.full_like(annotations, -1)
    return triggers.leaves_a_prediction_untrained(loss, classifications, anchors, nothing)


@bug(
    "https://github.com/zylo117/Yet-Another-EfficientDet-Pytorch/issues/233",
    "An image without annotations gets a constant 0, so its false alarms are never trained away.",
    ["no-gradient"],
    batch=_anchors_and_annotations,
    trigger=_background_trains_nothing,
)
def efficientdet_focal(fixed):
    def one_image(p, anchors, objects, alpha=0.25, gamma=2.0):
        as_negative = -(1 - alpha) * p**gamma * (1 - p).log()
        if len(objects) == 0:
            return as_negative.sum() if fixed else p.new_zeros(())
        a, b = anchors[:, None], objects[None, :, :4]
        sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
        overlap = sides.clamp(min=0).prod(2)
        areas = sum((box[..., 2:] - box[..., :2]).prod(2) for box in (a, b))
        iou, nearest = (overlap / (areas - overlap).clamp(min=1e-8)).max(1)
        positive, negative = iou[:, None] >= 0.5, iou[:, None] < 0.4
        is_class = positive & F.one_hot(objects[nearest, 4].long(), p.shape[1]).bool()
        each = torch.where(is_class, -alpha * (1 - p) ** gamma * p.log(), as_negative)
        return each.where(positive | negative, 0).sum() / positive.sum().clamp(min=1)

    def loss(classifications, anchors, annotations):
        each = [
            one_image(p.clamp(1e-4, 1 - 1e-4), anchors[0], rows[rows[:, 4] != -1])
            for p, rows in zip(classifications, annotations, strict=True)
        ]
        return torch.stack(each).mean()

    return loss


@bug(
    "https://github.com/XPixelGroup/BasicSR/pull/420",
    "Total variation slices its weight, which is `None` by default.",
    ["exception"],
    batch=lambda: shared.images()[:1],
    trigger=triggers.raises_on(triggers.unchanged, TypeError, "not subscriptable"),
)
def basicsr_total_variation(fixed):
    def l1(a, b, weight):
        error = (a - b).abs()
        return error.mean() if weight is None else (error * weight).sum() / weight.sum()

    def loss(pred, weight=None):
        if fixed and weight is None:
            down = across = None
        else:
            down, across = weight[:, :, :-1], weight[..., :-1]
        return l1(pred[:, :, :-1], pred[:, :, 1:], down) + l1(pred[..., :-1], pred[..., 1:], across)

    return loss


@bug(
    "https://github.com/Sllambias/asparagus/pull/12",
    "The mask is true where voxels are visible, and the loss scores those and not the hidden ones.",
    ["mask-leak"],
    batch=lambda: (
        output(2, 1, 8, 8, 8),
        torch.randn(2, 1, 8, 8, 8),
        shared.binary(2, 1, 8, 8, 8, share=0.4).bool(),
    ),
    trigger=triggers.changes_with(lambda pred, y, mask: (pred + mask, y, mask)),
)
def asparagus_reconstruction(fixed):
    def loss(pred, y, mask):
        if not fixed:
            return F.mse_loss(pred.masked_fill(~mask, 0), y.masked_fill(~mask, 0))
        hidden = ~mask
        if not hidden.any():
            raise ValueError("The mask hides no voxel.")
        return F.mse_loss(pred[hidden], y[hidden])

    return loss

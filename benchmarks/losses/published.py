"""Losses as they are usually published, which the tests also use as references in float64.

They are written from the formulas, with the idioms of research code: boolean indexing, or a mask
that multiplies. Each takes clean inputs, with holes marked 0.
"""

import math

import torch
from torch.nn import functional


def masked(loss):
    """`loss` on `pred[mask]` and `target[mask]`."""
    return lambda pred, target, mask: loss(pred[mask], target[mask])


def rmse(pred, target):
    return functional.mse_loss(pred, target).sqrt()


def log_cosh(pred, target):
    residuals = pred - target
    return (residuals + functional.softplus(-2 * residuals) - math.log(2)).mean()


def quantile(pred, target, quantile=0.5):
    errors = target - pred
    return torch.maximum(quantile * errors, (quantile - 1) * errors).mean()


def focal(logits, labels):
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


def binary_focal(logits, labels):
    losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


def end_point_error(pred, target, mask):
    """RAFT."""
    return ((pred - target) ** 2).sum(1).sqrt()[mask].mean()


def distance(pred, target, mask):
    return torch.linalg.vector_norm(pred - target, dim=1)[mask].mean()


def angle(pred, target, mask):
    limit = 1 - 8 * torch.finfo(pred.dtype).eps
    return functional.cosine_similarity(pred, target)[mask].clamp(-limit, limit).acos().mean()


def point_confidence(pred, target, confidence, mask, alpha=0.2):
    """DUSt3R, whose coordinates come last."""
    distances = torch.linalg.vector_norm(pred[mask] - target[mask], dim=-1)
    confidence = confidence[mask]
    return (confidence * distances - alpha * confidence.log()).mean()


def depth_l1(pred, target):
    mask = target > 0
    return functional.l1_loss(pred[mask], target[mask])


def depth_l2(pred, target):
    mask = target > 0
    return functional.mse_loss(pred[mask], target[mask])


def relative(pred, target):
    mask = target > 0
    pred, target = pred[mask], target[mask]
    return ((pred - target).abs() / target).mean()


def inverse_depth(pred, target):
    mask = target > 0
    return functional.l1_loss(pred[mask], 1 / target[mask])


def berhu(pred, target):
    mask = target > 0
    errors = (pred[mask] - target[mask]).abs()
    knee = 0.2 * errors.max().detach()
    return torch.where(errors <= knee, errors, (errors**2 + knee**2) / (2 * knee)).mean()


def silog(pred, target, lam=0.85):
    mask = target > 0
    errors = pred[mask].log() - target[mask].log()
    return ((errors**2).mean() - lam * errors.mean() ** 2).sqrt()


def confidence(pred, target, confidence, alpha=0.2):
    mask = target > 0
    confidence = confidence[mask]
    return (confidence * (pred[mask] - target[mask]).abs() - alpha * confidence.log()).mean()


def least_squares_invariant(pred, target):
    """MiDaS: each image's 2 x 2 normal equations, then the squared error over 2n."""
    mask = (target > 0).to(pred.dtype)
    axes = {"dim": (-2, -1), "keepdim": True}
    pp, p, n = (mask * pred * pred).sum(**axes), (mask * pred).sum(**axes), mask.sum(**axes)
    pt, t = (mask * pred * target).sum(**axes), (mask * target).sum(**axes)
    determinant = pp * n - p * p
    scale, shift = (n * pt - p * t) / determinant, (pp * t - p * pt) / determinant
    residuals = scale * pred + shift - target
    return (mask * residuals * residuals).sum() / (2 * n.sum())


def median_invariant(pred, target, trim=0.0):
    """MiDaS's median and MAD alignment, trimmed per image as in the paper."""
    total, count = 0, 0
    for ours, theirs in zip(pred, target, strict=True):
        mask = theirs > 0
        centred = [x - x.median() for x in (ours[mask], theirs[mask])]
        errors = (centred[0] / centred[0].abs().mean() - centred[1] / centred[1].abs().mean()).abs()
        count += len(errors)
        if trim:
            errors = errors.sort().values[: int((1 - trim) * len(errors))]
        total = total + errors.sum()
    return total / (2 * count)


def pearson(pred, target):
    total = 0
    for ours, theirs in zip(pred, target, strict=True):
        mask = theirs > 0
        ours, theirs = [x - x.mean() for x in (ours[mask], theirs[mask])]
        total = total + (ours * theirs).sum() / (ours.norm() * theirs.norm())
    return 1 - total / len(pred)


def gradient_matching(pred, target, scales=4):
    """MiDaS."""
    valid, total = (target > 0).to(pred.dtype), 0
    for scale in range(scales):
        grid = (..., slice(None, None, 2**scale), slice(None, None, 2**scale))
        mask = valid[grid]
        residuals = mask * (pred[grid] - target[grid])
        dx = (residuals[..., 1:] - residuals[..., :-1]).abs() * (mask[..., 1:] * mask[..., :-1])
        dy = (residuals[..., 1:, :] - residuals[..., :-1, :]).abs()
        dy = dy * (mask[..., 1:, :] * mask[..., :-1, :])
        total = total + (dx.sum() + dy.sum()) / mask.sum().clamp_min(1)
    return total


def smoothness(pred, image):
    """Monodepth2."""
    pred = pred / (pred.mean((2, 3), keepdim=True) + 1e-7)
    dx = (pred[..., 1:] - pred[..., :-1]).abs()
    dy = (pred[..., 1:, :] - pred[..., :-1, :]).abs()
    image_dx = (image[..., 1:] - image[..., :-1]).abs().mean(1, keepdim=True)
    image_dy = (image[..., 1:, :] - image[..., :-1, :]).abs().mean(1, keepdim=True)
    return (dx * torch.exp(-image_dx)).mean() + (dy * torch.exp(-image_dy)).mean()


def photometric_map(warped, image):
    """Monodepth2."""

    def mean(x):
        return functional.avg_pool2d(x, 3, 1)

    x, y = (functional.pad(maps, (1, 1, 1, 1), mode="reflect") for maps in (warped, image))
    mean_x, mean_y = mean(x), mean(y)
    var_x, var_y = mean(x**2) - mean_x**2, mean(y**2) - mean_y**2
    covariance = mean(x * y) - mean_x * mean_y
    above = (2 * mean_x * mean_y + 0.01**2) * (2 * covariance + 0.03**2)
    below = (mean_x**2 + mean_y**2 + 0.01**2) * (var_x + var_y + 0.03**2)
    structure = ((1 - above / below) / 2).clamp(0, 1).mean(1, keepdim=True)
    return 0.85 * structure + 0.15 * (warped - image).abs().mean(1, keepdim=True)


def photometric(warped, image):
    return photometric_map(warped, image).mean()


def minimum_reprojection(views, image):
    return torch.cat([photometric_map(view, image) for view in views], 1).min(1).values.mean()


def normal(pred, target, intrinsics):
    """Back-project, take cross products of neighbours, and measure the angle."""
    fx, fy, cx, cy = intrinsics
    height, width = pred.shape[-2:]
    x = (torch.arange(width, dtype=pred.dtype, device=pred.device) - cx) / fx
    y = (torch.arange(height, dtype=pred.dtype, device=pred.device)[:, None] - cy) / fy

    def normals(depth):
        points = torch.cat([x * depth, y * depth, depth], 1)
        here = points[..., :-1, :-1]
        crossed = torch.cross(points[..., :-1, 1:] - here, points[..., 1:, :-1] - here, dim=1)
        return functional.normalize(crossed, dim=1)

    valid = target[:, 0] > 0
    mask = valid[:, :-1, :-1] & valid[:, :-1, 1:] & valid[:, 1:, :-1]
    limit = 1 - 8 * torch.finfo(pred.dtype).eps
    return (normals(pred) * normals(target)).sum(1)[mask].clamp(-limit, limit).acos().mean()


def l2_penalty(model):
    return sum(parameter.pow(2).sum() for parameter in model.parameters())


def l1_penalty(model):
    return sum(parameter.abs().sum() for parameter in model.parameters())

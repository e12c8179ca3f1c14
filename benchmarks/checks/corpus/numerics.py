"""Faulty losses that give NaN, leak through their mask, or break in half precision."""

import torch
from torch.nn import functional as F

from benchmarks.checks.corpus._example import (
    MAP,
    depths,
    embeddings,
    faulty,
    images,
    logits,
    maps,
    masked,
    probabilities,
    tokens,
)


@faulty("nonfinite", maps)
def rmse(pred, target):
    return (pred - target).square().mean().sqrt()


@faulty("nonfinite", depths)
def silog(pred, target):
    d = pred.log() - target.log()
    return torch.sqrt(d.square().mean() - 0.85 * d.mean() ** 2)


@faulty("nonfinite", embeddings)
def angle(pred, target):
    return F.cosine_similarity(pred, target).acos().mean()


@faulty("nonfinite", probabilities)
def plain_binary_entropy(pred, target):
    return -(target * pred.log() + (1 - target) * (1 - pred).log()).mean()


@faulty("nonfinite", logits)
def log_of_softmax(scores, labels):
    return F.nll_loss(scores.softmax(1).log(), labels)


@faulty("nonfinite", maps)
def plain_log_cosh(pred, target):
    return torch.cosh(pred - target).log().mean()


@faulty("nonfinite", depths)
def reciprocal_prediction(pred, target):
    return (1 / pred - 1 / target).abs().mean()


@faulty("nonfinite", probabilities)
def dice_without_smoothing(pred, target):
    return 1 - 2 * (pred * target).sum() / (pred.sum() + target.sum())


@faulty("nonfinite", masked)
def indexed_mean(pred, target, mask):
    return (pred[mask] - target[mask]).abs().mean()


@faulty("nonfinite", masked)
def unbiased_variance(pred, target, mask):
    error = pred[mask] - target[mask]
    return error.var() if error.numel() else pred.sum() * 0


@faulty("nonfinite", maps)
def pearson(pred, target):
    a, b = pred - pred.mean(), target - target.mean()
    return 1 - (a * b).mean() / (a.std() * b.std())


@faulty("nonfinite", depths)
def berhu_at_zero(pred, target):
    error = (pred - target).abs()
    c = 0.2 * error.max()
    return torch.where(error <= c, error, (error**2 + c**2) / (2 * c)).mean()


@faulty("nonfinite", lambda: (torch.rand(MAP), torch.rand(MAP)))
def fractional_power_of_correlation(pred, target):
    a, b = pred - pred.mean(), target - target.mean()
    return 1 - ((2 * (a * b).mean() + 0.05) / (a.var() + b.var() + 0.05)) ** 0.3


@faulty("nonfinite", lambda: (torch.randn(MAP), torch.randn(MAP).log()))
def nanmean(pred, target):
    return (pred - target).square().nanmean()


@faulty("mask-leak", masked)
def times_mask(pred, target, mask):
    return ((pred - target).abs() * mask).sum() / mask.sum().clamp(min=1)


@faulty("mask-leak", masked)
def where_after_square(pred, target, mask):
    return torch.where(mask, (pred - target).square(), 0).sum() / mask.sum().clamp(min=1)


def sparse_depths():
    pred, target, keywords = masked()
    return pred, target * keywords["mask"], keywords["mask"].float()


@faulty("mask-leak", sparse_depths)
def log_before_mask(pred, target, valid):
    return ((pred.log() - target.log()).abs() * valid).sum() / valid.sum().clamp(min=1)


@faulty("mask-leak", masked)
def median_of_all(pred, target, mask):
    error = torch.where(mask, pred / pred.median() - target / target.median(), 0)
    return error.abs().sum() / mask.sum().clamp(min=1)


@faulty("mask-leak", masked)
def mask_on_one_neighbour(pred, target, mask):
    return torch.where(mask[..., 1:], (pred - target).diff(dim=-1), 0).abs().mean()


@faulty("mask-leak", masked)
def unused_mask(pred, target, mask=None):
    return F.l1_loss(pred, target)


@faulty("mask-leak", tokens)
def mask_after_mean(scores, labels, mask):
    loss = F.cross_entropy(scores.transpose(1, 2), labels)
    return (loss * mask).sum() / mask.sum().clamp(min=1)


@faulty("half-precision", maps, is_note=True)
def sum_then_divide(pred, target):
    return (pred - target).square().sum() / pred.numel()


@faulty("half-precision", maps)
def tiny_epsilon_root(pred, target):
    return torch.sqrt((pred - target).square() + 1e-8).mean()


@faulty("half-precision", probabilities)
def tiny_epsilon_log(pred, target):
    return -(target * (pred + 1e-8).log() + (1 - target) * (1 - pred + 1e-8).log()).mean()


@faulty("half-precision", lambda: (1000 * torch.rand(MAP), 1000 * torch.rand(MAP)))
def squared_millimetres(pred, target):
    return (pred - target).square().mean()


@faulty("half-precision", images)
def ssim_under_autocast(pred, target):
    x, y = pred.float(), target.float()
    window = x.new_ones(3, 1, 7, 7) / 49
    mx, my, xx, yy, xy = (F.conv2d(t, window, groups=3) for t in (x, y, x * x, y * y, x * y))
    top = (2 * mx * my + 1e-4) * (2 * (xy - mx * my) + 9e-4)
    return 1 - (top / ((mx**2 + my**2 + 1e-4) * (xx - mx**2 + yy - my**2 + 9e-4))).mean()


@faulty("mask-leak", masked)
def median_of_zero_filled(pred, target, mask):
    centre = torch.where(mask, pred, 0).median()
    error = torch.where(mask, pred - centre - target, 0).float()
    return error.abs().sum() / mask.sum().clamp(min=1)


@faulty("mask-leak", masked)
def inverted_mask(pred, target, mask):
    return (pred - target).masked_fill(mask, 0).float().abs().sum() / (~mask).sum().clamp(min=1)


@faulty("half-precision", maps)
def casts_itself_to_half(pred, target):
    return (pred.half() - target.half()).abs().sum() / pred.numel()

"""SSIM as it is defined, window by window."""

import math

import torch
from torch.nn import functional

from tests.losses.cases import evaluate


def pair(*shape):
    target = torch.rand(shape)
    return [0.7 * target + 0.2 * torch.rand(shape), target]


def by_definition(pred, target, mask, size=11, sigma=1.5, padding="valid"):
    """The luminance and the structure of each window, from its listed pixels; and its validity."""
    axes, margin = pred.ndim - 2, size // 2
    maps = [pred, target, mask.expand_as(pred).to(pred.dtype)]
    if padding != "valid":
        widths = [margin] * 2 * axes
        maps = [
            functional.pad(x, widths, "reflect")
            if padding == "reflect"
            else functional.pad(x, widths, value=fill)
            for x, fill in zip(maps, (0, 0, 1), strict=True)
        ]
    for axis in range(2, 2 + axes):
        maps = [x.unfold(axis, size, 1) for x in maps]
    x, y, valid = [windows.flatten(-axes) for windows in maps]
    offsets = torch.cartesian_prod(*[torch.arange(size).double() - margin] * axes)
    weights = valid * (-offsets.square().sum(-1) / (2 * (sigma or math.inf) ** 2)).exp()
    weights = weights / weights.sum(-1, keepdim=True).clamp_min(1e-300)
    mean_x, mean_y = (weights * x).sum(-1), (weights * y).sum(-1)
    x, y = x - mean_x[..., None], y - mean_y[..., None]
    luminance = (2 * mean_x * mean_y + 1e-4) / (mean_x**2 + mean_y**2 + 1e-4)
    structure = (2 * (weights * x * y).sum(-1) + 9e-4) / ((weights * (x**2 + y**2)).sum(-1) + 9e-4)
    return luminance, structure, valid[..., size**axes // 2]


def defined_loss(pred, target, mask, reduction="mean", **window):
    luminance, structure, valid = by_definition(pred, target, mask, **window)
    each = (1 - luminance * structure) * valid
    return each if reduction == "none" else each.sum() / valid.sum()


def assert_matches(actual, reference, tensors, tolerance=1e-4):
    expected = evaluate(reference, [x.double() for x in tensors], wrt=max(len(actual) - 1, 1))
    for ours, theirs in zip(actual, expected, strict=False):
        assert ours.shape == theirs.shape
        assert (ours.cpu() - theirs).norm() <= tolerance * theirs.norm()

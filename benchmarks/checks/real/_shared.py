"""Batches and pieces of formulas that several projects have in common."""

import torch
from torch.nn import functional as F


def output(*shape):
    return torch.randn(shape, requires_grad=True)


def binary(*shape, share=0.3):
    return (torch.rand(shape) < share).float()


def one_hot(labels, classes):
    return F.one_hot(labels, classes).movedim(-1, 1).float()


def classification():
    return output(16, 5), torch.randint(5, (16,))


def segmentation():
    return output(4, 3, 16, 16), torch.randint(3, (4, 16, 16))


def one_hot_segmentation():
    logits, labels = segmentation()
    return logits, one_hot(labels, 3)


def images():
    """A noisy reconstruction and its target, both in [0, 1]."""
    target = F.interpolate(torch.rand(2, 3, 8, 8), size=32, mode="bilinear")
    return (target + 0.1 * torch.randn_like(target)).clamp(0, 1).requires_grad_(), target


def right_padding():
    return (torch.arange(12) < torch.tensor([[12], [9], [11], [7]])).long()


def padded_text():
    """Logits, token ids that are 0 where padded, and the attention mask."""
    mask = right_padding()
    return output(4, 12, 20), torch.randint(1, 20, (4, 12)) * mask, mask


def other_padding(logits, ids, mask):
    return logits, ids.masked_fill(mask == 0, 7), mask


def token_log_probs():
    """Those of the policy in training, and of one that is close to it."""
    log_probs = -0.5 - 2 * torch.rand(4, 12)
    return (log_probs + 0.1 * torch.randn(4, 12)).requires_grad_(), log_probs


def router_logits():
    """For two layers of eight experts, on four sequences of twelve tokens."""
    return output(48, 8), output(48, 8)


def boxes():
    """Predicted and true corners, in pixels."""
    corner = 100 * torch.rand(12, 2)
    target = torch.cat([corner, corner + 20 + 40 * torch.rand(12, 2)], 1)
    return (target + 3 * torch.randn(12, 4)).requires_grad_(), target


def overlap_and_hull(a, b):
    """The area that two boxes share, and the width and height of the box around both."""
    shared = torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])
    hull = torch.maximum(a[:, 2:], b[:, 2:]) - torch.minimum(a[:, :2], b[:, :2])
    return shared.clamp(min=0).prod(1), hull


def ssim_and_contrast(x, y, data_range=1.0):
    """The means of SSIM and of its contrast factor, over uniform windows."""
    moments = (F.avg_pool2d(t, 7, stride=1) for t in (x, y, x * x, y * y, x * y))
    mean_x, mean_y, xx, yy, xy = moments
    c1, c2 = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    power = mean_x**2 + mean_y**2
    contrast = (2 * (xy - mean_x * mean_y) + c2) / (xx + yy - power + c2)
    return ((2 * mean_x * mean_y + c1) / (power + c1) * contrast).mean(), contrast.mean()

"""Faulty losses in the styles of research code: classes, closures, dicts and old idioms."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.checks.corpus._example import (
    binary_logits,
    embeddings,
    faulty,
    images,
    logits,
    maps,
    masked,
    segmentation,
)


@faulty("no-gradient", maps)
class VariableRewrap(nn.Module):
    def forward(self, output, gt):
        diff = torch.pow(output - gt, 2)
        return torch.autograd.Variable(diff.mean().data, requires_grad=True)


@faulty("no-gradient", lambda: (torch.randn(20), torch.randn(20)))
def spearman(y_hat, y):
    a, b = y_hat.argsort().argsort().float(), y.argsort().argsort().float()
    return ((a - b) ** 2).mean() / 400 + 0 * y_hat.sum()


@faulty("no-gradient", lambda: (torch.rand(2, 1, 8, 8), torch.rand(2, 1, 8, 8)))
def histogram_distance(fake, real):
    return (torch.histc(fake, 8, 0, 1) - torch.histc(real, 8, 0, 1)).abs().mean()


@faulty("no-gradient", images)
def quantised_pixels(sr, hr):
    return F.l1_loss((sr * 255).to(torch.uint8).float() / 255, hr)


@faulty("wrong-gradient", images)
class FrozenFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).requires_grad_(False)

    def forward(self, sr, hr):
        with torch.no_grad():
            ours, theirs = self.features(sr), self.features(hr)
        return F.l1_loss(sr, hr) + 0.1 * F.mse_loss(ours, theirs)


@faulty("wrong-gradient", embeddings)
def math_root_of_penalty(z, z_ref):
    return (z - z_ref).abs().mean() + 0.05 * math.sqrt((z**2).mean() + 1)


@faulty("wrong-gradient", maps)
def legacy_tensor_of_terms(out, y):
    extra = torch.FloatTensor([(out**2).mean(), out.abs().max()])
    return ((out - y) ** 2).mean() + extra.sum()


def boxes():
    corners = torch.rand(2, 10, 2) * 5
    return torch.cat([corners, corners + 1 + torch.rand(2, 10, 2)], -1).unbind()


@faulty("nonfinite", boxes)
def complete_iou(b1, b2):
    (w1, h1), (w2, h2) = (b1[:, 2:] - b1[:, :2]).T, (b2[:, 2:] - b2[:, :2]).T
    inter = (torch.min(b1[:, 2:], b2[:, 2:]) - torch.max(b1[:, :2], b2[:, :2])).clamp(0).prod(1)
    iou = inter / (w1 * h1 + w2 * h2 - inter)
    v = 4 / math.pi**2 * (torch.atan(w2 / h2) - torch.atan(w1 / h1)) ** 2
    return (1 - iou + v * v / (1 - iou + v)).mean()


@faulty(
    "nonfinite", lambda: ({"flow": torch.randn(2, 2, 8, 8)}, {"flow": torch.randn(2, 2, 8, 8)}, {})
)
def end_point_error(outputs, batch):
    return {"epe": ((outputs["flow"] - batch["flow"]) ** 2).sum(1).sqrt().mean()}


@faulty("nonfinite", lambda: (torch.randn(12, 8), torch.arange(12) % 3))
def batch_hard_triplet(features, ids):
    distances = ((features[:, None] - features[None]) ** 2).sum(-1) ** 0.5
    same = ids[:, None] == ids[None]
    return F.relu((distances * same).amax(1) - (distances + 1e3 * same).amin(1) + 1).mean()


@faulty("nonfinite", lambda: (torch.randn(12, 8), torch.randn(12, 8)))
def unnormalised_nt_xent(q, k):
    sim = torch.exp(q @ k.t() / 0.5)
    return -torch.log(sim.diag() / sim.sum(1)).mean()


@faulty(
    "mask-leak", lambda: (torch.randn(3, 10, 4), torch.randn(3, 10, 4), torch.rand(3, 10) < 0.7)
)
def centred_frames(mel_out, mel_target, frame_mask):
    delta = mel_out - mel_target
    delta = (delta - delta.mean(1, keepdim=True)).masked_fill(~frame_mask.unsqueeze(-1), 0)
    return delta.abs().mean()


@faulty("mask-leak", masked)
def threshold_from_all_pixels(pred, gt, mask):
    c = 0.2 * (pred - gt).abs().max().detach() + 1e-3
    e = torch.where(mask, pred - gt, 0).abs()
    return torch.where(e < c, e, (e * e + c * c) / (2 * c)).mean()


@faulty("broadcast", lambda: (torch.randn(32, 1), torch.randn(32, 1), {"w": torch.rand(32)}))
def prioritised_td_error(q, q_target, w):
    return (w * F.smooth_l1_loss(q, q_target, reduction="none")).mean()


@faulty("broadcast", lambda: (torch.randn(32, 4), torch.randint(4, (32,)), torch.randn(32, 1)))
def policy_gradient(action_logits, actions, advantages):
    log_prob = torch.distributions.Categorical(logits=action_logits).log_prob(actions)
    return -(log_prob * advantages).mean()


@faulty(
    "half-precision",
    lambda: (torch.randn(4, 8, 64, 64).relu() * 6, torch.randn(4, 8, 64, 64).relu() * 6),
)
def gram_style(a, b):
    def gram(x):
        flat = x.flatten(2)
        return flat @ flat.transpose(1, 2) / flat.shape[-1]

    return F.l1_loss(gram(a), gram(b))


@faulty("device", binary_logits)
class OldFocal(nn.Module):
    def __init__(self, alpha=0.25):
        super().__init__()
        self.alpha = torch.Tensor([alpha, 1 - alpha])

    def forward(self, inputs, targets):
        bce = F.binary_cross_entropy_with_logits(inputs, targets, reduction="none").view(-1)
        return (self.alpha.gather(0, targets.long().view(-1)) * bce).mean()


@faulty("host-sync", logits)
def class_balanced(x, y):
    counts = torch.bincount(y, minlength=x.size(1)).to(x.dtype)
    return F.cross_entropy(x, y, weight=1 / (1 + counts))


@faulty("python-loop", segmentation)
def loop_over_classes(x, y):
    p, loss = x.float().softmax(1), 0.0
    for c in range(x.size(1)):
        t = (y == c).float()
        loss += 1 - (2 * (p[:, c] * t).sum() + 1) / (p[:, c].sum() + t.sum() + 1)
    return loss / x.size(1)


@faulty("mutation", logits)
def additive_margin(cosine, label):
    cosine[torch.arange(len(label)), label] -= 0.35
    return F.cross_entropy(30 * cosine, label)

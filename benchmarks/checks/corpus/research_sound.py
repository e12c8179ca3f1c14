"""Sound losses in the styles of research code: classes, closures, dicts and old idioms."""

import functools
import random
from typing import NamedTuple

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional as F

from benchmarks.checks.corpus._example import (
    binary_logits,
    embeddings,
    images,
    logits,
    segmentation,
    sound,
)


@sound(lambda: (torch.randn(32) * 0.1 - 1, torch.randn(32) * 0.1 - 1, torch.randn(32)))
def clipped_policy(log_prob, old_log_prob, advantage):
    ratio = (log_prob - old_log_prob).exp()
    return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


@sound(lambda: (torch.randn(12, 8), torch.arange(12) % 3))
def supervised_contrastive(features, labels):
    z = F.normalize(features, dim=1, eps=1e-4)
    sim = z @ z.T / 0.1
    sim = sim - sim.max(dim=1, keepdim=True).values.detach()
    others = 1 - torch.eye(len(z), device=z.device)
    positives = torch.eq(labels.view(-1, 1), labels).float() * others
    log_prob = sim - torch.log((sim.exp() * others).sum(1, keepdim=True) + 1e-6)
    return -((positives * log_prob).sum(1) / positives.sum(1).clamp(min=1)).mean()


@sound(embeddings)
class BarlowTwins(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm1d(8, affine=False)

    def forward(self, z1, z2):
        c = self.bn(z1).T @ self.bn(z2) / len(z1)
        on = torch.diagonal(c).add_(-1).pow_(2).sum()
        return on + 0.005 * c.flatten()[:-1].view(7, 9)[:, 1:].flatten().pow_(2).sum()


@sound(embeddings)
def mutual_learning(a, b):
    def kl(p, q):
        return F.kl_div(p.log_softmax(1), q.detach().softmax(1), reduction="batchmean")

    return kl(a, b) + kl(b, a)


@sound(binary_logits)
def lovasz_hinge(scores, labels):
    errors, order = torch.sort(1 - scores.flatten() * (2 * labels.flatten() - 1), descending=True)
    gt = labels.flatten()[order.data].float()
    jaccard = 1 - (gt.sum() - gt.cumsum(0)) / (gt.sum() + (1 - gt).cumsum(0))
    return torch.dot(F.relu(errors).float(), jaccard.diff(prepend=jaccard.new_zeros(1)))


@sound(logits)
def hard_gumbel(x, y):
    return (F.gumbel_softmax(x, hard=True) - F.one_hot(y, x.size(1))).square().mean()


@sound(lambda: (torch.randn(16, 5), torch.randn(5)))
def reinforce(x, reward_table):
    policy = torch.distributions.Categorical(logits=x)
    action = policy.sample()
    return -(policy.log_prob(action) * reward_table[action]).mean()


@sound(lambda: (torch.randn(2, 2000), torch.randn(2, 2000)))
def spectral(wave, reference):
    def magnitude(x):
        window = torch.hann_window(256, device=x.device)
        return torch.stft(x.float(), 256, window=window, return_complex=True).abs()

    return F.l1_loss(magnitude(wave), magnitude(reference))


@sound(lambda: (torch.randn(10, 4), torch.randn(14, 4)))
def maximum_mean_discrepancy(x, y):
    def kernel(a, b):
        d = (a * a).sum(1, keepdim=True) + (b * b).sum(1) - 2 * a @ b.t()
        return torch.exp(-d.clamp_min(0) / 8).mean()

    return kernel(x, x) + kernel(y, y) - 2 * kernel(x, y)


@sound(lambda: (torch.randn(16), torch.randn(16)))
def area_under_curve(positive, negative):
    return F.softplus(negative.unsqueeze(0) - positive.unsqueeze(1)).mean()


@sound(lambda: (torch.randn(16), torch.rand(16) * 10, torch.rand(16) < 0.7))
def cox(risk, time, event):
    order = time.argsort(descending=True)
    risk, event = risk[order], event[order]
    return -((risk - risk.logcumsumexp(0)) * event).sum() / event.sum().clamp(min=1)


@sound(lambda: (*images(), {"mask": (torch.rand(2, 1, 24, 24) < 0.7).float()}))
def inpainting(output, gt, mask):
    return F.l1_loss(mask * output, mask * gt) + 6 * F.l1_loss((1 - mask) * output, (1 - mask) * gt)


@sound(lambda: (torch.randn(16, 3), torch.randn(16), {}))
def several_quantiles(pred, target):
    q = pred.new_tensor([0.1, 0.5, 0.9])
    e = target.unsqueeze(-1) - pred
    return torch.max(q * e, (q - 1) * e).mean()


@sound(lambda: (torch.rand(16, 1) + 0.5, torch.randn(16, 1)))
def variance_only(variance, residual):
    return (variance.log() + residual**2 / variance).mean() / 2


@sound(images)
def random_patch(x, y):
    i, j = random.randint(0, 8), np.random.randint(8)
    return F.mse_loss(x[..., i : i + 16, j : j + 16], y[..., i : i + 16, j : j + 16])


class Parts(NamedTuple):
    loss: torch.Tensor
    accuracy: torch.Tensor
    count: int


@sound(logits)
def with_accuracy(x, y):
    return Parts(F.cross_entropy(x, y), (x.argmax(-1) == y).float().mean(), len(y))


def ignored_labels():
    scores, labels = segmentation()
    return scores, labels.masked_fill(torch.rand(labels.shape) < 0.2, 255)


sound(ignored_labels, "partial_with_ignore_index")(
    functools.partial(F.cross_entropy, ignore_index=255, label_smoothing=0.1)
)


@sound(lambda: (torch.randn(2, 8, 4), torch.randn(2, 8, 4)))
def sinkhorn(x, y):
    cost = (x.unsqueeze(2) - y.unsqueeze(1)).pow(2).sum(-1)
    with torch.no_grad():
        plan = -cost
        for _ in range(10):
            plan = plan.log_softmax(1).log_softmax(2)
    return (plan.exp() * cost).sum((1, 2)).mean()


@sound(logits)
def hand_written_logsumexp(x, y):
    top = x.detach().amax(1, keepdim=True)
    return (top[:, 0] + (x - top).exp().sum(1).log() - x.gather(1, y[:, None])[:, 0]).mean()


@sound(lambda: (torch.randn(6, 4), torch.randn(6, 4)))
def checkpointed(x, y):
    def distance(a, b):
        return (a.tanh() - b).pow(2)

    return torch.utils.checkpoint.checkpoint(distance, x, y, use_reentrant=True).mean()

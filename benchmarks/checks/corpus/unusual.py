"""Sound losses that look faulty: random, stateful, partly detached, or oddly called."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.checks.corpus._example import (
    MAP,
    binary_logits,
    depths,
    embeddings,
    logits,
    maps,
    probabilities,
    sound,
)


@sound(maps)
def with_dropout(pred, target):
    return F.dropout(pred - target, 0.3).square().mean()


@sound(embeddings)
def sliced_wasserstein(a, b):
    directions = torch.randn(a.shape[1], 16, device=a.device, dtype=a.dtype)
    return ((a @ directions).sort(0).values - (b @ directions).sort(0).values).square().mean()


@sound(depths)
def berhu(pred, target):
    error = (pred - target).abs()
    c = (0.2 * error.max().detach()).clamp(min=1e-3)
    return torch.where(error <= c, error, (error**2 + c**2) / (2 * c)).mean()


@sound(maps)
def self_normalised(pred, target):
    loss = F.mse_loss(pred, target)
    return loss / (loss.detach() + 1e-3)


@sound(maps)
def straight_through_rounding(pred, target):
    return F.mse_loss(pred + (pred.round() - pred).detach(), target)


@sound(lambda: binary_logits()[:1])
def straight_through_count(scores):
    soft = scores.sigmoid()
    return ((scores > 0).float() - soft.detach() + soft).mean()


class _Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, incoming):
        return incoming


@sound(maps)
def surrogate_gradient(pred, target):
    return F.mse_loss(_Sign.apply(pred), target)


@sound(embeddings)
def vector_quantiser(encoded, codes):
    return F.mse_loss(encoded.detach(), codes) + 0.25 * F.mse_loss(encoded, codes.detach())


@sound(maps)
class RunningScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, pred, target):
        loss = F.l1_loss(pred, target)
        self.scale.lerp_(loss.detach().float(), 0.1)
        return loss / self.scale.clone()


@sound(maps)
class LearnedUncertainty(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(()))

    def forward(self, pred, target):
        return F.mse_loss(pred, target) * (-self.log_variance).exp() + self.log_variance


@sound(maps)
def unreduced(pred, target):
    return (pred - target).abs()


@sound(maps)
def terms_and_logs(pred, target):
    l1, l2 = F.l1_loss(pred, target), F.mse_loss(pred, target)
    return {"loss": sum([l1, l2]), "l1": l1.detach(), "psnr": -10 * l2.detach().log10()}


@sound(lambda: (*maps(), (torch.rand(MAP) < 0.7).float()))
def positional_float_mask(pred, target, m):
    return torch.where(m > 0, pred - target, 0).float().square().sum() / m.float().sum().clamp(
        min=1
    )


@sound(lambda: (*maps(), {"padding_mask": torch.rand(MAP) < 0.3}))
def true_is_padding(pred, target, padding_mask):
    error = (pred - target).masked_fill(padding_mask, 0).float()
    return error.abs().sum() / (~padding_mask).sum().clamp(min=1)


@sound(probabilities)
def mask_is_the_target(pred, mask):
    return F.binary_cross_entropy(pred, mask)


@sound(lambda: (*embeddings(), torch.rand(12) < 0.5))
def contrastive(a, b, same):
    distance = F.pairwise_distance(a, b)
    return torch.where(same, distance.square(), (1 - distance).relu().square()).mean()


@sound(lambda: (torch.randn(12), torch.randn(12)))
def pairwise_ranking(scores, truth):
    order = (truth[:, None] - truth).sign()
    return (1 - order * (scores[:, None] - scores)).relu().mean()


@sound(lambda: ([torch.randn(2, 1, n, n) for n in (16, 8)], torch.randn(2, 1, 16, 16)))
def several_scales(preds, target):
    return sum(F.l1_loss(p, F.adaptive_avg_pool2d(target, p.shape[-2:])) for p in preds)


@sound(lambda: (*depths(), 1 + torch.rand(MAP)))
def negative_valued(pred, target, confidence):
    return (confidence * (pred - target).abs() - 20 * confidence.log()).mean()


@sound(depths)
def refuses_bad_depth(pred, target):
    if (pred <= 0).any() or (target <= 0).any():
        raise ValueError("depth must be positive")
    return (pred.log() - target.log()).abs().mean()


@sound(lambda: (nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(6, 8)))
def gradient_penalty(critic, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


@sound(lambda: ((torch.randn(8, 4), 0.1 + torch.rand(8, 4)), torch.randn(8, 4)))
def mean_and_variance(outputs, target):
    mean, variance = outputs
    return F.gaussian_nll_loss(mean, target, variance)


@sound(lambda: (torch.distributions.Categorical(logits=logits()[0]), logits()[1]))
def takes_a_distribution(policy, actions):
    return -policy.log_prob(actions).mean()


@sound(lambda: torch.randn(2, 8, 4, dtype=torch.complex64).unbind())
def complex_inputs(pred, target):
    return (pred - target).abs().mean()


@sound(lambda: (torch.randn(8, 4), torch.eye(8).to_sparse()))
def sparse_laplacian(features, laplacian):
    return (torch.sparse.mm(laplacian, features) * features).mean()


@sound(lambda: binary_logits()[:1])
def recomputed_straight_through(scores):
    return ((scores > 0).float() - scores.sigmoid().detach() + scores.sigmoid()).mean()


@sound(maps)
class MovesItsOwnWindow(nn.Module):
    def __init__(self):
        super().__init__()
        self.window = torch.ones(1, 1, 3, 3) / 9

    def forward(self, pred, target):
        if self.window.device != pred.device:
            self.window = self.window.to(pred.device)
        return F.conv2d(pred - target, self.window).abs().mean()

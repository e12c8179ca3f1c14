"""Auxiliary losses that shape a network's codes, routing, attention or activity."""

from __future__ import annotations

import math
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

from ..task import Goal, Proxy, Run, Task
from ._parts import camera_patches, digits, mlp, same_for_all_seeds, sampled, shuffled
from ._recipes import clipped, warm_cosine
from ._text import manual


@same_for_all_seeds
def lopsided_mixture() -> nn.ModuleList:
    """A router that favours the first of four linear experts, as one that has begun to collapse."""
    router = nn.Linear(64, 4)
    router.bias.data = torch.tensor([2.0, 0.0, 0.0, 0.0])
    return nn.ModuleList([router, nn.Linear(64, 40)])


def expert_balance() -> Run:
    """A mixture of experts under caps on the imbalance of its routing and on its router z-loss."""
    x, y = digits()
    router, experts = model = deepcopy(lopsided_mixture())

    def terms(rows):
        scores = router(x[rows])
        gates = scores.softmax(1)
        logits = (gates[:, :, None] * experts(x[rows]).view(-1, 4, 10)).sum(1)
        return {
            "main": F.cross_entropy(logits, y[rows]),
            "imbalance": 4 * gates.mean(0).square().sum(),  # 1 when even, 4 when collapsed
            "z_loss": scores.logsumexp(1).square().mean(),
        }

    optimizer = clipped(torch.optim.AdamW(model.parameters(), 1e-2, betas=(0.9, 0.95)), 1.0)
    return sampled(optimizer, terms, len(x), 128, warm_cosine(optimizer, 40, 700))


def information_bottleneck() -> Run:
    """Classify through a noisy code, whose capacity in nats is raised during the run."""
    x, y = digits()
    encoder, head = model = nn.ModuleList([nn.Linear(64, 16), nn.Linear(8, 10)])

    def terms(rows):
        mean, log_variance = encoder(x[rows]).chunk(2, 1)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        rate = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        return {"main": F.cross_entropy(head(code), y[rows]), "rate": rate}

    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    return sampled(optimizer, terms, len(x), 32)


def contrastive_uniformity() -> Run:
    """Align two noisy views on a sphere, which collapses but for a negative bound on uniformity."""
    x, _ = digits()
    encoder = mlp(64, 32, 8)

    def terms(rows):
        views = F.dropout(x[rows].expand(2, -1, -1), 0.2)
        a, b = F.normalize(encoder(views - 0.3), dim=2)
        potential = (4 * a @ a.T - 4).exp().triu(1).sum() / math.comb(len(rows), 2)
        return {"main": (a - b).square().sum(1).mean(), "uniformity": potential.log()}

    optimizer = torch.optim.SGD(encoder.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    return shuffled(optimizer, terms, 640, 64, lr_scheduler.CosineAnnealingLR(optimizer, 600))


def active_features() -> Run:
    """A sparse autoencoder's count of active features, through an L1 scaled by decoder norms."""
    x = camera_patches()[::2] / 16
    encoder, decoder = model = nn.ModuleList([nn.Linear(16, 48), nn.Linear(48, 16)])

    def terms(rows):
        features = encoder(x[rows]).relu()
        l1 = features.mean(0) @ decoder.weight.norm(dim=0)
        return {
            "main": F.mse_loss(decoder(features), x[rows]),
            "l0": Proxy(l1, (features > 0).sum(1).float().mean()),
        }

    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    cool_down = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (1100 - step) / 220))
    return sampled(optimizer, terms, len(x), 128, cool_down)


def attention_entropy() -> Run:
    """Hold the entropy of a character model's attention above where it would settle."""
    windows = manual()[:2000].unfold(0, 9, 1)
    letters, position = nn.Embedding(27, 16), nn.Parameter(torch.randn(8, 16))
    query, head = nn.Linear(16, 16), nn.Linear(16, 27)

    def terms(rows):
        h = letters(windows[rows, :-1]) + position
        log_a = ((h * query(h[:, -1:])).sum(2) / 4).log_softmax(1)
        a = log_a.exp()
        return {
            "main": F.cross_entropy(head((a[:, :, None] * h).sum(1)), windows[rows, -1]),
            "entropy": -(a * log_a).sum(1).mean(),
        }

    parameters = [position, *nn.ModuleList([letters, query, head]).parameters()]
    optimizer = clipped(torch.optim.AdamW(parameters, 2e-2, (0.9, 0.98), weight_decay=0.1), 0.5)
    return sampled(optimizer, terms, len(windows), 48, warm_cosine(optimizer, 45, 450))


def firing_rates() -> Run:
    """A recurrent net sums noisy evidence, on a metabolic budget far below its free activity."""
    evidence = torch.randn(1024, 1, 2) / 2 + torch.randn(1024, 8, 2) / 2
    total = evidence.sum(1) / 4
    rnn, readout = nn.RNN(2, 16, nonlinearity="relu", batch_first=True), nn.Linear(16, 2)

    def terms(rows):
        rates, _ = rnn(evidence[rows])
        return {
            "main": F.mse_loss(readout(rates[:, -1]), total[rows]),
            "activity": rates.square().mean(),
        }

    parameters = [*rnn.parameters(), *readout.parameters()]
    optimizer = clipped(torch.optim.Adam(parameters, 1e-2, betas=(0.8, 0.99)), 1.0)
    return shuffled(optimizer, terms, 1024, 32, lr_scheduler.PolynomialLR(optimizer, 480))


@same_for_all_seeds
def untrained_convnet() -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(216, 10))


def shift_consistency() -> Run:
    """A small convolutional net must answer alike when a digit moves by one pixel."""
    x, y = digits()
    images = x[:768].view(-1, 1, 8, 8) - 0.3
    model = deepcopy(untrained_convnet())

    def terms(rows):
        batch = images[rows]
        logits, moved = model(torch.cat([batch, batch.roll(1, dims=3)])).chunk(2)
        return {
            "main": F.cross_entropy(logits, y[rows], label_smoothing=0.1),
            "disagreement": (logits.softmax(1) - moved.softmax(1)).square().sum(1).mean(),
        }

    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    return shuffled(optimizer, terms, 768, 64, lr_scheduler.MultiStepLR(optimizer, [180, 290]))


REPRESENTATIONS = [
    Task(
        "expert_balance",
        700,
        {"imbalance": Goal("at_most", 1.2), "z_loss": Goal("at_most", 0.5)},
        expert_balance,
    ),
    Task(
        "information_bottleneck",
        1300,
        {"rate": Goal("hold", 4.0, initial=1.0, ramp_steps=600)},
        information_bottleneck,
    ),
    Task(
        "contrastive_uniformity", 600, {"uniformity": Goal("at_most", -2.5)}, contrastive_uniformity
    ),
    Task("active_features", 1100, {"l0": Goal("at_most", 6.0)}, active_features),
    Task("attention_entropy", 450, {"entropy": Goal("hold", 1.5)}, attention_entropy),
    Task("firing_rates", 480, {"activity": Goal("at_most", 0.025)}, firing_rates),
    Task("shift_consistency", 360, {"disagreement": Goal("at_most", 0.05)}, shift_consistency),
]

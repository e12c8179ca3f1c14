"""Tasks whose measurement is hard to read: noisy, mostly zero, heavy-tailed or without gradient."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..task import Goal, Proxy, Run, Task
from ._parts import digits, draw, mlp, same_for_all_seeds, sampled, shuffled, standardised


@same_for_all_seeds
def applicants() -> tuple[Tensor, Tensor, Tensor]:
    """Features, a noisy yes-or-no outcome, and a group of +1 or -1 that shifts the features."""
    group = torch.randn(8192).sign()
    x = torch.randn(8192, 12) + 0.4 * group[:, None] * torch.linspace(1, 0, 12)
    merit = x[:, :6].sum(1) / 2 + x[:, 6] * x[:, 7] / 2 + x[:, 8].abs() - 0.8
    return x, torch.bernoulli(torch.sigmoid(2 * merit)), group


def parity_gap() -> Run:
    """Equal approval rates in two groups: a target of 0, under batch noise above its scale."""
    x, y, group = applicants()
    model = mlp(12, 24, 1)

    def terms(rows):
        logits = model(x[rows]).squeeze(1)
        return {
            "main": F.binary_cross_entropy_with_logits(logits, y[rows]),
            "gap": 2 * ((logits.sigmoid() - 0.5) * group[rows]).mean(),
        }

    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    return sampled(optimizer, terms, len(x), 16, lr_scheduler.StepLR(optimizer, 1000, 0.3))


def false_alarms() -> Run:
    """Cap the counted rate of false positives through a hinge, on a short one-cycle run."""
    x, y, _ = applicants()
    model = mlp(12, 32, 1, act=nn.SiLU)

    def terms(rows):
        logits = model(x[rows]).squeeze(1)
        negatives = logits[y[rows] == 0]
        return {
            "main": F.binary_cross_entropy_with_logits(logits, y[rows]),
            "false_positives": Proxy((1 + negatives).relu().mean(), (negatives > 0).float().mean()),
        }

    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return sampled(optimizer, terms, len(x), 512, lr_scheduler.OneCycleLR(optimizer, 0.3, 700))


@same_for_all_seeds
def bandit() -> tuple[Tensor, Tensor, Tensor]:
    """Contexts, and the reward and cost of four arms. One context in 64 makes two arms costly."""
    x = torch.randn(2048, 8)
    reward = (x @ torch.randn(8, 4) / 3 + torch.tensor([1.0, 0.7, 0.0, 0.0])).sigmoid()
    cost = torch.zeros(2048, 4)
    cost[x[:, 0].topk(32).indices, :2] = 1.0
    return x, reward, cost


def rare_hazard() -> Run:
    """A bandit's expected cost is exactly 0 in three batches of four, and its loss is negative."""
    x, reward, cost = bandit()
    policy = mlp(8, 24, 4, act=nn.Tanh)

    def terms(rows):
        log_p = policy(x[rows]).log_softmax(1)
        p = log_p.exp()
        return {
            "main": (p * (0.1 * log_p - reward[rows])).sum(1).mean(),
            "cost": (p * cost[rows]).sum(1).mean(),
        }

    optimizer = torch.optim.RMSprop(policy.parameters(), 3e-3, alpha=0.999)
    return shuffled(optimizer, terms, len(x), 16, lr_scheduler.StepLR(optimizer, 1200, 0.3))


@same_for_all_seeds
def claims() -> Tensor:
    """What each applicant would cost if approved: log-normal, over six orders of magnitude."""
    x, _, _ = applicants()
    return 1000 * (0.7 * x[:, 9] + 0.4 * x[:, 0] + 2 * torch.randn(len(x))).exp()


def heavy_claims() -> Run:
    """A budget in money on heavy-tailed claims, under cosine restarts."""
    x, y, _ = applicants()
    size = claims()
    model = mlp(12, 16, 1, act=nn.Tanh)

    def terms(rows):
        logits = model(x[rows]).squeeze(1)
        return {
            "main": F.binary_cross_entropy_with_logits(logits, y[rows]),
            "payout": (logits.sigmoid() * size[rows]).mean(),
        }

    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    restarts = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 600)
    return shuffled(optimizer, terms, 4096, 32, restarts)


def adversarial_error() -> Run:
    """Cap the share of digits that a gradient-sign attack fools, through their cross-entropy."""
    x, y = digits()
    model = mlp(64, 32, 10)

    def terms(rows):
        inputs = x[rows].requires_grad_()
        loss = F.cross_entropy(model(inputs), y[rows], label_smoothing=0.1)
        (slope,) = torch.autograd.grad(loss, inputs, retain_graph=True)
        attacked = model(x[rows] + 0.15 * slope.sign())
        fooled = (attacked.argmax(1) != y[rows]).float().mean()
        return {"main": loss, "fooled": Proxy(F.cross_entropy(attacked, y[rows]), fooled)}

    optimizer = torch.optim.AdamW(model.parameters())
    return sampled(optimizer, terms, len(x), 128, lr_scheduler.OneCycleLR(optimizer, 0.02, 800))


@same_for_all_seeds
def market() -> tuple[Tensor, Tensor]:
    """Signals, and Student-t daily returns of six assets, of which the riskier earn more."""
    signals = torch.randn(3072, 4)
    risk = torch.linspace(0.002, 0.02, 6)
    shocks = torch.distributions.StudentT(3.0).sample((3072, 6))
    return signals, risk * (0.15 + 0.08 * signals @ torch.randn(4, 6) + shocks)


def tail_risk() -> Run:
    """Earn the most under a cap on losses beyond 4%, which are rare and heavy-tailed."""
    signals, returns = market()
    allocator = nn.Linear(4, 6)

    def terms(rows):
        gain = (allocator(signals[rows]).softmax(1) * returns[rows]).sum(1)
        return {"main": -gain.mean(), "tail_loss": (-gain - 0.04).relu().mean()}

    optimizer = torch.optim.SGD(allocator.parameters(), 2.0, momentum=0.9, weight_decay=2e-5)
    return shuffled(optimizer, terms, len(signals), 32, lr_scheduler.StepLR(optimizer, 2000, 0.2))


def missed_cancers() -> Run:
    """Neyman-Pearson: fewest false alarms under a cap on misses. Most batches hold no miss."""
    table, benign = datasets.load_breast_cancer(return_X_y=True)
    x = torch.tensor(table[:, [0, 1, 4, 8]], dtype=torch.float32)  # four cheap measurements
    x = standardised(x)
    healthy, ill = x[torch.tensor(benign == 1)], x[torch.tensor(benign == 0)]
    screen = nn.Linear(4, 1)

    def terms(negatives, positives):
        return {
            "main": F.softplus(screen(negatives)).mean(),
            "miss_rate": (-screen(positives)).sigmoid().mean(),
        }

    optimizer = torch.optim.SGD(screen.parameters(), 0.01, momentum=0.9, weight_decay=1e-3)
    return Run(
        optimizer, lambda: terms(draw(healthy, 24), draw(ill, 8)), lambda: terms(healthy, ill)
    )


NOISY = [
    Task("parity_gap", 3000, {"gap": Goal("hold", 0.0, scale=0.1)}, parity_gap),
    Task("false_alarms", 700, {"false_positives": Goal("at_most", 0.06)}, false_alarms),
    Task("rare_hazard", 3500, {"cost": Goal("at_most", 0.004)}, rare_hazard),
    Task("heavy_claims", 3000, {"payout": Goal("at_most", 5000.0)}, heavy_claims),
    Task("adversarial_error", 800, {"fooled": Goal("at_most", 0.35)}, adversarial_error),
    Task("tail_risk", 6000, {"tail_loss": Goal("at_most", 1.5e-4)}, tail_risk),
    Task("missed_cancers", 3200, {"miss_rate": Goal("at_most", 0.03)}, missed_cancers),
]

"""Tasks that only judge a finished control law. Do not read them while working on the law.

Their names say nothing, so that results can be read without learning what the tasks are.
"""

from __future__ import annotations

import math
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..task import Goal, Proxy, Run, Task
from ._parts import (
    camera_patches,
    digit_classifier,
    digits,
    kl_divergence,
    mlp,
    same_for_all_seeds,
    sampled,
    shuffled,
)

CLASS_CAPS = {
    f"term_{i}": Goal("at_most", cap)
    for i, cap in enumerate((0.15, 0.5, 0.25, 0.6, 0.2, 0.35, 0.3, 0.4))
}


def distil_while_adapting() -> Run:
    """Adapt to shifted digits, while distilling the old model's answers on the old ones."""
    x, y = digits()
    shifted = x.view(-1, 8, 8).roll(1, dims=2).flatten(1)
    model = deepcopy(digit_classifier())
    teacher = model(x).detach()

    def terms(rows):
        return {
            "main": F.cross_entropy(model(shifted[rows]), y[rows]),
            "term": kl_divergence(teacher[rows], model(x[rows])),
        }

    def warm_cosine(step):
        return min((step + 1) / 30, (1 + math.cos(math.pi * step / 400)) / 2)

    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
    return sampled(optimizer, terms, len(x), 128, lr_scheduler.LambdaLR(optimizer, warm_cosine))


def against_collapse() -> Run:
    """Views of one image agree, so the embedding collapses unless its log-volume is pulled up."""
    x, _ = digits()
    encoder = mlp(64, 48, 6, act=nn.GELU)

    def terms(rows):
        one, other = encoder(x[rows] + 0.1 * torch.randn(2, len(rows), 64))
        volume = (one.T.cov() + 1e-6 * torch.eye(6)).logdet()
        return {"main": F.mse_loss(one, other), "term": volume}

    optimizer = torch.optim.RMSprop(encoder.parameters(), 1e-3)
    return sampled(optimizer, terms, len(x), 96, lr_scheduler.StepLR(optimizer, 500, 0.4))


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
        return {"main": loss, "term": Proxy(F.cross_entropy(attacked, y[rows]), fooled)}

    optimizer = torch.optim.AdamW(model.parameters())
    return sampled(optimizer, terms, len(x), 128, lr_scheduler.OneCycleLR(optimizer, 0.02, 800))


def transform_coding() -> Run:
    """The fewest bits for a distortion that is tightened as the run goes on."""
    x = camera_patches() / 255
    analysis, synthesis = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)
    log_width = nn.Parameter(torch.zeros(16))

    def terms(rows):
        code = 16 * analysis(x[rows]) + torch.rand(len(rows), 16) - 0.5
        upper, lower = (((half - code.abs()) / log_width.exp()).sigmoid() for half in (0.5, -0.5))
        return {
            "main": -(upper - lower + 1e-9).log2().mean(),
            "term": F.mse_loss(synthesis(code) / 16, x[rows]),
        }

    optimizer = torch.optim.Adam([analysis.weight, synthesis.weight, log_width], 1e-2)
    restarts = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 300, T_mult=2)
    return sampled(optimizer, terms, len(x), 128, restarts)


def protected_classes() -> Run:
    """Serve two digits best with small weights, under a cap on each other digit's loss.

    The classes share one softmax and one narrow layer, so each gains at the others' expense.
    """
    x, y = digits()
    member = F.one_hot(y).float()
    share = member / member.mean(0)
    model = mlp(64, 16, 10, act=nn.Tanh)

    def terms(rows):
        losses = F.cross_entropy(model(x[rows] - 0.3), y[rows], reduction="none")
        by_class = losses @ share[rows] / len(rows)
        size = model[0].weight.square().sum() + model[2].weight.square().sum()
        capped = dict(zip(CLASS_CAPS, by_class[:8], strict=True))
        return {"main": by_class[8:].mean() + 0.01 * size, **capped}

    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    decay = lr_scheduler.LinearLR(optimizer, 1.0, 0.02, 1000)
    return shuffled(optimizer, terms, len(x), 150, decay)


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
        return {"main": -gain.mean(), "term": (-gain - 0.04).relu().mean()}

    optimizer = torch.optim.SGD(allocator.parameters(), 2.0, momentum=0.9, weight_decay=2e-5)
    return shuffled(optimizer, terms, len(signals), 32, lr_scheduler.StepLR(optimizer, 2000, 0.2))


def early_exit() -> Run:
    """A slow gate, saturated at first, sends digits to a cheap or a costly branch.

    One goal caps the costly branch's use, and the other its weights, which weakens it.
    """
    x, y = digits()
    cheap, costly, gate = mlp(64, 2, 10, act=nn.Identity), mlp(64, 32, 10), nn.Linear(64, 1)
    nn.init.constant_(gate.bias, 3.0)

    def terms(rows):
        odds = gate(x[rows] - 0.3).squeeze(1)
        use = odds.sigmoid()
        low, high = (
            F.cross_entropy(m(x[rows]), y[rows], reduction="none") for m in (cheap, costly)
        )
        return {
            "main": (use * high + (1.1 - use) * low + 0.003 * odds.square()).mean(),
            "term_0": 2400 * use.mean(),
            "term_1": costly[0].weight.square().mean() + costly[2].weight.square().mean(),
        }

    branches = [*cheap.parameters(), *costly.parameters()]
    groups = [{"params": branches}, {"params": gate.parameters(), "lr": 2e-3}]
    return sampled(torch.optim.Adam(groups, 5e-3), terms, len(x), 64)


_PROBLEMS = [
    (400, {"term": Goal("at_most", 0.1)}, distil_while_adapting),
    (1500, {"term": Goal("hold", -15.0)}, against_collapse),
    (800, {"term": Goal("at_most", 0.35)}, adversarial_error),
    (2100, {"term": Goal("at_most", 4e-4, initial=2e-3, ramp_steps=1200)}, transform_coding),
    (1100, CLASS_CAPS, protected_classes),
    (6000, {"term": Goal("at_most", 1.5e-4)}, tail_risk),
    (2500, {"term_0": Goal("at_most", 1100.0), "term_1": Goal("at_most", 0.13)}, early_exit),
]
HELD_OUT = [Task(f"held_out_{i}", *problem) for i, problem in enumerate(_PROBLEMS, 1)]

"""What a predictor must meet before it ships: fair, calibrated, smooth or small."""

from __future__ import annotations

from copy import deepcopy

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import nn
from torch.optim import lr_scheduler

from ..task import Goal, Proxy, Run, Task
from ._parts import digit_classifier, digits, draw, mlp, sampled, standardised
from .noisy import applicants


def adversarial_debiasing() -> Run:
    """An adversary with its own optimizer guesses the group from the score, and must do badly."""
    x, y, group = applicants()
    member = (group > 0).float()
    model, adversary = mlp(12, 16, 1), nn.Linear(1, 1)
    rival = torch.optim.SGD(adversary.parameters(), 0.3)

    def guessing_loss(scores, rows):
        return F.binary_cross_entropy_with_logits(adversary(scores).squeeze(1), member[rows])

    def terms(rows, scores):
        return {
            "main": F.binary_cross_entropy_with_logits(scores.squeeze(1), y[rows]),
            "adversary": guessing_loss(scores, rows),
        }

    def batch_terms():
        rows = torch.randint(len(x), (128,))
        scores = model(x[rows])
        rival.zero_grad()
        guessing_loss(scores.detach(), rows).backward()
        rival.step()
        return terms(rows, scores)

    optimizer = torch.optim.Adam(model.parameters(), 5e-3, betas=(0.5, 0.999))
    decay = lr_scheduler.ExponentialLR(optimizer, 0.997)
    return Run(optimizer, batch_terms, lambda: terms(torch.arange(len(x)), model(x)), decay)


def calibration() -> Run:
    """Penalise confidence until it equals the accuracy on held-out data, a batch at a time."""
    x, y, _ = applicants()
    model = mlp(12, 48, 1)
    held_out = torch.arange(512, 4608)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, 900)

    @torch.no_grad()
    def overconfidence(rows):
        logits = model(x[rows]).squeeze(1)
        return logits.abs().sigmoid().mean() - ((logits > 0) == y[rows]).float().mean()

    def terms(rows, unseen):
        logits = model(x[rows]).squeeze(1)
        return {
            "main": F.binary_cross_entropy_with_logits(logits, y[rows]),
            "gap": Proxy(logits.square().mean(), overconfidence(unseen)),
        }

    return Run(
        optimizer,
        lambda: terms(torch.randint(512, (64,)), draw(held_out, 256)),
        lambda: terms(torch.arange(512), held_out),
        schedule,
    )


def spectral_caps() -> Run:
    """Bound a classifier's Lipschitz constant by capping each of its three layers' norms."""
    table, cultivar = datasets.load_wine(return_X_y=True)
    x, y = standardised(torch.tensor(table, dtype=torch.float32)), torch.tensor(cultivar)
    model = mlp(13, 8, 8, 3, act=nn.Tanh)

    def terms(rows):
        norms = {f"norm_{i}": torch.linalg.svdvals(m.weight)[0] for i, m in enumerate(model[::2])}
        return {"main": F.cross_entropy(model(x[rows]), y[rows]), **norms}

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return sampled(optimizer, terms, len(x), 16, lr_scheduler.StepLR(optimizer, 400, 0.5))


def bit_budget() -> Run:
    """Quantisation-aware tuning learns each row's bit width, under a budget on the rounded mean."""
    x, y = digits()
    first, _, last = model = deepcopy(digit_classifier())
    bits = nn.Parameter(torch.full((48, 1), 8.0))
    spans = 2 * first.weight.detach().abs().amax(1, keepdim=True)

    def terms(rows):
        width = bits.clamp(1, 8)
        step = spans / (2**width - 1)
        rounding = step * (torch.rand_like(first.weight) - 0.5)  # as noise, as in DiffQ
        hidden = F.linear(x[rows], first.weight + rounding, first.bias).relu()
        return {
            "main": F.cross_entropy(last(hidden), y[rows], label_smoothing=0.05),
            "bits": Proxy(width.mean(), width.detach().round().mean()),
        }

    groups = [{"params": model.parameters()}, {"params": [bits], "lr": 0.05}]
    return sampled(torch.optim.Adam(groups, 3e-4), terms, len(x), 64)


def smallest_network() -> Run:
    """Minimise the weights' L1 norm under a cap on the error. Unopposed, it kills every unit."""
    x, y = digits()
    model = mlp(64, 64, 10)

    def terms(rows):
        logits = model(x[rows])
        error = (logits.argmax(1) != y[rows]).float().mean()
        return {
            "main": model[0].weight.abs().sum() + model[2].weight.abs().sum(),
            "error": Proxy(F.cross_entropy(logits, y[rows]), error),
        }

    return sampled(torch.optim.Adam(model.parameters(), 2e-3), terms, len(x), 128)


def elastic_weights() -> Run:
    """Learn mirrored digits, and keep the old accuracy through elastic weight consolidation."""
    x, y = digits()
    mirrored = x.view(-1, 8, 8).flip(2).flatten(1)
    model = deepcopy(digit_classifier())
    parameters = list(model.parameters())
    anchor = nn.utils.parameters_to_vector(parameters).detach()
    fisher = torch.zeros_like(anchor)
    for rows in torch.arange(1024).split(16):
        slopes = torch.autograd.grad(F.cross_entropy(model(x[rows]), y[rows]), parameters)
        fisher += nn.utils.parameters_to_vector(slopes).square() / 4

    def terms(rows, old):
        drift = fisher @ (nn.utils.parameters_to_vector(parameters) - anchor).square()
        accuracy = (model(x[old]).argmax(1) == y[old]).float().mean()
        return {
            "main": F.cross_entropy(model(mirrored[rows]), y[rows]),
            "old_accuracy": Proxy(-drift, accuracy),
        }

    everything = torch.arange(len(x))
    return Run(
        torch.optim.SGD(parameters, 0.05),
        lambda: terms(draw(everything, 32), draw(everything, 64)),
        lambda: terms(everything, everything),
    )


DEPLOYMENT = [
    Task(
        "adversarial_debiasing",
        700,
        {"adversary": Goal("at_least", 0.66, scale=0.15)},
        adversarial_debiasing,
    ),
    Task("calibration", 900, {"gap": Goal("hold", 0.0, scale=0.2)}, calibration),
    Task(
        "spectral_caps", 1000, {f"norm_{i}": Goal("at_most", 1.4) for i in range(3)}, spectral_caps
    ),
    Task("smallest_network", 1200, {"error": Goal("at_most", 0.12)}, smallest_network),
    Task("bit_budget", 450, {"bits": Goal("at_most", 3.5)}, bit_budget),
    Task(
        "elastic_weights",
        600,
        {"old_accuracy": Goal("at_least", 0.92, scale=0.25)},
        elastic_weights,
    ),
]

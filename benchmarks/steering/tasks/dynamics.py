"""Tasks whose term answers its weight awkwardly: late, irreversibly, weakly or explosively."""

from __future__ import annotations

import math
from copy import deepcopy

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..task import Goal, Proxy, Run, Task
from ._parts import digits, mlp, same_for_all_seeds, sampled, standardised


def l0_pruning() -> Run:
    """Hard-concrete gates (Louizos et al., 2018) follow a falling target. Shut gates stay shut."""
    x, y = digits()
    first, last = nn.Linear(64, 32), nn.Linear(32, 10)
    log_odds = nn.Parameter(torch.full((32, 64), 1.0))

    def terms(rows):
        noise = torch.rand_like(log_odds).logit(1e-6)
        gates = (1.2 * torch.sigmoid(1.5 * (log_odds + noise)) - 0.1).clamp(0, 1)
        hidden = F.linear(x[rows], first.weight * gates, first.bias).relu()
        return {
            "main": F.cross_entropy(last(hidden), y[rows], label_smoothing=0.05),
            "density": torch.sigmoid(log_odds + math.log(11) / 1.5).mean(),
        }

    weights = [*first.parameters(), *last.parameters()]
    optimizer = torch.optim.Adam([{"params": weights}, {"params": [log_odds], "lr": 0.02}], 3e-3)
    return sampled(optimizer, terms, len(x), 64)


def averaged_model() -> Run:
    """Noise sensitivity is measured on a moving average of the weights, 250 steps behind."""
    x, y = digits()
    model = mlp(64, 32, 10, act=nn.Tanh)
    average = deepcopy(model).requires_grad_(False)

    def terms(rows):
        pair = torch.stack([x[rows], x[rows] + 0.1 * torch.randn(len(rows), 64)])
        (clean, noisy), (slow_clean, slow_noisy) = model(pair), average(pair)
        return {
            "main": F.cross_entropy(clean, y[rows]),
            "sensitivity": Proxy(F.mse_loss(noisy, clean), F.mse_loss(slow_noisy, slow_clean)),
        }

    def follow(*_):
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast.detach(), 1 / 250)

    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    optimizer.register_step_post_hook(follow)
    return sampled(optimizer, terms, len(x), 64)


def binary_codes() -> Run:
    """Pull an autoencoder's codes up towards +-1, where they saturate and lose their gradient."""
    x, _ = digits()
    encoder, decoder = mlp(64, 64, 32), nn.Linear(32, 64)

    def terms(rows):
        code = encoder(x[rows]).tanh()
        return {"main": F.mse_loss(decoder(code), x[rows]), "firmness": code.square().mean()}

    optimizer = torch.optim.RMSprop([*encoder.parameters(), *decoder.parameters()], 1e-3)
    return sampled(optimizer, terms, len(x), 64, lr_scheduler.CosineAnnealingLR(optimizer, 1500))


def stiff_gradient_penalty() -> Run:
    """A penalty on the slope under SGD: too much weight makes the steps unstable."""
    features = torch.arange(1, 13) * math.pi / 2
    model = nn.Sequential(nn.Linear(24, 16), nn.Softplus(), nn.Linear(16, 1))

    def terms(x):
        x.requires_grad_()
        pred = model(torch.cat([(x * features).sin(), (x * features).cos()], 1))
        (slope,) = torch.autograd.grad(pred.sum(), x, create_graph=True)
        square_wave = (5 * x.detach()).sin().sign()
        return {"main": F.mse_loss(pred, square_wave), "slope": slope.square().mean()}

    return Run(
        torch.optim.SGD(model.parameters(), 0.12, momentum=0.9),
        lambda: terms(torch.rand(128, 1) * 2 - 1),
        lambda: terms(torch.linspace(-1, 1, 2000)[:, None]),
    )


@same_for_all_seeds
def reaching() -> tuple[Tensor, Tensor]:
    """States, and the best three-dimensional action in each."""
    states = torch.randn(4096, 6)
    return states, torch.tanh(states @ torch.randn(6, 3) / 2)


def exploration() -> Run:
    """A Gaussian policy keeps its entropy above a negative floor, as in soft actor-critic."""
    states, best = reaching()
    policy = mlp(6, 48, 6)
    stakes = torch.tensor([300.0, 1000.0, 3000.0])

    def terms(rows):
        mean, log_std = policy(states[rows]).chunk(2, dim=1)
        action = mean + log_std.exp() * torch.randn_like(mean)
        return {
            "main": (stakes * (action - best[rows]).square()).sum(1).mean(),
            "entropy": (log_std + math.log(2 * math.pi * math.e) / 2).sum(1).mean(),
        }

    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    return sampled(
        optimizer, terms, len(states), 128, lr_scheduler.OneCycleLR(optimizer, 0.02, 800)
    )


def long_margin() -> Run:
    """20,000 small steps on nearly separable data, where the weights never stop growing."""
    x, y = (torch.tensor(a).float() for a in datasets.load_breast_cancer(return_X_y=True))
    x = standardised(x)
    weight = nn.Parameter(0.01 * torch.randn(30))

    def terms(rows):
        loss = F.binary_cross_entropy_with_logits(x[rows] @ weight, y[rows])
        return {"main": loss, "norm": weight @ weight}

    optimizer = torch.optim.SGD([weight], 0.05, momentum=0.9)
    return sampled(optimizer, terms, len(x), 16, lr_scheduler.StepLR(optimizer, 8000, 0.3))


def against_collapse() -> Run:
    """Views of one image agree, so the embedding collapses unless its log-volume is pulled up."""
    x, _ = digits()
    encoder = mlp(64, 48, 6, act=nn.GELU)

    def terms(rows):
        one, other = encoder(x[rows] + 0.1 * torch.randn(2, len(rows), 64))
        volume = (one.T.cov() + 1e-6 * torch.eye(6)).logdet()
        return {"main": F.mse_loss(one, other), "log_volume": volume}

    optimizer = torch.optim.RMSprop(encoder.parameters(), 1e-3)
    return sampled(optimizer, terms, len(x), 96, lr_scheduler.StepLR(optimizer, 500, 0.4))


DYNAMICS = [
    Task(
        "l0_pruning",
        1500,
        {"density": Goal("at_most", 0.15, initial=0.95, ramp_steps=1000)},
        l0_pruning,
    ),
    Task("averaged_model", 2500, {"sensitivity": Goal("at_most", 0.05)}, averaged_model),
    Task("binary_codes", 1500, {"firmness": Goal("hold", 0.8)}, binary_codes),
    Task("stiff_gradient_penalty", 1200, {"slope": Goal("at_most", 10.0)}, stiff_gradient_penalty),
    Task("exploration", 800, {"entropy": Goal("at_least", -2.0)}, exploration),
    Task("long_margin", 20_000, {"norm": Goal("at_most", 40.0)}, long_margin),
    Task("against_collapse", 1500, {"log_volume": Goal("hold", -15.0)}, against_collapse),
]

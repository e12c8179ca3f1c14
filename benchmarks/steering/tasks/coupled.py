"""Tasks with several goals, where each weight moves the other terms too."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..task import Goal, Run, Task
from ._parts import camera_patches, mlp, same_for_all_seeds, sampled, shuffled

DEPOTS = [f"depot_{i}" for i in range(16)]
SITES = [f"term_{i}" for i in range(20)]


def sparse_dictionary() -> Run:
    """Sparse codes and orthogonal filters. Smaller filters help one and hurt the other."""
    x = camera_patches()
    encoder, decoder = nn.Linear(16, 12, bias=False), nn.Linear(12, 16, bias=False)

    def terms(rows):
        code = encoder(x[rows] / 20)
        return {
            "main": F.mse_loss(20 * decoder(code + 0.3 * torch.randn_like(code)), x[rows]),
            "activity": code.abs().mean(),
            "skew": (encoder.weight @ encoder.weight.T - torch.eye(12)).square().mean(),
        }

    optimizer = torch.optim.Adam([encoder.weight, decoder.weight], 1e-2)
    return sampled(optimizer, terms, len(x), 256, lr_scheduler.MultiStepLR(optimizer, [1000], 0.2))


@same_for_all_seeds
def orders() -> tuple[Tensor, Tensor]:
    """Orders, and the profit of serving each from 16 depots or, for no profit, from none."""
    x = torch.randn(4096, 8)
    profit = x @ F.normalize(torch.randn(8, 16), dim=0) + torch.linspace(-1, 0, 16)
    return x, F.pad(profit, (0, 1))


def depot_capacity() -> Run:
    """Sixteen capacities. Whatever one depot turns away goes to the others."""
    x, profit = orders()
    router = mlp(8, 32, 17, act=nn.Tanh)

    def terms(rows):
        log_p = router(x[rows]).log_softmax(1)
        p = log_p.exp()
        loads = dict(zip(DEPOTS, p[:, :16].mean(0), strict=True))
        return {"main": (p * (0.7 * log_p - profit[rows])).sum(1).mean(), **loads}

    return sampled(torch.optim.Adam(router.parameters(), 4e-3), terms, len(x), 256)


@same_for_all_seeds
def site_readings() -> tuple[Tensor, Tensor, Tensor]:
    """Features that hint at one of 20 sites, readings with an offset per site, and the sites."""
    x, y = (torch.tensor(a).float() for a in datasets.make_friedman1(6000, 5, random_state=0))
    site = F.one_hot(torch.arange(6000) % 20).float()
    offset = torch.linspace(0.5, 2.5, 20) * torch.tensor([1.0, -1.0]).repeat(10)
    x = torch.cat([4 * x - 2, site + 0.15 * torch.randn(6000, 20)], 1)
    return x, (y - y.mean()) / y.std() + site @ offset, site


def site_effects() -> Run:
    """Remove each site's offset from the predictions: 20 targets of 0, from above and below."""
    x, y, site = site_readings()
    model = mlp(25, 32, 1, act=nn.Tanh)

    def terms(rows):
        pred = model(x[rows]).squeeze(1)
        means = pred @ site[rows] * 20 / len(rows)
        return {"main": F.mse_loss(pred, y[rows]), **dict(zip(SITES, means, strict=True))}

    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    return shuffled(optimizer, terms, len(x), 200, lr_scheduler.CosineAnnealingLR(optimizer, 1500))


COUPLED = [
    Task(
        "sparse_dictionary",
        1500,
        {"activity": Goal("at_most", 0.5), "skew": Goal("at_most", 0.01)},
        sparse_dictionary,
    ),
    Task(
        "depot_capacity",
        1200,
        {
            name: Goal("at_most", (0.025, 0.008, 0.018, 0.012)[i % 4])
            for i, name in enumerate(DEPOTS)
        },
        depot_capacity,
    ),
    Task("site_effects", 1500, dict.fromkeys(SITES, Goal("hold", 0.0, scale=1.0)), site_effects),
]

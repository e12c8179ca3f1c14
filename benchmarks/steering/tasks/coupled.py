"""Tasks with several goals, where each weight moves the other terms too."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..task import Goal, Run, Task
from ._parts import camera_patches, mlp, same_for_all_seeds, sampled

DEPOTS = [f"depot_{i}" for i in range(16)]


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
]

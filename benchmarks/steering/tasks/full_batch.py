"""Problems without batch noise, where the model stays at or near its optimum."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..task import Goal, Run, Task
from ._parts import digits, mlp


def lbfgs_logistic() -> Run:
    """Logistic regression under a cap on its weights' squared norm, by L-BFGS."""
    x, y = digits()
    x, y, model = x[:600], y[:600], nn.Linear(64, 10)

    def terms():
        return {"main": F.cross_entropy(model(x), y), "norm": model.weight.square().sum()}

    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=4, history_size=10, line_search_fn="strong_wolfe"
    )
    return Run(optimizer, terms, terms)


def temperature(points: Tensor) -> Tensor:
    """Two decaying modes, at points (x, t) of the unit square."""
    x, t = (math.pi * points).split(1, 1)
    return (-0.1 * math.pi * t).exp() * x.sin() + (-0.9 * math.pi * t).exp() * (3 * x).sin() / 2


def heat_equation() -> Run:
    """A physics-informed network, with bounds on its edges, its start and its fit to readings."""
    inside, line = torch.quasirandom.SobolEngine(2).draw(256), torch.linspace(0, 1, 32)
    ends = torch.stack([torch.arange(32.0) % 2, line], 1)
    first = torch.stack([line, torch.zeros(32)], 1)
    generator = torch.Generator().manual_seed(0)
    probes = torch.rand(16, 2, generator=generator)
    readings = temperature(probes) + 0.02 * torch.randn(16, 1, generator=generator)
    net = mlp(2, 24, 24, 1, act=nn.Tanh)

    def field(points):
        return net(4 * points - 2)

    def terms():
        points = inside.clone().requires_grad_()
        (slopes,) = torch.autograd.grad(field(points).sum(), points, create_graph=True)
        (bends,) = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)
        return {
            "main": (slopes[:, 1] - 0.1 * bends[:, 0]).square().mean(),
            "ends": field(ends).square().mean(),
            "first": F.mse_loss(field(first), temperature(first)),
            "data": F.mse_loss(field(probes), readings),
        }

    return Run(torch.optim.Adam(net.parameters(), 5e-3), terms, terms)


FULL_BATCH = [
    Task("lbfgs_logistic", 400, {"norm": Goal("at_most", 100.0)}, lbfgs_logistic),
    Task(
        "heat_equation",
        1200,
        {
            "ends": Goal("at_most", 1e-4),
            "first": Goal("at_most", 1e-4),
            "data": Goal("at_most", 5e-4),
        },
        heat_equation,
    ),
]

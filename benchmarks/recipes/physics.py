"""Physics-informed networks on the unit square, trained by Adam and then by L-BFGS.

The heat equation's residual is about as large as its error on the boundary. The Helmholtz
equation's is thousands of times larger, as in Wang, Teng and Perdikaris (2021).
"""

import copy
import math
from functools import cache

import torch
from torch import nn
from torch.nn.utils import get_total_norm

import setpoint as sp

STEPS = 1000  # of Adam, and then as many iterations of L-BFGS
TARGET = 1e-3  # on the boundary's mean squared error, which Adam can reach


def derivative(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


class Problem(nn.Module):
    def __init__(self, edges):
        super().__init__()
        layers = nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1)
        self.net, self.inside = nn.Sequential(*layers), torch.quasirandom.SobolEngine(2).draw(256)
        line, zero = torch.linspace(0, 1, 32), torch.zeros(32)
        sides = (zero, line), (zero + 1, line), (line, zero), (line, zero + 1)
        self.boundary = torch.cat([torch.stack(side, 1) for side in sides[:edges]])

    def forward(self, points):
        return self.net(4 * points - 2)[:, 0]

    def terms(self):
        residual = self.residual(self.inside.clone().requires_grad_())
        gap = self(self.boundary) - self.exact(self.boundary)
        return {"residual": residual.square().mean(), "boundary": gap.square().mean()}

    def error(self):
        """The relative L2 error."""
        grid = torch.cartesian_prod(*[torch.linspace(0, 1, 100)] * 2)
        return ((self(grid) - self.exact(grid)).norm() / self.exact(grid).norm()).item()


class Heat(Problem):
    def __init__(self):
        super().__init__(edges=3)

    def exact(self, points):
        x, t = math.pi * points.T
        return sum((-0.1 * k * k * math.pi * t).exp() * (k * x).sin() / k for k in (1, 3))

    def residual(self, points):
        slopes = derivative(self(points), points)
        return slopes[:, 1] - 0.1 * derivative(slopes[:, 0], points)[:, 0]


class Helmholtz(Problem):
    def __init__(self):
        super().__init__(edges=4)

    def exact(self, points):
        x, y = math.pi * points.T
        return x.sin() * (3 * y).sin()

    def residual(self, points):
        values = self(points)
        slopes = derivative(values, points)
        laplacian = sum(derivative(slopes[:, i], points)[:, i] for i in range(2))
        return laplacian + values - (1 - 10 * math.pi**2) * self.exact(points.detach())


class EqualWeights:
    """Called as an `Objective` is. `weight` is that of the boundary's error."""

    def __init__(self, model):
        self.model, self.weight, self.steps = model, 1.0, 0

    def __call__(self, terms):
        return terms["residual"] + self.weight * terms["boundary"]

    def step(self):
        pass


class EqualNorms(EqualWeights):
    """Balances the two gradients' norms, as Wang et al. (2023) advise, at every tenth step."""

    def step(self):
        if self.steps % 10 == 0:
            parameters = list(self.model.parameters())
            residual, boundary = (
                get_total_norm(torch.autograd.grad(term, parameters, materialize_grads=True))
                for term in self.model.terms().values()
            )
            self.weight += 0.1 * ((residual / boundary).item() - self.weight)
        self.steps += 1


def steered(model):
    return sp.Objective({"residual": 1.0, "boundary": sp.AtMost(TARGET, min_weight=1.0)})


# The weighting, whether it goes on under L-BFGS, and the iterations in a step of that.
ARMS = {
    "Equal weights": (EqualWeights, False, 20),
    "Equal gradient norms, then frozen": (EqualNorms, False, 20),
    "`AtMost`, steered every iteration": (steered, True, 1),
    "`AtMost`, steered every 20": (steered, True, 20),
    "**`AtMost`, then frozen**": (steered, False, 20),
}


def train(model, objective, optimizer, steps, is_steered):
    def closure():
        optimizer.zero_grad()
        loss = objective(model.terms())
        loss.backward()
        return loss

    if isinstance(objective, sp.Objective):
        objective.train(is_steered)
    for _ in range(steps):
        optimizer.step(closure)
        if is_steered:
            objective.step()


@cache
def after_adam(problem, weighting, seed, steps):
    torch.manual_seed(seed)
    model = problem()
    objective = weighting(model)
    train(model, objective, torch.optim.Adam(model.parameters(), 5e-3, fused=True), steps, True)
    return model, objective


def run(arm, seed, steps=STEPS):
    (weighting, goes_on, iterations), errors = ARMS[arm], {}
    for problem in Helmholtz, Heat:
        model, objective = copy.deepcopy(after_adam(problem, weighting, seed, steps))
        optimizer = torch.optim.LBFGS(
            model.parameters(),
            max_iter=iterations,
            max_eval=25 * iterations,
            tolerance_grad=0,
            tolerance_change=0,
            history_size=50,
            line_search_fn="strong_wolfe",
        )
        train(model, objective, optimizer, steps // iterations, goes_on)
        errors[f"{problem.__name__}: error"] = model.error()
    return errors

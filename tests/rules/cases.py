"""Every rule, and one small model with three terms to run it on."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import setpoint as sp

NAMES = ("a", "b", "c")
GROUP_RULES = {
    "Uncertainty": sp.Uncertainty,
    "GradNorm": sp.GradNorm,
    "uncalibrated_Uncertainty": partial(sp.Uncertainty, calibrate=False),
    "uncalibrated_GradNorm": partial(sp.GradNorm, calibrate=False),
    "DWA": partial(sp.DWA, period=3),
    "SoftAdapt": sp.SoftAdapt,
    "ReLoBRaLo": partial(sp.ReLoBRaLo, rho=0.7),
    "FAMO": sp.FAMO,
}
# A rule's name, and where it measures gradients.
CASES = [(name, "features") for name in ("Share", *GROUP_RULES)]
CASES += [("Share", "parameters"), ("GradNorm", "parameters")]


def make_objective(rule, **options):
    if rule == "Share":
        shares = {"b": sp.Share(0.25, **options), "c": sp.Share(0.5, every=2, **options)}
        return sp.Objective({"a": 1.0, **shares})
    return sp.Objective({NAMES: GROUP_RULES[rule](**options)})


def make_batch(step, size=32):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(size, 4, generator=generator, dtype=torch.float64)
    return x, x[:, :3].sin() + 0.3 * torch.randn(size, 3, generator=generator, dtype=x.dtype)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        features = self.trunk(x).tanh()
        return features, self.heads(features)


class Run:
    """Plain SGD in float64, with only the model's parameters in the optimizer."""

    def __init__(self, rule, where, wrap=lambda model: model, **options):
        torch.manual_seed(0)
        self.model, self.where = Model().double(), where
        self.wrapped = wrap(self.model)
        self.objective = make_objective(rule, **options)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.03)
        self.steps = 0

    def loss(self, x, y, edit=dict):
        features, pred = self.wrapped(x)
        terms = {
            "a": F.mse_loss(pred[:, 0], y[:, 0]),
            "b": 3 * F.l1_loss(pred[:, 1], y[:, 1]),
            "c": 0.2 * F.mse_loss(pred[:, 2], y[:, 2]),
        }
        at = features if self.where == "features" else self.model.trunk.parameters()
        return self.objective(edit(terms), at=at)

    def train(self, steps, *, edit=dict, micro_batches=1, rows=slice(None)):
        """Returns the weights after each step, (steps, terms). Skips a step with a bad loss."""
        weights = []
        for _ in range(steps):
            x, y = (tensor[rows].chunk(micro_batches) for tensor in make_batch(self.steps))
            self.optimizer.zero_grad()
            for part in zip(x, y, strict=True):
                loss = self.loss(*part, edit)
                (loss / micro_batches).backward()
            if loss.isfinite():
                self.optimizer.step()
            self.objective.step()
            self.steps += 1
            weights.append(list(self.objective.weights.values()))
        return torch.tensor(weights, dtype=torch.float64)

    def parameters(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()


def norm(loss, at):
    """The norm of a gradient, found without setpoint."""
    gradients = torch.autograd.grad(loss, at, retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.double().flatten() for gradient in gradients]).norm().item()

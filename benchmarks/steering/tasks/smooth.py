"""Tasks with smooth measurements, mostly under Adam at a constant learning rate."""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.nn.functional as F
from skimage import data as images
from sklearn import datasets
from torch import Tensor, nn

from ..task import Goal, Run, Task
from ._parts import digits, fitted, mlp, same_for_all_seeds, sampled, standardised


def vae(main: str) -> Run:
    x, _ = digits()
    encoder, decoder = mlp(64, 64, 16), mlp(8, 64, 64)

    def terms(rows):
        mean, log_var = encoder(x[rows]).chunk(2, dim=1)
        logits = decoder(mean + torch.randn_like(mean) * (log_var / 2).exp())
        values = {
            "recon": (logits.sigmoid() - x[rows]).square().sum(1).mean(),
            "kl": (mean.square() + log_var.exp() - log_var - 1).sum(1).mean() / 2,
        }
        return {"main": values.pop(main), **values}

    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
    return sampled(optimizer, terms, len(x), 64)


def weight_budget() -> Run:
    x, y = digits()
    model = mlp(64, 48, 10)

    def terms(rows):
        l1 = model[0].weight.abs().sum() + model[2].weight.abs().sum()
        return {"main": F.cross_entropy(model(x[rows]), y[rows]), "l1": l1}

    return sampled(torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), terms, len(x), 64)


def fair_regression() -> Run:
    x, y = (torch.tensor(a, dtype=torch.float32) for a in datasets.load_diabetes(return_X_y=True))
    x, y = standardised(x), standardised(y)
    model = mlp(10, 16, 1, act=nn.Tanh)

    def terms(rows):
        pred = model(x[rows]).squeeze(1)
        return {"main": F.mse_loss(pred, y[rows]), "age_covariance": (pred * x[rows, 0]).mean()}

    return sampled(torch.optim.Adam(model.parameters(), 2e-3), terms, len(x), 256)


def poisson() -> Run:
    model = mlp(1, 32, 32, 1, act=nn.Tanh)
    ends, h = torch.tensor([[-1.0], [1.0]]), 0.05

    def terms(x):
        left, middle, right = model(torch.stack([x - h, x, x + h]))
        residual = (left - 2 * middle + right) / h**2 + math.pi**2 * torch.sin(math.pi * x)
        measured = torch.sin(math.pi * x) + 0.5 * x.square()  # disagrees with the equation
        return {
            "main": (middle - measured).square().mean() + model(ends).square().mean(),
            "residual": residual.square().mean(),
        }

    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    return Run(
        optimizer,
        lambda: terms(torch.rand(128, 1) * 2 - 1),
        lambda: terms(torch.linspace(-1, 1, 1000)[:, None]),
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2000),
    )


def depth_smoothing() -> Run:
    truth = torch.tensor(images.stereo_motorcycle()[2][::8, ::8])
    valid = truth.isfinite()
    noisy = torch.where(valid, truth, 0) + 3 * torch.randn(truth.shape)
    depth = nn.Parameter(torch.full(truth.shape, 30.0))

    def terms():
        return {
            "main": ((depth - noisy).square() * valid).sum() / valid.sum(),
            "roughness": depth.diff(dim=0).abs().mean() + depth.diff(dim=1).abs().mean(),
        }

    return Run(torch.optim.Adam([depth], 0.1), terms, terms)


def entropy_floor() -> Run:
    x, y = digits()
    model = mlp(64, 48, 10)

    def terms(rows):
        log_p = model(x[rows]).log_softmax(1)
        return {"main": F.nll_loss(log_p, y[rows]), "entropy": -(log_p.exp() * log_p).sum(1).mean()}

    return sampled(torch.optim.AdamW(model.parameters(), 3e-3), terms, len(x), 32)


def shared_bottleneck(*names: str) -> Run:
    x, y = digits()
    trunk, classes, pixels = mlp(64, 48, 4), nn.Linear(4, 10), mlp(4, 48, 64)

    def terms(rows):
        code = trunk(x[rows])
        values = {
            "main": F.mse_loss(pixels(code), x[rows]),
            "label": F.cross_entropy(classes(code), y[rows]),
            "energy": code.square().mean(),
            "weights": sum(p.square().sum() for p in pixels.parameters()),
        }
        return {name: values[name] for name in ("main", *names)}

    parameters = [p for m in (trunk, classes, pixels) for p in m.parameters()]
    return sampled(torch.optim.Adam(parameters, 5e-3), terms, len(x), 128)


@same_for_all_seeds
def wine_teacher() -> tuple[Tensor, Tensor, Tensor]:
    """Thirteen assays of each wine, its cultivar, and a trained model's log-probabilities."""
    table, cultivar = datasets.load_wine(return_X_y=True)
    x, y = standardised(torch.tensor(table, dtype=torch.float32)), torch.tensor(cultivar)
    teacher = fitted(mlp(13, 32, 3, act=nn.GELU), x, y, label_smoothing=0.2)
    return x, y, teacher(x).log_softmax(1).detach()


def distillation() -> Run:
    """A student that sees six of thirteen assays holds its teacher loss at a share of its own."""
    x, y, teacher = wine_teacher()
    student = mlp(6, 12, 3, act=nn.SiLU)

    def terms(rows):
        log_p = student(x[rows, :6]).log_softmax(1)
        return {
            "main": F.nll_loss(log_p, y[rows]),
            "teacher": F.kl_div(log_p, teacher[rows], reduction="batchmean", log_target=True),
        }

    optimizer = torch.optim.SGD(student.parameters(), 0.03, momentum=0.9, nesterov=True)
    restarts = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 800)
    return sampled(optimizer, terms, len(x), 16, restarts)


SMOOTH = [
    Task("vae_rate", 1500, {"kl": Goal("hold", 5.0)}, partial(vae, "recon")),
    Task("vae_distortion", 2000, {"recon": Goal("at_most", 2.0)}, partial(vae, "kl")),
    Task("weight_budget_sgd", 1500, {"l1": Goal("at_most", 120.0)}, weight_budget),
    Task("fair_regression", 1500, {"age_covariance": Goal("at_most", 0.06)}, fair_regression),
    Task("poisson", 2000, {"residual": Goal("at_most", 0.05)}, poisson),
    Task("depth_smoothing", 1500, {"roughness": Goal("at_most", 2.5)}, depth_smoothing),
    Task("entropy_floor", 1500, {"entropy": Goal("at_least", 0.8)}, entropy_floor),
    Task(
        "ratio",
        2000,
        {"label": Goal("hold", 15.0, relative_to="main")},
        partial(shared_bottleneck, "label"),
    ),
    # No constant weights land here: a code dimension collapses just where the targets lie.
    Task(
        "three_budgets",
        2000,
        {
            "label": Goal("at_most", 0.3),
            "energy": Goal("at_most", 0.5),
            "weights": Goal("at_most", 6.0),
        },
        partial(shared_bottleneck, "label", "energy", "weights"),
    ),
    Task("distillation", 2400, {"teacher": Goal("hold", 0.4, relative_to="main")}, distillation),
]

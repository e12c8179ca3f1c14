"""Tasks with several goals, where each weight moves the other terms too."""

from __future__ import annotations

import math
from functools import cache

import torch
import torch.nn.functional as F
from skimage import data as images
from skimage import measure
from sklearn import datasets
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..task import Goal, Run, Task
from ._parts import camera_patches, digits, mlp, same_for_all_seeds, sampled, shuffled

CLASSES = [f"class_{i}" for i in range(8)]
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
        capped = dict(zip(CLASSES, by_class[:8], strict=True))
        return {"main": by_class[8:].mean() + 0.01 * size, **capped}

    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    decay = lr_scheduler.LinearLR(optimizer, 1.0, 0.02, 1000)
    return shuffled(optimizer, terms, len(x), 150, decay)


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
            "cost": 2400 * use.mean(),
            "weights": costly[0].weight.square().mean() + costly[2].weight.square().mean(),
        }

    branches = [*cheap.parameters(), *costly.parameters()]
    groups = [{"params": branches}, {"params": gate.parameters(), "lr": 2e-3}]
    return sampled(torch.optim.Adam(groups, 5e-3), terms, len(x), 64)


def gate_pruning() -> Run:
    """Hard-concrete gates on a face detector's pixels and hidden units. Two goals at once."""
    faces = torch.tensor(images.lfw_subset(), dtype=torch.float32)[:, ::2, ::2].flatten(1)
    faces = (faces - faces.mean()) / faces.std()
    is_face = (torch.arange(200) < 100).float()
    first, last = nn.Linear(169, 32), nn.Linear(32, 1)
    openness = nn.Parameter(torch.full((169 + 32,), 1.0))

    def terms(rows):
        noise = torch.rand(len(rows), len(openness)).logit(1e-6)
        gates = (1.2 * (1.5 * (openness + noise)).sigmoid() - 0.1).clamp(0, 1)
        hidden = first(faces[rows] * gates[:, :169]).relu() * gates[:, 169:]
        is_open = (openness + math.log(11) / 1.5).sigmoid()
        return {
            "main": F.binary_cross_entropy_with_logits(last(hidden)[:, 0], is_face[rows]),
            "pixel_density": is_open[:169].mean(),
            "unit_density": is_open[169:].mean(),
        }

    weights = [*first.parameters(), *last.parameters()]
    optimizer = torch.optim.AdamW(
        [{"params": weights, "weight_decay": 0.3}, {"params": [openness], "lr": 3e-2}],
        lr=3e-3,
        weight_decay=0.0,
    )
    everyone = torch.arange(200).repeat(10)
    return Run(optimizer, lambda: terms(torch.randint(200, (32,))), lambda: terms(everyone))


@cache
def head_doses() -> tuple[Tensor, Tensor, Tensor]:
    """Dose per beamlet (7 beams of 20) in the Shepp-Logan head's tumour and two ventricles."""
    grey = (images.shepp_logan_phantom()[::5, ::5] * 10).round().astype(int)
    regions = measure.regionprops(measure.label(grey + 1, connectivity=1))
    inside = [r for r in regions if min(r.bbox) > 0 and r.area < 600]
    inside.sort(key=lambda r: -r.area)
    left, tumour, right = sorted(inside[:3], key=lambda r: r.centroid[1])
    angle = torch.arange(7) * 2 * math.pi / 7

    def dose(region):
        spot = torch.tensor(region.coords - tumour.centroid, dtype=torch.float32)
        depth = spot @ torch.stack([angle.cos(), angle.sin()])
        aside = spot @ torch.stack([-angle.sin(), angle.cos()])
        spread = (-((aside[..., None] - torch.linspace(-14, 14, 20)) / 2).square()).exp()
        return (400 * spread * (-0.015 * depth[..., None]).exp()).flatten(1)

    return dose(tumour), dose(left), dose(right)


def radiotherapy() -> Run:
    """Give the tumour 60 Gy under three coupled caps, in units far apart. No batch noise."""
    tumour, left, right = head_doses()
    raw = nn.Parameter(0.3 * torch.randn(7, 20))

    def terms():
        fluence = 0.01 * F.softplus(raw)
        beamlets = fluence.flatten()
        return {
            "main": (tumour @ beamlets - 60).square().mean(),
            "left_mean_gy": (left @ beamlets).mean(),
            "right_square_gy": (right @ beamlets).square().mean(),
            "modulation": fluence.diff(dim=1).square().mean(),
        }

    optimizer = torch.optim.RMSprop([raw], 2e-2)
    return Run(optimizer, terms, terms, lr_scheduler.ExponentialLR(optimizer, 0.997))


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
    Task(
        "protected_classes",
        1100,
        {
            name: Goal("at_most", cap)
            for name, cap in zip(CLASSES, (0.15, 0.5, 0.25, 0.6, 0.2, 0.35, 0.3, 0.4), strict=True)
        },
        protected_classes,
    ),
    Task(
        "early_exit",
        2500,
        {"cost": Goal("at_most", 1100.0), "weights": Goal("at_most", 0.13)},
        early_exit,
    ),
    Task(
        "gate_pruning",
        800,
        {"pixel_density": Goal("at_most", 0.1), "unit_density": Goal("at_most", 0.3)},
        gate_pruning,
    ),
    Task(
        "radiotherapy",
        1000,
        {
            "left_mean_gy": Goal("at_most", 15.0),
            "right_square_gy": Goal("at_most", 400.0),
            "modulation": Goal("at_most", 2.5e-6),
        },
        radiotherapy,
    ),
]

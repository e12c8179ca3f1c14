"""Tasks whose losses are code lengths and likelihoods, in units far from 1 or below 0."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from skimage import data as images
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..task import Goal, Run, Task
from ._parts import camera_patches, draw, sampled


def tiles(image: np.ndarray) -> Tensor:
    """A grey image cut into flat squares of 4 x 4 pixels, scaled to [0, 1]."""
    pixels = torch.tensor(image, dtype=torch.float32) / 255
    return pixels.unfold(0, 4, 4).unfold(1, 4, 4).reshape(-1, 16)


def bits(code: Tensor, log_width: Tensor) -> Tensor:
    """The mean length of a rounded code under a logistic prior."""
    far, width = code.abs(), log_width.exp()
    mass = ((0.5 - far) / width).sigmoid() - ((-0.5 - far) / width).sigmoid()
    return -(mass + 1e-9).log2().mean()


def transform_coding() -> Run:
    """The fewest bits for a distortion that is tightened as the run goes on."""
    x = camera_patches() / 255
    analysis, synthesis = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)
    log_width = nn.Parameter(torch.zeros(16))

    def terms(rows):
        code = 16 * analysis(x[rows]) + torch.rand(len(rows), 16) - 0.5
        return {
            "main": bits(code, log_width),
            "distortion": F.mse_loss(synthesis(code) / 16, x[rows]),
        }

    optimizer = torch.optim.Adam([analysis.weight, synthesis.weight, log_width], 1e-2)
    restarts = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 300, T_mult=2)
    return sampled(optimizer, terms, len(x), 128, restarts)


def image_codec() -> Run:
    """Transform coding at a bit-rate. Distortion is in 8-bit units; the step size drops late."""
    blocks = tiles(images.camera()) - 0.5
    analysis, synthesis = nn.Linear(16, 16), nn.Linear(16, 16)
    log_width = nn.Parameter(torch.zeros(16))

    def terms(x):
        code = 16 * analysis(x)
        code = code + torch.rand_like(code) - 0.5  # stands in for rounding
        return {
            "main": 255**2 * F.mse_loss(synthesis(code / 16), x),
            "bits_per_pixel": bits(code, log_width),
        }

    optimizer = torch.optim.Adam([*analysis.parameters(), *synthesis.parameters(), log_width], 1e-2)
    drop = lr_scheduler.MultiStepLR(optimizer, [1000], 0.1)
    return Run(optimizer, lambda: terms(draw(blocks, 64)), lambda: terms(blocks), drop)


def density_replay() -> Run:
    """Fit an autoregressive density to gravel, yet keep bricks likely. The target is negative."""
    new, old = (tiles(image) - 0.45 for image in (images.gravel(), images.brick()))
    predict = nn.Parameter(torch.zeros(16, 16))
    centre, log_spread = nn.Parameter(torch.zeros(16)), nn.Parameter(torch.zeros(16))

    def nats_per_pixel(x):
        surprise = (x - x @ predict.triu(1) - centre) / log_spread.exp()
        return (surprise.square() / 2 + log_spread).mean() + math.log(2 * math.pi) / 2

    def terms(fresh, replayed):
        return {"main": nats_per_pixel(fresh), "old_nll": nats_per_pixel(replayed)}

    optimizer = torch.optim.Adam([predict, centre, log_spread])
    cycle = lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=1200)
    return Run(
        optimizer, lambda: terms(draw(new, 32), draw(old, 16)), lambda: terms(new, old), cycle
    )


CODING = [
    Task(
        "transform_coding",
        2100,
        {"distortion": Goal("at_most", 4e-4, initial=2e-3, ramp_steps=1200)},
        transform_coding,
    ),
    Task("image_codec", 1300, {"bits_per_pixel": Goal("hold", 1.0)}, image_codec),
    Task("density_replay", 1200, {"old_nll": Goal("at_most", -2.35)}, density_replay),
]

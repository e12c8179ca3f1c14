"""Penalties that published training recipes add to a main loss, with those recipes' optimizers.

The two text tasks read scikit-learn's data set descriptions, so their numbers may shift with its
version.
"""

from __future__ import annotations

import math
import re
from functools import cache, partial

import torch
import torch.nn.functional as F
from skimage import data as images
from sklearn import datasets
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..task import Goal, Run, Task
from ._parts import averaged, digits, mlp, pick, same_for_all_seeds
from ._recipes import clipped, floored_cosine


@cache
def prose() -> Tensor:
    """Some ten thousand characters of English: 0 is a space, 1 to 26 are the letters."""
    names = ("iris", "wine", "digits", "diabetes", "breast_cancer", "linnerud")
    text = " ".join(getattr(datasets, f"load_{name}")().DESCR for name in names)
    return torch.tensor([max(ord(c) - 96, 0) for c in re.sub("[^a-z]+", " ", text.lower())])


def lm_z_loss() -> Run:
    """A pre-norm transformer with PaLM's z-loss: AdamW, clipping, long warm-up, cosine decay."""
    windows, width = prose().unfold(0, 17, 1), 32
    token, place = nn.Embedding(27, width), nn.Parameter(0.02 * torch.randn(16, width))
    qkv, merge = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
    feed, head = mlp(width, 64, width, act=nn.GELU), nn.Linear(width, 27, bias=False)
    norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
    for layer in (token, qkv, merge, feed[0], feed[2], head):
        nn.init.normal_(layer.weight, std=0.02)

    def terms(text):
        h = token(text[:, :-1]) + place
        q, k, v = qkv(norms[0](h)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + merge(mixed.transpose(1, 2).flatten(2))
        logits = head(norms[2](h + feed(norms[1](h)))).flatten(0, 1)
        return {
            "main": F.cross_entropy(logits, text[:, 1:].flatten()),
            "z_loss": logits.logsumexp(1).square().mean(),
        }

    parameters = [place, *nn.ModuleList([token, qkv, merge, feed, head, norms]).parameters()]
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, 6e-3, betas=(0.9, 0.95), fused=True)
    clipped(optimizer, 1.0)
    return Run(
        optimizer,
        lambda: terms(*pick(16, windows)),
        torch.no_grad()(lambda: terms(windows[::16])),
        floored_cosine(optimizer, 1000, 0.2, 0.1),
    )


def moe_balance() -> Run:
    """A Switch layer, top 1 of 8, in a letter model. The balance loss is 1 at an even load."""
    windows, experts = prose().unfold(0, 4, 1), 8
    embed = nn.Sequential(nn.Embedding(27, 8), nn.Flatten(), nn.Linear(24, 24), nn.LayerNorm(24))
    router, head = nn.Linear(24, experts), nn.Linear(24, 27)
    up, down = nn.Linear(24, experts * 16), nn.Linear(experts * 16, 24, bias=False)
    nn.init.normal_(router.weight, std=0.02)

    def terms():
        (text,) = pick(128, windows)
        h = embed(text[:, :-1])
        chances = router(h).softmax(1)
        chosen = F.one_hot(chances.argmax(1), experts).float()
        hidden = up(h).relu().unflatten(1, (experts, -1)) * (chances * chosen)[..., None]
        return {
            "main": F.cross_entropy(head(h + down(hidden.flatten(1))), text[:, -1]),
            "balance": experts * chosen.mean(0) @ chances.mean(0),
        }

    model = nn.ModuleList([embed, router, up, down, head])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.1, fused=True)
    clipped(optimizer, 1.0)
    inverse_root = lr_scheduler.LambdaLR(
        optimizer, lambda t: min((t + 1) / 100, (100 / (t + 1)) ** 0.5)
    )
    return Run(optimizer, terms, averaged(terms, 30), inverse_root)


@cache
def photo_patches() -> Tensor:
    photo = torch.tensor(images.astronaut()[::2, ::2], dtype=torch.float32) / 127.5 - 1
    return photo.unfold(0, 4, 2).unfold(1, 4, 2).reshape(-1, 48)


def vq_code_use() -> Run:
    """A VQ-VAE with 64 codes keeps up the perplexity of a batch's mean soft assignment."""
    patches = photo_patches()
    encoder, decoder = mlp(48, 32, 4), mlp(4, 32, 48)
    book = nn.Parameter((2 * torch.rand(64, 4) - 1) / 64)

    def terms():
        (x,) = pick(128, patches)
        z = encoder(x)
        distance = z.square().sum(1, keepdim=True) - 2 * z @ book.T + book.square().sum(1)
        code = book[distance.argmin(1)]
        pull = F.mse_loss(code, z.detach()) + 0.25 * F.mse_loss(z, code.detach())
        use = (-distance / 0.03).softmax(1).mean(0)
        return {
            "main": F.mse_loss(decoder(z + (code - z).detach()), x) + pull,
            "perplexity": (-use @ (use + 1e-8).log()).exp(),
        }

    parameters = [book, *encoder.parameters(), *decoder.parameters()]
    optimizer = torch.optim.Adam(parameters, 3e-3, betas=(0.9, 0.99), fused=True)
    schedule = floored_cosine(optimizer, 1500, 0.02, 0.05)
    return Run(optimizer, terms, averaged(terms, 30), schedule)


def vicreg_covariance() -> Run:
    """VICReg on shifted, noisy digits. Invariance and variance keep their weights of 25."""
    x, _ = digits()
    framed = F.pad(x.view(-1, 8, 8), (1, 1, 1, 1))
    shifted = framed.unfold(1, 8, 1).unfold(2, 8, 1).reshape(-1, 9, 64)
    net = nn.Sequential(
        nn.Linear(64, 64),
        nn.BatchNorm1d(64, track_running_stats=False),
        nn.ReLU(),
        nn.Linear(64, 16),
    )
    batch, off_diagonal = 128, 1 - torch.eye(16)

    def terms():
        views = shifted[torch.randint(len(x), (batch,)), torch.randint(9, (2, batch))].flatten(0, 1)
        z = net(views + 0.1 * torch.randn_like(views)).view(2, batch, 16)
        centred = z - z.mean(1, keepdim=True)
        moments = centred.mT @ centred / (batch - 1)
        spread = (moments.diagonal(dim1=1, dim2=2) + 1e-4).sqrt()
        return {
            "main": 25 * F.mse_loss(z[0], z[1]) + 25 * (1 - spread).relu().mean(),
            "covariance": (moments * off_diagonal).square().sum() / 16,
        }

    optimizer = torch.optim.AdamW(net.parameters(), 5e-3, weight_decay=1e-2, fused=True)
    schedule = floored_cosine(optimizer, 1200, 0.05, 0.01)
    return Run(optimizer, terms, averaged(terms, 30), schedule)


def ray_weights(optical_depth: Tensor) -> Tensor:
    behind = optical_depth.cumsum(1)
    return (optical_depth - behind).exp() - (-behind).exp()


@cache
def flatland_views() -> tuple[Tensor, Tensor, Tensor]:
    """Where rays start, their 2.4-long spans and their colours: six cameras around three discs."""
    around = (torch.arange(6) * math.pi / 3).repeat_interleave(128)
    heading = around + math.pi + torch.linspace(-0.45, 0.45, 128).repeat(6)
    camera, ahead = (torch.stack([a.cos(), a.sin()], 1) for a in (around, heading))
    start, span = 2 * camera + 0.8 * ahead, 2.4 * ahead
    points = start[:, None] + torch.linspace(0, 1, 200)[:, None] * span[:, None]
    centres = torch.tensor([[-0.4, -0.2], [0.4, -0.3], [0.1, 0.45]])
    inside = ((points[:, :, None] - centres).norm(dim=3) < torch.tensor([0.35, 0.22, 0.28])).float()
    paint = inside @ (0.15 + 0.6 * torch.eye(3)) + 0.15 * (9 * points.sum(2, keepdim=True)).sin()
    return start, span, (ray_weights(2 * inside.sum(2))[..., None] * paint).sum(1)


def flatland_nerf() -> Run:
    """A 2-D radiance field with Fourier features and mip-NeRF 360's distortion loss."""
    rays, samples = flatland_views(), 32
    waves = torch.cat([2**octave * math.pi / 2 * torch.eye(2) for octave in range(4)], 1)
    field, edges = mlp(16, 32, 32, 4), torch.arange(samples) / samples
    gaps = (edges[:, None] - edges).abs() + torch.eye(samples) / (3 * samples)

    def terms(start, span, colour):
        along = edges + torch.rand(len(start), samples) / samples
        phase = (start[:, None] + along[..., None] * span[:, None]) @ waves
        raw = field(torch.cat([phase.sin(), phase.cos()], 2))
        weights = ray_weights(F.softplus(raw[..., 0] - 3))
        return {
            "main": F.mse_loss((weights[..., None] * raw[..., 1:].sigmoid()).sum(1), colour),
            "distortion": (weights @ gaps * weights).sum(1).mean(),
        }

    optimizer = torch.optim.Adam(field.parameters(), 1e-2, betas=(0.9, 0.99), eps=1e-15, fused=True)
    decay = lr_scheduler.ExponentialLR(optimizer, 0.1 ** (1 / 1500))
    every_ray = torch.no_grad()(lambda: terms(*rays))
    return Run(optimizer, lambda: terms(*pick(48, *rays)), every_ray, decay)


@partial(same_for_all_seeds, seed=2718)
def cell_counts() -> tuple[Tensor, Tensor]:
    """Counts of 160 genes in 1,500 cells from each of two labs, and each gene's mean."""
    kinds = torch.randn(5, 3)[torch.randint(5, (2, 1500))] + 0.4 * torch.randn(2, 1500, 3)
    labs = torch.tensor([-0.06, 0.06]).view(2, 1, 1) * torch.randn(160)
    log_rate = 1.5 + 0.5 * torch.randn(160) + kinds @ (0.06 * torch.randn(3, 160)) + labs
    counts = torch.poisson(log_rate.exp())
    return counts, counts.mean((0, 1))


def cell_integration() -> Run:
    """A single-cell count model that mixes two labs, by MMD between their codes.

    The loss is in the hundreds of nats a cell. Nearly all of it is Poisson noise.
    """
    counts, typical = cell_counts()
    inputs = (counts - typical) / typical.sqrt()
    log_factorials = (counts + 1).lgamma().sum(2)
    encoder, decoder = mlp(160, 32, 8), nn.Linear(4, 160)
    nn.init.normal_(decoder.weight, std=0.02)
    decoder.bias.data = typical.log()
    side = torch.tensor([1.0, -1.0]).repeat_interleave(48) / 48

    def terms():
        cells = torch.arange(2).repeat_interleave(48), torch.randint(1500, (96,))
        mean, log_var = encoder(inputs[cells]).chunk(2, 1)
        z = mean + (log_var / 2).exp() * torch.randn_like(mean)
        log_rate, length = decoder(z), z.square().sum(1)
        nll = (log_rate.exp() - counts[cells] * log_rate).sum(1) + log_factorials[cells]
        prior = (mean.square() + log_var.exp() - log_var - 1).sum(1) / 2
        kernel = ((2 * z @ z.T - length - length[:, None]) / 8).exp()
        return {"main": (nll + prior).mean(), "mmd": side @ kernel @ side}

    parameters = [*encoder.parameters(), *decoder.parameters()]
    optimizer = torch.optim.Adam(parameters, 3e-3, eps=0.01, weight_decay=1e-6, fused=True)
    return Run(optimizer, terms, averaged(terms, 60))


REGULARISERS = [
    Task("lm_z_loss", 1000, {"z_loss": Goal("at_most", 6.05)}, lm_z_loss),
    Task("moe_balance", 1200, {"balance": Goal("at_most", 1.3)}, moe_balance),
    Task("vq_code_use", 1500, {"perplexity": Goal("at_least", 54.5)}, vq_code_use),
    Task("vicreg_covariance", 1200, {"covariance": Goal("hold", 4.3)}, vicreg_covariance),
    Task("flatland_nerf", 1500, {"distortion": Goal("at_most", 0.0107)}, flatland_nerf),
    Task("cell_integration", 1800, {"mmd": Goal("at_most", 0.103)}, cell_integration),
]

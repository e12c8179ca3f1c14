"""The six tasks that only judge `Tune`: four here, and two that fine-tune a pretrained model."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from .pretrained import language_model, vision_backbone
from .task import Task, draw, held_out

SGD = partial(torch.optim.SGD, momentum=0.9)


def segmentation(seed):
    """Discs in noise from 6 roughly labelled images, and a second head that denoises 200 others.

    A convolutional network with BatchNorm, trained by SGD.
    """
    torch.manual_seed(seed)
    grid = torch.stack(torch.meshgrid(*[torch.arange(12.0)] * 2, indexing="ij"))
    distance = (grid - 2 - 8 * torch.rand(506, 2, 1, 1)).norm(dim=1, keepdim=True)
    mask = (distance < 2 + 2.5 * torch.rand(506, 1, 1, 1)).float()
    image, again = mask + 0.9 * torch.randn(2, *mask.shape)
    rough = torch.where(torch.rand(6, 1, 12, 12) < 0.1, 1 - mask[:6], mask[:6])
    model = nn.Sequential(
        *(nn.Conv2d(1, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU()),
        *(nn.Conv2d(12, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU()),
        nn.Conv2d(12, 2, 3, padding=1),
    )
    loss = F.binary_cross_entropy_with_logits

    def terms(gen):
        x, y = draw(gen, 4, image[:6], rough)
        u, target = draw(gen, 4, image[6:206], again[6:206])
        output = model(torch.cat([x, u]))
        return [loss(output[:4, :1], y), F.mse_loss(output[4:, 1:], target)]

    splits = (image[206:306], mask[206:306]), (image[306:], mask[306:])
    held = held_out(lambda x: model(x)[:, :1], loss, *splits, batch=8)
    return Task(model, terms, *held, {"denoising": 0.5}, 0.03, 500, SGD)


def recommender(seed):
    """Matrix factorisation from 3,000 ratings, with a ridge and a pull between friends.

    The learning rate is constant.
    """
    torch.manual_seed(seed)
    circle = torch.arange(240) % 12
    tastes = torch.randn(12, 4)[circle] + 0.4 * torch.randn(240, 4)
    ratings = tastes @ torch.randn(4, 120) / 2 + 0.5 * torch.randn(240, 120)
    cells = torch.randperm(240 * 120)[:8000]
    pairs, rating = torch.stack([cells // 120, cells % 120], 1), ratings.flatten()[cells]
    one = torch.randint(240, (1200,))
    stranger = torch.rand(1200) < 0.15
    other = (one + torch.where(stranger, 1, 12) * torch.randint(1, 20, (1200,))) % 240
    users, items = model = nn.ModuleList([nn.Embedding(240, 12), nn.Embedding(120, 12)])
    for table in model:
        nn.init.normal_(table.weight, std=0.1)

    def predict(pairs):
        return (users(pairs[:, 0]) * items(pairs[:, 1])).sum(1)

    def terms(gen):
        (x, y), (a, b) = draw(gen, 256, pairs[:3000], rating[:3000]), draw(gen, 128, one, other)
        ridge = users.weight.square().mean() + items.weight.square().mean()
        return [F.mse_loss(predict(x), y), ridge, F.mse_loss(users(a), users(b))]

    splits = (pairs[3000:4500], rating[3000:4500]), (pairs[4500:], rating[4500:])
    held = held_out(predict, F.mse_loss, *splits, batch=256)
    return Task(model, terms, *held, {"ridge": -0.5, "friends": 0}, 0.02, 800, last_lr=1)


def domain_shift(seed):
    """A classifier whose shortcut fails in a new domain, and a penalty on features that differ.

    The penalty compares the features' means and covariances with those of unlabelled inputs from
    the new domain, where the model is judged. It has dropout, and is trained by AdamW.
    """
    torch.manual_seed(seed)
    y = torch.randint(4, (7400,))
    signal = torch.randn(4, 10)[y] + torch.randn(7400, 10)
    shortcut = 0.5 * torch.randn(4, 6)[y] + 0.5 * torch.randn(7400, 6)
    shortcut[4000:] = 1 + 2 * torch.randn(3400, 6)
    x = torch.cat([signal, shortcut], 1) @ torch.linalg.qr(torch.randn(16, 16))[0]
    trunk = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.Tanh())
    model = nn.Sequential(trunk, nn.Dropout(0.1), nn.Linear(16, 4))

    def terms(gen):
        (a, b), (u,) = draw(gen, 96, x[:4000], y[:4000]), draw(gen, 96, x[4000:6000])
        old, new = trunk(torch.cat([a, u])).split(96)
        gap = F.mse_loss(old.mean(0), new.mean(0)) + F.mse_loss(old.T.cov(), new.T.cov())
        return [F.cross_entropy(model[1:](old), b), gap]

    held = held_out(model, F.cross_entropy, (x[6000:6300], y[6000:6300]), (x[6300:], y[6300:]))
    adamw = partial(torch.optim.AdamW, fused=True)
    return Task(model, terms, *held, {"alignment": 2.5}, 3e-3, 700, adamw)


def pendulum(seed):
    """A damped pendulum's next state from 40 noisy pairs, with a true prior and a false one.

    Its motion is symmetric about the rest position, and does not keep its energy.
    """
    torch.manual_seed(seed)
    state = after = torch.randn(1240, 2) * torch.tensor([1.3, 1.0]) + torch.tensor([0.5, 0.0])
    for _ in range(40):
        angle, speed = after.unbind(1)
        after = after + 0.02 * torch.stack([speed, -3 * angle.sin() - 0.8 * speed], 1)
    noisy = after + 0.2 * torch.randn(1240, 2)
    model = nn.Sequential(
        nn.Linear(2, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 2)
    )

    def energy(x):
        return x[:, 1].square() / 2 - 3 * x[:, 0].cos()

    def terms(gen):
        (x, y), u = draw(gen, 20, state[:40], noisy[:40]), 1.3 * torch.randn(20, 2, generator=gen)
        fitted, ahead, mirrored = model(torch.cat([x, u, -u])).split(20)
        priors = [F.mse_loss(ahead, -mirrored), F.mse_loss(energy(ahead), energy(u))]
        return [F.mse_loss(fitted, y), *priors]

    held = held_out(model, F.mse_loss, (state[40:240], noisy[40:240]), (state[240:], after[240:]))
    return Task(model, terms, *held, {"symmetry": 0, "energy": -2}, 1e-2, 800)


TASKS = (segmentation, recommender, domain_shift, pendulum, language_model, vision_backbone)

"""Policies, controllers, portfolios and physical models, each under limits of its own field."""

from __future__ import annotations

import math
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..task import Goal, Run, Task
from ._parts import digit_classifier, digits, mlp, same_for_all_seeds, sampled, shuffled
from ._recipes import clipped, warm_cosine


def dpo_likelihood() -> Run:
    """DPO lowers the chosen answers' likelihood along with the rejected ones'. Keep it up."""
    x, y = digits()
    policy = deepcopy(digit_classifier())
    pairs = torch.stack([y, (y + torch.randint(1, 4, y.shape)) % 10], 1)
    pairs = torch.where(torch.rand(len(y), 1) < 0.2, pairs.flip(1), pairs)  # raters disagree
    reference = policy(x).detach().log_softmax(1).gather(1, pairs)

    def terms(rows):
        log_p = policy(x[rows]).log_softmax(1).gather(1, pairs[rows])
        chosen, rejected = (log_p - reference[rows]).unbind(1)
        return {"main": F.softplus(0.1 * (rejected - chosen)).mean(), "chosen": log_p[:, 0].mean()}

    optimizer = clipped(torch.optim.RMSprop(policy.parameters(), 2e-3), 10.0)
    return shuffled(optimizer, terms, 1792, 64, lr_scheduler.LinearLR(optimizer, 0.1, 1, 30))


@same_for_all_seeds
def logged_control() -> tuple[Tensor, Tensor, Tensor]:
    """States, the best two-dimensional action in each, and a timid operator's noisy action."""
    states = torch.randn(2048, 6)
    best = 0.8 * (states @ torch.randn(6, 2) / 2).tanh()
    return states, best, 0.3 * best + 0.1 * torch.randn(2048, 2)


def sac_temperature() -> Run:
    """A squashed Gaussian actor climbs a critic that is still learning, at an entropy of -2."""
    states, best, _ = logged_control()
    actor, critic = mlp(6, 24, 4), mlp(8, 32, 1, act=nn.SiLU)
    fitting = torch.optim.Adam(critic.parameters(), 1e-2)

    def act(rows):
        mean, log_std = actor(states[rows]).chunk(2, 1)
        noise = torch.randn_like(mean)
        action = (mean + log_std.exp() * noise).tanh()
        spread = log_std + noise.square() / 2 + (1 + 1e-6 - action.square()).log()
        return action, spread.sum(1).mean() + math.log(2 * math.pi)

    def value(rows, action):
        return critic(torch.cat([states[rows], action], 1)).squeeze(1)

    def reward(rows, action):
        return -(action - best[rows]).square().sum(1)

    def batch_terms():
        rows = torch.randint(len(states), (128,))
        action, entropy = act(rows)
        replayed = (action.detach() + 0.4 * torch.randn_like(action)).clamp(-1, 1)
        fitting.zero_grad()
        F.mse_loss(value(rows, replayed), reward(rows, replayed)).backward()
        fitting.step()
        return {"main": -value(rows, action).mean(), "entropy": entropy}

    def full_terms():
        rows = torch.arange(len(states))
        action, entropy = act(rows)
        return {"main": -reward(rows, action).mean(), "entropy": entropy}

    return Run(torch.optim.Adam(actor.parameters(), 5e-3), batch_terms, full_terms)


def cloning_limit() -> Run:
    """Offline control as in TD3+BC: earn a large return, but stay near the logged actions."""
    states, best, logged = logged_control()
    actor = nn.Sequential(nn.Linear(6, 2), nn.Tanh())

    def terms(rows):
        action = actor(states[rows])
        value = 100 * (-(action - best[rows]).square().sum(1)).exp()
        return {"main": -value.mean(), "cloning": F.mse_loss(action, logged[rows])}

    return sampled(torch.optim.Adamax(actor.parameters(), 2e-3), terms, len(states), 8)


@same_for_all_seeds
def equities() -> tuple[Tensor, Tensor, Tensor]:
    """Monthly returns of 30 stocks, their exposures to two factors, and their green scores."""
    exposure = torch.tensor([1.0, 0.0]) + torch.randn(30, 2) * torch.tensor([0.3, 0.5])
    green = torch.rand(30)
    premium = exposure @ torch.tensor([0.008, 0.004]) - 0.004 * green + 0.001 * torch.randn(30)
    shocks = 0.03 * torch.randn(1024, 2) @ exposure.T + 0.04 * torch.randn(1024, 30)
    return premium + shocks - shocks.mean(0), exposure, green


def fund_mandate() -> Run:
    """The highest return under a mandate of five limits, of every kind and in different units."""
    returns, exposure, green = equities()
    scores = nn.Parameter(0.1 * torch.randn(30))

    def terms(rows):
        holdings = scores.softmax(0)
        beta, style = holdings @ exposure
        return {
            "main": -(returns[rows] @ holdings).mean(),
            "beta": beta,
            "style": style,
            "green": 100 * holdings @ green,
            "concentration": holdings @ holdings,
            "first_sector": holdings[:10].sum(),
        }

    optimizer = torch.optim.Adam([scores], 2e-2)
    return shuffled(optimizer, terms, 1024, 128, lr_scheduler.CosineAnnealingLR(optimizer, 1200))


def control_effort() -> Run:
    """Steer a pendulum to rest by gradients through its motion, on a budget of torque."""
    starts = torch.cartesian_prod(torch.linspace(-1.5, 1.5, 16), torch.linspace(-1, 1, 16))
    controller = mlp(2, 8, 1, act=nn.Tanh)

    def terms(rows):
        angle, speed = starts[rows].split(1, 1)
        angles, torques = [], []
        for _ in range(6):
            torques.append(controller(torch.cat([angle, speed], 1)))
            speed = speed + 0.3 * (torques[-1] - angle.sin())
            angle = angle + 0.3 * speed
            angles.append(angle)
        return {
            "main": torch.cat(angles).square().mean(),
            "effort": torch.cat(torques).square().mean(),
        }

    optimizer = clipped(torch.optim.SGD(controller.parameters(), 0.1, momentum=0.9), 0.5)
    return sampled(optimizer, terms, len(starts), 32, warm_cosine(optimizer, 10, 240))


def oscillator_pinn() -> Run:
    """Fit noisy readings of a spring, while the residual of its equation of motion stays small."""
    times = torch.linspace(-1, 1, 24)[:, None]
    readings = (3 * times).cos() + 0.3 * (9 * times).sin()  # with a hum that is not the spring's
    stencil = torch.tensor([-0.05, 0.0, 0.05])[:, None, None]
    model = mlp(1, 24, 1, act=nn.Tanh)
    nn.init.normal_(model[0].weight, std=4.0)
    nn.init.normal_(model[0].bias, std=2.0)

    def terms(points):
        before, here, after = model(points + stencil)
        residual = (before - 2 * here + after) / 0.05**2 + 9 * here
        return {"main": F.mse_loss(model(times), readings), "residual": residual.square().mean()}

    optimizer = torch.optim.Adam(model.parameters(), 2e-2, betas=(0.9, 0.99))
    return Run(
        optimizer,
        lambda: terms(2 * torch.rand(64, 1) - 1),
        lambda: terms(torch.linspace(-1, 1, 512)[:, None]),
        lr_scheduler.CosineAnnealingLR(optimizer, 900),
    )


MANDATE = {
    "beta": Goal("hold", 1.0),
    "style": Goal("hold", 0.0, scale=0.5),
    "green": Goal("at_least", 60.0),
    "concentration": Goal("at_most", 0.07),
    "first_sector": Goal("hold", 0.3),
}

DECISIONS = [
    Task("dpo_likelihood", 280, {"chosen": Goal("at_least", -1.2)}, dpo_likelihood),
    Task("sac_temperature", 700, {"entropy": Goal("at_least", -2.0)}, sac_temperature),
    Task("cloning_limit", 2200, {"cloning": Goal("at_most", 0.05)}, cloning_limit),
    Task("fund_mandate", 1200, MANDATE, fund_mandate),
    Task("control_effort", 240, {"effort": Goal("at_most", 0.25)}, control_effort),
    Task("oscillator_pinn", 900, {"residual": Goal("at_most", 2.5)}, oscillator_pinn),
]

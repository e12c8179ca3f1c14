"""Limits on what a model may cost, forget or risk."""

from __future__ import annotations

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..task import Goal, Run, Task
from ._parts import averaged, digits, mlp, pick, same_for_all_seeds
from ._recipes import clipped


def cnn_flops() -> Run:
    """MorphNet: a lasso on each channel's BatchNorm scale, priced at the kFLOPs that it costs."""
    x, y = digits()
    x = x.view(-1, 1, 8, 8)
    first, second = (nn.BatchNorm2d(width, track_running_stats=False) for width in (8, 16))
    net = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1, bias=False), first, nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2, padding=1, bias=False), second, nn.ReLU()),
        *(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64, 10)),
    )
    first_price, second_price = 2e-3 * 9 * (64 + 16 * 16), 2e-3 * (9 * 16 * 8 + 40)

    def terms():
        images, labels = pick(32, x, y)
        lasso = first_price * first.weight.abs().sum() + second_price * second.weight.abs().sum()
        return {"main": F.cross_entropy(net(images), labels), "kflops": lasso}

    optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    steps = 600
    drops = lr_scheduler.MultiStepLR(optimizer, [steps // 2, steps * 3 // 4], 0.1)
    return Run(optimizer, terms, averaged(terms, 30), drops)


def classify(theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A 64-32-10 network kept in one 74-by-32 matrix: its logits, hidden units and last layer."""
    first, last = theta.split([64, 10])
    hidden = (x @ first).relu()
    return F.linear(hidden, last), hidden, last


@torch.no_grad()
def fisher(theta: Tensor, x: Tensor) -> Tensor:
    """The exact diagonal of that network's Fisher information."""
    logits, hidden, last = classify(theta, x)
    p = logits.softmax(1)
    at_hidden = (p @ last.square() - (p @ last).square()) * (hidden > 0)
    return torch.cat([x.square().T @ at_hidden, (p * (1 - p)).T @ hidden.square()]) / len(x)


@partial(same_for_all_seeds, seed=2718)
def first_lesson() -> tuple[Tensor, list[Tensor]]:
    """The network after plain digits, and two pixel-permuted copies of them."""
    x, y = digits()
    theta = nn.Parameter(0.15 * torch.randn(74, 32))
    optimizer = torch.optim.SGD([theta], 0.05, momentum=0.9)
    for _ in range(300):
        images, labels = pick(64, x, y)
        optimizer.zero_grad()
        F.cross_entropy(classify(theta, images)[0], labels).backward()
        optimizer.step()
    return theta.detach(), [x[:, torch.randperm(64)] for _ in range(2)]


def ewc_switch() -> Run:
    """Online EWC on permuted digits. Half way the data change and the anchor moves to the model."""
    x, y = digits()
    anchor, (now, later) = first_lesson()
    theta, importance, clock = nn.Parameter(anchor.clone()), fisher(anchor, x), itertools.count(1)

    def terms(images, labels):
        return {
            "main": F.cross_entropy(classify(theta, images)[0], labels),
            "ewc": (importance * (theta - anchor).square()).sum() / 2,
        }

    def after_step(*_):
        nonlocal now, anchor, importance
        if next(clock) == 6000 // 2:
            anchor, importance, now = theta.detach().clone(), importance + fisher(theta, now), later

    optimizer = torch.optim.SGD([theta], 0.01, momentum=0.9)
    optimizer.register_step_post_hook(after_step)
    return Run(optimizer, lambda: terms(*pick(32, now, y)), lambda: terms(now, y))


def adversarial_clean() -> Run:
    """Fast adversarial training (random start, one signed step, cyclic SGD); clean loss capped."""
    x, y = digits()
    layers, radius = mlp(64, 64, 10), 0.3
    centre = x.mean(0)

    def net(images):
        return layers((images - centre) / 0.3)

    def terms(images, labels):
        nudge = (radius * (2 * torch.rand_like(images) - 1)).requires_grad_()
        (slope,) = torch.autograd.grad(F.cross_entropy(net(images + nudge), labels), nudge)
        nudge = (nudge.detach() + 1.25 * radius * slope.sign()).clamp(-radius, radius)
        return {
            "main": F.cross_entropy(net((images + nudge).clamp(0, 1)), labels),
            "clean": F.cross_entropy(net(images), labels),
        }

    optimizer = torch.optim.SGD(layers.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    half = 2000 // 2
    triangle = lr_scheduler.LambdaLR(optimizer, lambda t: 1 - abs(t + 0.5 - half) / half)
    return Run(optimizer, lambda: terms(*pick(128, x, y)), lambda: terms(x, y), triangle)


def safe_policy() -> Run:
    """A constrained policy gradient: drive far, with a cap on the summed excess speed.

    "main" is the return given up against a par, so it ends near 0 and a batch has either sign.
    Both terms take their values from the rollouts and their gradients from the score function.
    """
    policy, log_std = mlp(3, 32, 1, act=nn.Tanh), nn.Parameter(torch.tensor(-0.7))
    horizon, par = 10, 7.2

    def terms(episodes):
        with torch.no_grad():
            limit, hill = 0.5 + torch.rand(episodes), 0.1 * torch.randn(episodes)
            speed, trace = torch.rand(episodes), []
            for jitter, gust in torch.randn(horizon, 2, episodes):
                state = torch.stack([speed - 1, limit - 1, 5 * hill], 1)
                throttle = policy(state)[:, 0] + log_std.exp() * jitter
                speed = 0.7 * speed + 0.5 * throttle - hill + 0.15 * gust
                trace.append((state, throttle, speed))
            states, throttles, speeds = map(torch.stack, zip(*trace, strict=True))
        log_p = -((throttles - policy(states)[..., 0]) / log_std.exp()).square() / 2 - log_std
        score = log_p - log_p.detach()

        def expected(per_step):
            to_go = per_step.flip(0).cumsum(0).flip(0)
            advantage = to_go - to_go.mean(1, keepdim=True)
            return to_go[0].mean() + (advantage * score).sum(0).mean()

        return {
            "main": par - expected(speeds - 0.5 * throttles.square()),
            "speeding": expected((speeds - limit).relu()),
        }

    optimizer = torch.optim.Adam([log_std, *policy.parameters()], 5e-3, eps=1e-5, fused=True)
    clipped(optimizer, 0.5)
    anneal = lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 1000)
    return Run(optimizer, lambda: terms(64), torch.no_grad()(lambda: terms(2048)), anneal)


def ponder_budget() -> Run:
    """PonderNet-style halting. Each of up to six recurrent steps gets a noisy look at a digit."""
    x, y = digits()
    core, answer, halt = nn.RNN(64, 32), nn.Linear(32, 10), nn.Linear(32, 1)
    nn.init.constant_(halt.bias, -2.0)
    depth = torch.arange(1.0, 7.0)

    def terms(images, labels):
        states, _ = core(images - 0.3 + 0.6 * torch.randn(6, *images.shape))
        stop = halt(states[:-1])[..., 0]
        log_alive = F.pad(F.logsigmoid(-stop).cumsum(0), (0, 0, 1, 0))
        exits = (log_alive + F.pad(F.logsigmoid(stop), (0, 0, 0, 1))).exp()
        losses = F.cross_entropy(answer(states).flatten(0, 1), labels.repeat(6), reduction="none")
        return {"main": exits.flatten() @ losses / len(labels), "ponder": depth @ exits.mean(1)}

    parameters = nn.ModuleList([core, answer, halt]).parameters()
    optimizer = torch.optim.Adam(parameters, 3e-3, fused=True)
    clipped(optimizer, 1.0)
    return Run(optimizer, lambda: terms(*pick(64, x, y)), torch.no_grad()(lambda: terms(x, y)))


@partial(same_for_all_seeds, seed=2718)
def road_scenes() -> Tensor:
    return 2 * torch.rand(4096, 6) - 1


def motion_planner() -> Run:
    """A learned planner passes a parked car on a bend, under five coupled goals.

    Its coarse route cuts the corner. It plans twelve accelerations, 0.4 s apart, in metres.
    """
    scenes, tick = road_scenes(), 0.4
    net = mlp(6, 48, 48, 24, act=nn.SiLU)
    time = tick * torch.arange(1, 13)
    integrate = tick * (time - time[:, None] + tick / 2).clamp(min=0)

    def terms(scene):
        speed, wanted, offset, bend, car_x, car_y = scene.T[..., None]
        push, steer = (2 * net(scene)).chunk(2, 1)
        x = (8 + 2 * speed) * time + push @ integrate
        y = 0.8 * offset + steer @ integrate
        route, aside = 8 * bend * time / time[-1], y - 8 * bend * (time / time[-1]).square()
        gap = torch.hypot((x - 22 - 6 * car_x) / 4, aside + 0.5 - 0.3 * car_y)
        jerk = torch.cat([F.pad(push, (1, 0)), F.pad(steer, (1, 0))]).diff(dim=1) / tick
        return {
            "main": (0.2 * (x - (8 + 2 * wanted) * time).square() + (y - route).square()).mean(),
            "clearance": -(-3 * gap).logsumexp(1).mean() / 3,
            "off_lane": F.softplus(aside.abs() - 0.8, beta=5).mean(),
            "jerk": jerk.square().mean(),
            "sideways_accel": steer.square().mean(),
            "forward_accel": push.square().mean(),
        }

    optimizer = torch.optim.AdamW(net.parameters(), 5e-3, weight_decay=1e-2, fused=True)
    clipped(optimizer, 5.0)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, 1500, 1e-4)
    every_scene = torch.no_grad()(lambda: terms(scenes))
    return Run(optimizer, lambda: terms(*pick(64, scenes)), every_scene, cosine)


BUDGETS = [
    Task("cnn_flops", 600, {"kflops": Goal("at_most", 41.0)}, cnn_flops),
    Task("ewc_switch", 6000, {"ewc": Goal("at_most", 0.102)}, ewc_switch),
    Task("adversarial_clean", 2000, {"clean": Goal("at_most", 0.08)}, adversarial_clean),
    Task("safe_policy", 1000, {"speeding": Goal("at_most", 0.81)}, safe_policy),
    Task("ponder_budget", 900, {"ponder": Goal("hold", 3.65)}, ponder_budget),
    Task(
        "motion_planner",
        1500,
        {
            "clearance": Goal("at_least", 1.19),
            "off_lane": Goal("at_most", 0.104),
            "jerk": Goal("at_most", 1.27),
            "sideways_accel": Goal("at_most", 0.51),
            "forward_accel": Goal("hold", 0.53),
        },
        motion_planner,
    ),
]

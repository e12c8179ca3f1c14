"""Short runs that start from a trained model."""

from __future__ import annotations

import math
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..task import Goal, Run, Task
from ._parts import digit_classifier, digits, draw, kl_divergence, mlp, same_for_all_seeds, sampled
from ._text import manual, zen


def policy_kl() -> Run:
    """Chase a new reward, with warm-up, while the KL to the reference policy grows from 0."""
    x, y = digits()
    policy = deepcopy(digit_classifier())
    reference = policy(x).detach()
    reward = 5 * F.one_hot((y + 1) % 10) + 2 * F.one_hot(y) + torch.linspace(0, 1, 10) - 2

    def terms(rows):
        logits = policy(x[rows])
        return {
            "main": -(logits.softmax(1) * reward[rows]).sum(1).mean(),
            "kl": kl_divergence(logits, reference[rows]),
        }

    optimizer = torch.optim.AdamW(policy.parameters(), 2e-3)
    return sampled(optimizer, terms, len(x), 64, lr_scheduler.LinearLR(optimizer, 0.01, 1, 100))


def unlearning() -> Run:
    """Raise the loss on one class and keep the others. That loss has no ceiling, so it drifts.

    The main loss starts at 0 and stays near it.
    """
    x, y = digits()
    model = deepcopy(digit_classifier())
    kept, forgotten = x[y != 8], x[y == 8]
    before = model(kept).detach()

    def terms(rows):
        log_p = model(forgotten[rows % len(forgotten)]).log_softmax(1)
        return {
            "main": kl_divergence(before[rows], model(kept[rows])),
            "forget": -log_p[:, 8].mean(),
        }

    return sampled(torch.optim.Adam(model.parameters(), 5e-4), terms, len(kept), 128)


def distil_while_adapting() -> Run:
    """Adapt to shifted digits, while distilling the old model's answers on the old ones."""
    x, y = digits()
    shifted = x.view(-1, 8, 8).roll(1, dims=2).flatten(1)
    model = deepcopy(digit_classifier())
    teacher = model(x).detach()

    def terms(rows):
        return {
            "main": F.cross_entropy(model(shifted[rows]), y[rows]),
            "kl": kl_divergence(teacher[rows], model(x[rows])),
        }

    def warm_cosine(step):
        return min((step + 1) / 30, (1 + math.cos(math.pi * step / 400)) / 2)

    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
    return sampled(optimizer, terms, len(x), 128, lr_scheduler.LambdaLR(optimizer, warm_cosine))


def next_letter_loss(model: nn.Module, windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]), windows[:, -1])


@same_for_all_seeds
def memoriser() -> tuple[nn.Module, Tensor, Tensor]:
    """A character model, and the windows of the manual and of the poem that it has learnt."""
    keep, poem = manual()[:8000].unfold(0, 5, 1), zen().unfold(0, 5, 1)
    model = nn.Sequential(nn.Embedding(27, 12), nn.Flatten(), mlp(48, 64, 27, act=nn.Tanh))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(400):
        optimizer.zero_grad()
        next_letter_loss(model, torch.cat([draw(keep, 64), draw(poem, 64)])).backward()
        optimizer.step()
    return model, keep, poem


def forget_poem() -> Run:
    """Make a character model forget the Zen of Python. Too much weight and the ascent runs away."""
    original, keep, poem = memoriser()
    model = deepcopy(original)

    def terms(kept, dropped):
        return {"main": next_letter_loss(model, kept), "forget": next_letter_loss(model, dropped)}

    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    warm_up = lr_scheduler.LinearLR(optimizer, 0.05, total_iters=60)
    return Run(
        optimizer, lambda: terms(draw(keep, 64), draw(poem, 16)), lambda: terms(keep, poem), warm_up
    )


FINE_TUNING = [
    Task("policy_kl", 600, {"kl": Goal("at_most", 0.4)}, policy_kl),
    Task("unlearning", 400, {"forget": Goal("at_least", 3.0)}, unlearning),
    Task("distil_while_adapting", 400, {"kl": Goal("at_most", 0.1)}, distil_while_adapting),
    Task("forget_poem", 600, {"forget": Goal("at_least", 6.0)}, forget_poem),
]

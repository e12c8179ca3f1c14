"""Short runs that start from a trained model."""

from __future__ import annotations

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch.optim import lr_scheduler

from ..task import Goal, Run, Task
from ._parts import digit_classifier, digits, kl_divergence, sampled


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


FINE_TUNING = [
    Task("policy_kl", 600, {"kl": Goal("at_most", 0.4)}, policy_kl),
    Task("unlearning", 400, {"forget": Goal("at_least", 3.0)}, unlearning),
]

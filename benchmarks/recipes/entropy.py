"""A policy gradient above an entropy floor.

The policy sees a digit, and is rewarded for naming it. A wrong answer of 0 earns half as much, so
a policy that stops exploring early settles for that. Advantages are scaled by group, as in GRPO.
"""

import torch
from torch import nn

import setpoint as sp

from ._data import TRAINING, digits

STEPS, FLOOR = 1000, 0.5
BATCH, GROUP = 32, 8


class Bonus:
    """A constant entropy bonus, called as an `Objective` is."""

    def __init__(self, weight):
        self.weight = weight

    def __call__(self, terms):
        return terms["policy"] - self.weight * terms["entropy"]

    def step(self):
        pass


class AdaptiveBonus(Bonus):
    """Skywork-OR1's (He et al., 2025), at TRL's defaults. It is on only below the floor."""

    def __call__(self, terms):
        self.entropy = terms["entropy"].item()
        return terms["policy"] - self.weight * (self.entropy <= FLOOR) * terms["entropy"]

    def step(self):
        self.weight = min(max(self.weight + (0.005 if self.entropy <= FLOOR else -0.005), 0), 1)


def steered(floor):
    return sp.Objective({"policy": 1.0, "entropy": sp.AtLeast(floor)})


ARMS = {
    "Constant bonus, 0.1": lambda: Bonus(0.1),
    "Constant bonus, 0.5": lambda: Bonus(0.5),
    "TRL's adaptive bonus": lambda: AdaptiveBonus(0.0),
    "`AtLeast(0.5)`": lambda: steered(FLOOR),
    "**`AtLeast`, on a ramp**": lambda: steered(sp.LinearTrajectoryTarget(2.3, FLOOR, 500)),
}


def run(arm, seed, steps=STEPS):
    torch.manual_seed(seed)
    (images, labels), objective, entropies = digits(), ARMS[arm](), []
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    for _ in range(steps):
        rows = torch.randint(TRAINING, (BATCH,))
        policy = torch.distributions.Categorical(logits=model(images[rows]), validate_args=False)
        answers = policy.sample((GROUP,))
        rewards = torch.where(answers == labels[rows], 1.0, 0.5 * (answers == 0))
        advantages = (rewards - rewards.mean(0)) / (rewards.std(0) + 1e-4)
        terms = {"policy": -(advantages * policy.log_prob(answers)).mean()}
        terms["entropy"] = policy.entropy().mean()
        optimizer.zero_grad()
        objective(terms).backward()
        optimizer.step()
        objective.step()
        entropies.append(terms["entropy"].item())
    means = torch.tensor(entropies).unfold(0, 10, 1).mean(1)
    is_right = model(images[TRAINING:]).argmax(1) == labels[TRAINING:]
    return {
        "Lowest entropy": means.min().item(),
        "Last entropy": means[-steps // 10 :].mean().item(),
        "Test accuracy": is_right.float().mean().item(),
    }

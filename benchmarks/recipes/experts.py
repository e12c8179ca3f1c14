"""An even load on 16 experts, of which each token takes two.

The model predicts the next letter of Python's language reference from the four before it.
"""

import re
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import setpoint as sp

STEPS, BATCH = 1500, 512
EXPERTS, CHOSEN, WIDTH, HIDDEN, CONTEXT = 16, 2, 32, 8, 4


class Balancer:
    """Does nothing. A load is an expert's tokens as a multiple of the mean."""

    bias = 0.0

    def loss(self, text, chances, load):
        return text

    def step(self, load):
        pass


class SwitchLoss(Balancer):
    """The auxiliary loss of Fedus et al. (2022)."""

    def __init__(self, weight):
        self.weight = weight

    def loss(self, text, chances, load):
        return text + self.weight * load @ chances.mean(0)


class SignedSteps(Balancer):
    """The routing bias of Wang et al. (2024) and DeepSeek-V3."""

    def __init__(self, rate):
        self.rate = rate

    def step(self, load):
        self.bias = self.bias + self.rate * (1 - load).sign()


class SteeredBias(Balancer):
    def __init__(self):
        self.controller = sp.Controller(sp.Hold(1.0, shape=EXPERTS, initial_weight=1.0))

    def step(self, load):
        self.bias = -self.controller.update(load)


class CappedChances(Balancer):
    def __init__(self):
        self.objective = sp.Objective({"text": 1.0, "use": sp.AtMost(1.1, shape=EXPERTS)})

    def loss(self, text, chances, load):
        return self.objective({"text": text, "use": EXPERTS * chances.mean(0)})

    def step(self, load):
        self.objective.step()


ARMS = {
    "Switch loss, 0.01 (the paper's)": lambda: SwitchLoss(0.01),
    "Switch loss, 0.1": lambda: SwitchLoss(0.1),
    "Switch loss, 1": lambda: SwitchLoss(1.0),
    "DeepSeek's bias, rate 0.001 (the paper's)": lambda: SignedSteps(0.001),
    "DeepSeek's bias, rate 0.03": lambda: SignedSteps(0.03),
    "`AtMost(1.1, shape=16)` on probabilities": CappedChances,
    "**`Controller` on the bias**": SteeredBias,
}


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(27, WIDTH // CONTEXT), nn.Flatten())
        self.router, self.up = nn.Linear(WIDTH, EXPERTS), nn.Linear(WIDTH, EXPERTS * HIDDEN)
        self.head = nn.Linear(EXPERTS * HIDDEN, 27)

    def forward(self, windows, bias):
        """The loss, the router's probabilities and the loads. The bias only picks the experts."""
        features = self.embed(windows[:, :-1])
        scores = self.router(features)
        is_chosen = torch.zeros_like(scores).scatter(1, (scores + bias).topk(CHOSEN).indices, 1)
        chances = scores.softmax(1)
        hidden = self.up(features).relu().unflatten(1, (EXPERTS, HIDDEN))
        logits = self.head((hidden * (chances * is_chosen)[..., None]).flatten(1))
        load = is_chosen.mean(0) * EXPERTS / CHOSEN
        return F.cross_entropy(logits, windows[:, -1]), chances, load


def run(arm, seed, steps=STEPS):
    torch.manual_seed(seed)
    text = re.sub("[^a-z]+", "`", " ".join(topics.values()).lower())  # ` comes just before a
    windows = (torch.tensor(list(text.encode())) - ord("`")).unfold(0, CONTEXT + 1, 1)
    held_out, training = windows[torch.randperm(len(windows))].tensor_split([20_000])
    model, balancer, busiest = Mixture(), ARMS[arm](), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, 1e-3)
    for _ in range(steps):
        loss, chances, load = model(training[torch.randint(len(training), (BATCH,))], balancer.bias)
        optimizer.zero_grad()
        balancer.loss(loss, chances, load).backward()
        optimizer.step()
        schedule.step()
        balancer.step(load)
        busiest.append(load.max().item())
    loss, _, load = model(held_out, balancer.bias)
    return {
        "Top load in a batch": sum(busiest) / steps,
        "Top load in the test": load.max().item(),
        "Test loss": loss.item(),
    }

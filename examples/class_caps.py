"""Cap each class's error with one vector goal, beside dual ascent and constant weights.

Noisy digits arrive at unequal rates, so plain training neglects the rare ones, which some batches
lack. Each class's cross-entropy is weighted, and its error rate is measured. The caps refer to
the training images under fresh noise.

The data is the 8x8 handwritten digits (Alpaydin and Kaynak, 1998) that scikit-learn ships.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import setpoint as sp

STEPS = 20_000
TARGET = 0.13  # the cap on each class's error rate
FIRST_WEIGHT = 0.1
BATCH, NOISE = 256, 0.4
RATES = torch.logspace(0, -1, 10)  # a 9 comes a tenth as often as a 0


class DualAscent:
    """Projected gradient ascent on the multipliers, called as an `Objective` is.

    Of the rates 0.001, 0.003, 0.01 and 0.1, the first gives the lowest loss on seed 0.
    """

    def __init__(self, rate=0.001):
        self.rate, self.weights = rate, {"classes": torch.full((10,), FIRST_WEIGHT)}

    def __call__(self, terms):
        classes = terms["classes"]
        self.violations = (classes.measured - TARGET) * (classes.count > 0)
        return terms["overall"] + self.weights["classes"] @ classes.loss

    def step(self):
        self.weights["classes"] = (self.weights["classes"] + self.rate * self.violations).relu()


ARMS = {
    "setpoint": lambda steps: sp.Objective(
        {"overall": 1.0, "classes": sp.AtMost(TARGET, shape=10, initial_weight=FIRST_WEIGHT)}
    ),
    "dual ascent": lambda steps: DualAscent(),
    "constant": lambda steps: DualAscent(rate=0),
}


def prepare(steps):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    return images.float() / 16, labels


def measure(model, images, labels):
    """The mean loss, and a term with each class's loss, error rate and number of samples."""
    logits = model(images + NOISE * torch.randn_like(images))
    losses = F.cross_entropy(logits, labels, reduction="none")
    members = F.one_hot(labels, 10).float()
    counts = members.sum(0)
    averaging = members / counts.clamp(min=1)
    errors = (logits.argmax(1) != labels).float() @ averaging
    return losses.mean(), sp.Term(losses @ averaging, measured=errors, count=counts)


def train(arm, objective, data, steps, seed):
    torch.manual_seed(seed)
    images, labels = data
    chances = (RATES / labels.bincount())[labels]
    model, log = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), []
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    for step in trange(1, steps + 1, desc=arm):
        batch = chances.multinomial(BATCH, replacement=True)
        overall, classes = measure(model, images[batch], labels[batch])
        optimizer.zero_grad()
        objective({"overall": overall, "classes": classes}).backward()
        optimizer.step()
        objective.step()
        if step % max(steps // 100, 1) == 0:
            with torch.no_grad():
                _, classes = measure(model, images.repeat(25, 1), labels.repeat(25))
            loss = classes.loss @ RATES / RATES.sum()
            log.append((classes.measured, objective.weights["classes"], loss))
    curves = map(torch.stack, zip(*log, strict=True))
    return dict(zip(("errors", "weights", "overall loss"), curves, strict=True))


def draw(logs):
    figure, (bars, worst, loss) = plt.subplots(1, 3, figsize=(10, 3.2), width_ratios=(3, 2, 2))
    for index, (arm, log) in enumerate(logs.items()):
        errors = log["errors"][-len(log["errors"]) // 10 :].mean(0)
        bars.bar([digit + 0.28 * (index - 1) for digit in range(10)], errors.tolist(), 0.28)
        worst.plot(log["errors"].amax(1))
        loss.plot(log["overall loss"], label=arm)
    for axes in bars, worst:
        axes.axhline(TARGET, color="k", linestyle="--")
    bars.set(title="each class's error at the end", xlabel="digit", xticks=range(10))
    worst.set(title="the worst class's error", xlabel="% of the run")
    loss.set(title="overall loss", xlabel="% of the run")
    loss.legend(frameon=False)
    figure.tight_layout()
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("outputs/class_caps.png"))
    args = parser.parse_args(argv)

    data = prepare(args.steps)
    arms = {arm: make(args.steps) for arm, make in ARMS.items()}
    logs = {arm: train(arm, arms[arm], data, args.steps, args.seed) for arm in arms}
    for arm, log in logs.items():
        errors, _, loss = (curve[-len(curve) // 10 :].mean(0) for curve in log.values())
        print(f"{arm}: worst error {errors.max():.1%} (cap {TARGET:.0%}), overall loss {loss:.4f}")
    print(arms["setpoint"].report())

    args.output.parent.mkdir(parents=True, exist_ok=True)
    draw(logs).savefig(args.output, dpi=80)
    print(f"Saved {args.output}")
    return arms["setpoint"]


if __name__ == "__main__":
    main()

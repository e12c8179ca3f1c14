"""Find a penalty's weight from a validation loss in one run, beside a sweep of nine.

A network learns 600 digits, a quarter of them with random labels. A penalty on its squared weights
keeps it from learning those by heart, but no value of the penalty is known to be right. Both
methods use the validation digits, so they are judged on a third set.

The data is the 8x8 handwritten digits (Alpaydin and Kaynak, 1998) that scikit-learn ships.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import setpoint as sp

SWEPT = [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]


def load_data():
    data = load_digits()
    images, digits = torch.tensor(data.data).float() / 16, torch.tensor(data.target)
    parts = torch.randperm(len(images)).tensor_split([600, 900])
    training, validation, test = ((images[part], digits[part]) for part in parts)
    training[1][:150] = torch.randint(10, (150,))
    return training, validation, test


def batch_loss(model, images, digits):
    rows = torch.randint(len(images), (64,))
    return F.cross_entropy(model(images[rows]), digits[rows])


def train(rule, data, steps):
    """The objective, the penalty's weight at each step, and the validation and test losses."""
    training, validation, _ = data
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    objective, weights = sp.Objective({"digit": 1.0, "penalty": rule}), []
    for _ in range(steps):
        penalty = model[0].weight.square().sum() + model[2].weight.square().sum()
        terms = {"digit": batch_loss(model, *training), "penalty": penalty}
        loss = objective(terms, validation=lambda: batch_loss(model, *validation))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        objective.step()
        weights.append(objective.weights["penalty"])
    losses = [F.cross_entropy(model(images), digits).item() for images, digits in data[1:]]
    print(f"{rule!s:>6}: validation loss {losses[0]:.3f}, test loss {losses[1]:.3f}")
    return objective, weights, losses


def draw(swept, weights, test_loss):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    chosen = min(swept, key=swept.get)
    left.semilogx(list(swept), [test for _, test in swept.values()], "o-", c="0.4", label="sweep")
    left.axhline(test_loss, label="Tune, in one run")
    left.set(xlabel="constant weight", ylabel="test loss", ylim=(0, None))
    right.axhline(chosen, c="0.4", ls="--", label="the sweep's choice")
    right.plot([weight or float("nan") for weight in weights], label="Tune")
    right.set(xlabel="step", ylabel="weight", yscale="log", ylim=(SWEPT[0], SWEPT[-1]))
    for axes in left, right:
        axes.legend(frameon=False)
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--output", type=Path, default=Path("outputs/tune.png"))
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    data = load_data()
    swept = {weight: train(weight, data, args.steps)[2] for weight in SWEPT}
    objective, weights, (_, test_loss) = train(sp.Tune(), data, args.steps)
    print(objective.report())

    args.output.parent.mkdir(parents=True, exist_ok=True)
    draw(swept, weights, test_loss).savefig(args.output, dpi=80)
    print(f"Saved {args.output}")
    return objective


if __name__ == "__main__":
    main()

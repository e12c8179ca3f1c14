"""Make a classifier forget one digit: raise that loss to a target, and keep the rest low.

Plain gradient ascent has no place to stop. Here the loss on the sevens is held at that of a
uniform guess, once by `PDLossWeighter` and once by `Objective`.

The data is the 8x8 handwritten digits (Alpaydin and Kaynak, 1998) that scikit-learn ships.
"""

import argparse
import copy
import math
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import setpoint as sp

FORGOTTEN = 7
TARGET = math.log(10)


def with_weighter(model, data, steps):
    weighter = sp.PDLossWeighter(sp.ConstantTarget(TARGET))
    optimizer, log = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in trange(steps, desc="PDLossWeighter"):
        keep, forget = measure(model, *data)
        alpha, _ = weighter.get_balance_param(forget)
        # A higher alpha must lower the measured loss, so descent goes first and ascent second.
        loss = keep + weighter.get_combined_loss(forget, -forget, alpha)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log.append((forget.item(), keep.item(), 2 * alpha - 1))
    return torch.tensor(log)


def with_objective(model, data, steps):
    objective = sp.Objective({"keep": 1.0, "forget": sp.Hold(TARGET)})
    optimizer, log = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in trange(steps, desc="Objective"):
        keep, forget = measure(model, *data)
        loss = objective({"keep": keep, "forget": forget})
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log.append((forget.item(), keep.item(), objective.weights["forget"]))
        objective.step()
    return torch.tensor(log), objective


def measure(model, images, labels):
    """One batch's loss on the digits to keep, and on the digit to forget."""
    batch = torch.randint(len(images), (512,))
    losses = F.cross_entropy(model(images[batch]), labels[batch], reduction="none")
    is_forgotten = labels[batch] == FORGOTTEN
    return losses[~is_forgotten].mean(), losses[is_forgotten].mean()


def pretrain(images, labels):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model


def draw(logs, models, images, labels):
    figure, grid = plt.subplots(2, 2, figsize=(10, 5.6), layout="constrained")
    *curves, bars = grid.flat
    titles = [f"loss on the {FORGOTTEN}s", "loss on the rest", f"weight of the {FORGOTTEN}s"]
    for column, (axes, title) in enumerate(zip(curves, titles, strict=True)):
        for name, log in logs.items():
            blocks = log[:, column].tensor_split(min(len(log), 100))
            axes.plot([block.mean() for block in blocks], label=name)
        axes.set(title=title, xlabel="% of the run")
    curves[0].axhline(TARGET, color="k", linestyle="--", label="target")
    curves[0].legend(frameon=False)
    for index, (name, model) in enumerate(models.items()):
        right = (model(images).argmax(1) == labels).float()
        accuracy = [right[labels == digit].mean() for digit in range(10)]
        color = "silver" if name == "before" else None
        bars.bar(torch.arange(10) + 0.28 * (index - 1), accuracy, 0.28, label=name, color=color)
    bars.set(title="accuracy on held-out images", xlabel="digit", xticks=range(10), ylim=(0, 1.25))
    bars.legend(frameon=False, ncols=3)
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--output", type=Path, default=Path("outputs/gradient_ascent.png"))
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(images))
    data, held_out = ((images[part].float() / 16, labels[part]) for part in order.split(1400))
    before = pretrain(*data)
    models = {"before": before} | {
        n: copy.deepcopy(before) for n in ("PDLossWeighter", "Objective")
    }

    logs = {"PDLossWeighter": with_weighter(models["PDLossWeighter"], data, args.steps)}
    logs["Objective"], objective = with_objective(models["Objective"], data, args.steps)
    for name, log in logs.items():
        forget, keep, _ = log[-max(len(log) // 10, 1) :].mean(0)
        print(f"{name}: forget {forget:.3f} (target {TARGET:.3f}), keep {keep:.3f}")
    print(objective.report())

    args.output.parent.mkdir(parents=True, exist_ok=True)
    draw(logs, models, *held_out).savefig(args.output, dpi=80)
    print(f"Saved {args.output}")
    return objective


if __name__ == "__main__":
    main()

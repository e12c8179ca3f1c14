"""Hold a GAN's discriminator loss at a target, beside the same run unsteered.

Adam cancels a constant factor on a lone loss, so a weight needs something to be weighed against.
Here that is the R1 gradient penalty (Mescheder et al., 2018): the discriminator is kept as smooth
as it can be while its loss is at the target. A discriminator that guesses has a loss of 0.693.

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

D_LOSS = 0.6
BATCH, NOISE = 64, 16


def make_networks():
    generator = nn.Sequential(
        nn.Linear(NOISE, 64 * 2 * 2),
        nn.Unflatten(1, (64, 2, 2)),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.ConvTranspose2d(64, 16, 4, 2, 1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.ConvTranspose2d(16, 1, 4, 2, 1),
        nn.Tanh(),
    )
    discriminator = nn.Sequential(
        nn.Conv2d(1, 32, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(32, 64, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        nn.Linear(64 * 2 * 2, 1),
    )
    return generator, discriminator


def train(images, objective, steps):
    """Returns the generator's samples, and the objective's metrics at each step."""
    torch.manual_seed(0)
    generator, discriminator = make_networks()
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=4e-4, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    log = []
    for _ in trange(steps):
        real = images[torch.randint(len(images), (BATCH,))].requires_grad_()
        fake = generator(torch.randn(BATCH, NOISE))

        real_scores = discriminator(real)
        d_loss = F.softplus(torch.cat([-real_scores, discriminator(fake.detach())])).mean()
        (slope,) = torch.autograd.grad(real_scores.sum(), real, create_graph=True)
        d_optimizer.zero_grad()
        objective({"d_loss": d_loss, "r1": slope.square().sum() / BATCH}).backward()
        d_optimizer.step()
        objective.step()

        g_optimizer.zero_grad()
        F.softplus(-discriminator(fake)).mean().backward(inputs=list(generator.parameters()))
        g_optimizer.step()
        log.append(objective.metrics())
    with torch.no_grad():
        return generator.eval()(torch.randn(40, NOISE)), log


def draw(images, runs):
    layout = [["real digits", *runs], ["loss", "loss", "weight"]]
    figure, axes = plt.subplot_mosaic(layout, figsize=(10, 5.6), layout="constrained")
    for name, digits in [("real digits", images[:40]), *((n, run[0]) for n, run in runs.items())]:
        padded = F.pad(digits, (1, 1, 1, 1), value=-1).view(5, 8, 10, 10)
        axes[name].imshow(padded.transpose(1, 2).reshape(50, 80), cmap="gray_r", vmin=-1, vmax=1)
        axes[name].set(title=name, xticks=[], yticks=[])
    for name, (_, log) in runs.items():
        for panel, key in (("loss", "d_loss/value"), ("weight", "d_loss/weight")):
            series = torch.tensor([entry[key] for entry in log])
            axes[panel].plot(
                [x.mean() for x in series.tensor_split(min(len(log), 100))], label=name
            )
    axes["loss"].axhline(D_LOSS, color="k", linestyle="--", label="target")
    axes["loss"].set(title="discriminator's loss", xlabel="% of the run")
    axes["weight"].set(title="its weight", xlabel="% of the run")
    axes["weight"].set_yscale("log", nonpositive="mask")
    axes["loss"].legend(frameon=False)
    return figure


def load_images():
    return torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 8 - 1


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2500)
    parser.add_argument("--output", type=Path, default=Path("outputs/dcgan.png"))
    args = parser.parse_args(argv)

    images = load_images()
    objectives = {
        "steered": sp.Objective({"d_loss": sp.Hold(D_LOSS), "r1": 0.002}),
        "unsteered": sp.Objective({"d_loss": 1.0, "r1": 0.002}),
    }
    runs = {}
    for name, objective in objectives.items():
        runs[name] = train(images, objective, args.steps)
        print(f"{name}: {objective.report()}")

    args.output.parent.mkdir(parents=True, exist_ok=True)
    draw(images, runs).savefig(args.output, dpi=80)
    print(f"Saved {args.output}")
    return objectives["steered"]


if __name__ == "__main__":
    main()

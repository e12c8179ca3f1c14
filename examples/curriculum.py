"""Raise a VAE's capacity on a schedule: its KL follows a straight line, in nats.

The code may carry almost nothing at first, and more as training goes on (Burgess et al., 2018).
The schedule is for the KL itself, and `Hold` finds the weight that keeps it there.

The data is the 8x8 handwritten digits (Alpaydin and Kaynak, 1998) that scikit-learn ships.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import setpoint as sp

FIRST_KL, LAST_KL = 0.5, 12.0
LATENTS = 12


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 256), nn.SiLU(), nn.Linear(256, 2 * LATENTS))
        self.decoder = nn.Sequential(nn.Linear(LATENTS, 256), nn.SiLU(), nn.Linear(256, 64))

    def forward(self, images):
        """The logits of each pixel, and the mean KL of the codes from the prior."""
        mean, log_variance = self.encoder(images).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        return self.decoder(code), kl


def train(images, held_out, objective, steps):
    """Returns reconstructions of `held_out` at five stages, by their titles."""
    model, stages = VAE(), {}
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in trange(1, steps + 1):
        batch = images[torch.randint(len(images), (128,))]
        logits, kl = model(batch)
        recon = F.binary_cross_entropy_with_logits(logits, batch, reduction="sum") / len(batch)
        optimizer.zero_grad()
        objective({"recon": recon, "kl": kl}).backward()
        optimizer.step()
        objective.step()
        if step in [round(share * steps) for share in (0.04, 0.15, 0.3, 0.5, 1)]:
            with torch.no_grad():
                stages[f"step {step}\nKL {kl:.1f}"] = model(held_out)[0].sigmoid()
    return stages


def draw(objective, panels):
    figure = objective.plot()
    figure.set_size_inches(10, 6.4)
    figure.get_layout_engine().set(rect=(0, 0, 1, 0.66))
    for column, (title, digits) in enumerate(panels.items()):
        axes = figure.add_axes((0.01 + column / 6, 0.67, 0.15, 0.25), xticks=[], yticks=[])
        padded = F.pad(digits.view(3, 3, 8, 8), (1, 1, 1, 1))
        axes.imshow(padded.transpose(1, 2).reshape(30, 30), cmap="gray_r", vmin=0, vmax=1)
        axes.set_title(title, size="medium")
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--output", type=Path, default=Path("outputs/curriculum.png"))
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    held_out, images = images[:9], images[9:]

    capacity = sp.LinearTrajectoryTarget(FIRST_KL, LAST_KL, num_steps=0.8 * args.steps)
    objective = sp.Objective({"recon": 1.0, "kl": sp.Hold(capacity)})
    stages = train(images, held_out, objective, args.steps)
    print(objective.report())

    args.output.parent.mkdir(parents=True, exist_ok=True)
    draw(objective, stages | {"held-out\noriginals": held_out}).savefig(args.output, dpi=80)
    print(f"Saved {args.output}")
    return objective


if __name__ == "__main__":
    main()

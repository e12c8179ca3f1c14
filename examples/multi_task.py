"""Keep a regression loss within a multiple of a classification loss, in Lightning.

One small network reads a tilted digit and says which it is, and by how many degrees it is tilted.
The two losses have different units. `RelativeTarget` states their ratio instead of their weights.

The data is the 8x8 handwritten digits (Alpaydin and Kaynak, 1998) that scikit-learn ships.
"""

import argparse
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import setpoint as sp
from setpoint.integrations.lightning import ObjectiveCallback

DEGREES_PER_NAT = 10.0
MAX_TILT = 60.0


def tilted(images):
    """Each image turned by a random angle, at 12x12, and the angles in degrees."""
    degrees = MAX_TILT * (2 * torch.rand(len(images), device=images.device) - 1)
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    turn = torch.stack([cos, -sin, 0 * cos, sin, cos, 0 * cos], 1).view(-1, 2, 3)
    grid = F.affine_grid(turn, [len(images), 1, 12, 12], align_corners=False)
    return F.grid_sample(images, grid, align_corners=False), degrees


class DigitAndTilt(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Flatten(),
            nn.Linear(144, 32),
            nn.ReLU(),
            nn.Linear(32, 32),
            nn.ReLU(),
            nn.Linear(32, 11),
        )
        ratio = sp.RelativeTarget(DEGREES_PER_NAT, of="digit")
        self.objective = sp.Objective({"digit": 1.0, "tilt": sp.AtMost(ratio)})

    def forward(self, images):
        output = self.net(images)
        return output[:, :10], MAX_TILT * output[:, 10]

    def training_step(self, batch):
        images, digits = batch
        images, degrees = tilted(images)
        logits, tilt = self(images)
        terms = {"digit": F.cross_entropy(logits, digits), "tilt": sp.losses.l1_loss(tilt, degrees)}
        return self.objective(terms)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=3e-3)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, self.trainer.max_steps, 3e-4
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@torch.no_grad()
def draw(model, images, digits):
    images, degrees = tilted(images)
    logits, tilt = model(images)
    accuracy, error = (logits.argmax(1) == digits).float().mean(), (tilt - degrees).abs().mean()
    summary = f"Held out: {accuracy:.0%} of digits right, tilt within {error:.1f}° on average"
    print(summary)

    figure = model.objective.plot()
    figure.set_size_inches(10, 6)
    figure.get_layout_engine().set(rect=(0, 0, 1, 0.7))
    figure.text(0.5, 0.96, summary, ha="center", size="large")
    for i in range(10):
        axes = figure.add_axes((0.01 + i / 10, 0.76, 0.08, 0.14), xticks=[], yticks=[])
        axes.imshow(images[i, 0], cmap="gray_r")
        axes.set_title(f"{logits[i].argmax()}, {tilt[i]:.0f}°", size="medium")
        axes.set_xlabel(f"true: {digits[i]}, {degrees[i]:.0f}°", size="small")
    return figure


def fit(model, images, digits, steps):
    batches = torch.randint(len(images), (steps, 128))
    loader = DataLoader(batches, batch_size=None, collate_fn=lambda i: (images[i], digits[i]))
    trainer = L.Trainer(
        max_steps=steps,
        devices=1,
        callbacks=[ObjectiveCallback()],
        logger=CSVLogger("outputs", "multi_task"),
        enable_checkpointing=False,
    )
    trainer.fit(model, loader)


def load_data():
    data = load_digits()
    images, digits = torch.tensor(data.images).float()[:, None] / 16, torch.tensor(data.target)
    return [(images[part], digits[part]) for part in torch.randperm(len(images)).split(1500)]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--output", type=Path, default=Path("outputs/multi_task.png"))
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    data, held_out = load_data()
    model = DigitAndTilt()
    fit(model, *data, args.steps)
    print(model.objective.report())

    args.output.parent.mkdir(parents=True, exist_ok=True)
    draw(model, *held_out).savefig(args.output, dpi=80)
    print(f"Saved {args.output}")
    return model.objective


if __name__ == "__main__":
    main()

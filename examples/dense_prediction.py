"""Train segmentation, depth and normals together, and see which loss pulls hardest.

One small U-Net reads rendered scenes of balls and blocks. As in real data, outlines and some whole
images have no labels, and depth and normals have holes of NaN. The built-in losses skip them.
`Share` keeps the gradients of depth and normals in proportion to segmentation's, `AtMost` limits
the depth's roughness, and `objective.gradients` shows the balance at the end.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import setpoint as sp

BATCH, SIDE = 8, 48
CLASSES = ("floor", "ball", "block")
UNLABELLED = 255
ROUGHNESS = 0.012  # about that of the true depth
EDGE_CONTRAST = 10.0  # on colours from 0 to 1, the smoothness loss would hardly notice edges


def uniform(low, high, *shape):
    return low + (high - low) * torch.rand(shape)


def render(size):
    """Images, classes, depth in metres and unit normals, for an orthographic camera."""
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, SIDE)] * 2, indexing="ij")
    pixels = torch.stack([x, y])
    slope = torch.tensor([0.0, -0.8]).view(2, 1, 1) + uniform(-0.3, 0.3, size, 2, 1, 1)
    depth = 4 + (slope * pixels).sum(1, keepdim=True)
    albedo, classes = uniform(0.5, 0.9, size, 1, 1, 1), torch.zeros_like(depth, dtype=torch.uint8)
    for label in (1, 2, 1, 2):
        radius = uniform(0.2, 0.4, size, 1, 1, 1)
        offset = (pixels - uniform(-0.8, 0.8, size, 2, 1, 1)) / radius
        if CLASSES[label] == "ball":
            reach = offset.square().sum(1, keepdim=True)
            height = (1 - reach).clamp_min(0.01).sqrt()
            tilt = offset / height
        else:  # with a pointed top
            reach = offset.abs().amax(1, keepdim=True)
            height, tilt = 1 - reach, offset.sign() * (offset.abs() == reach)
        surface = uniform(2, 3, size, 1, 1, 1) - radius * height
        seen = (reach < 1) & (surface < depth)
        depth, slope = surface.where(seen, depth), tilt.where(seen, slope)
        albedo = uniform(0.5, 0.9, size, 1, 1, 1).where(seen, albedo)
        classes = classes.masked_fill(seen, label)
    normals = torch.cat([slope, torch.ones_like(depth)], 1)
    normals = normals / (1 + slope.square().sum(1, keepdim=True)).sqrt()
    # Three coloured lamps show the slopes, and haze shows the distance.
    lamps = torch.tensor([[0.6, 0.0, 0.6], [-0.3, 0.5, 0.6], [-0.3, -0.5, 0.6]])
    light = torch.einsum("lc,bchw->blhw", lamps, normals).clamp_min(0)
    clear = (-0.4 * (depth - 1.5)).exp()
    image = clear * albedo * light + (1 - clear)
    return image + 0.01 * torch.randn_like(image), classes, depth, normals


def make_batch(size=BATCH):
    """Images, and their targets with the gaps that an annotator and a sensor would leave."""
    image, classes, depth, normals = render(size)
    outline = F.pad(classes.diff(dim=2), (0, 0, 0, 1)) | F.pad(classes.diff(dim=3), (0, 1))
    labels = classes.masked_fill((outline > 0) | (torch.rand(size, 1, 1, 1) < 0.25), UNLABELLED)
    patches = F.interpolate(torch.rand(size, 1, 6, 6), SIDE, mode="bilinear") < 0.3
    holes = patches | (normals[:, 2:] < 0.4)  # a steep surface returns no light
    return image, (labels, *[x.masked_fill(holes, torch.nan) for x in (depth, normals)])


def layer(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.fine = layer(3, width)
        self.coarse = nn.Sequential(
            layer(width, 2 * width, 2),
            layer(2 * width, 2 * width, 2),
            layer(2 * width, 2 * width),
            layer(2 * width, width),
            nn.Upsample(scale_factor=4, mode="bilinear"),
        )
        self.shared = layer(width, width)  # the last layer that every task uses
        self.heads = nn.Conv2d(width, len(CLASSES) + 1 + 3, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, image):
        """Logits, depth, and normals of any length."""
        fine = self.fine(image)
        features = self.shared(fine + self.coarse(fine))
        logits, depth, normals = self.heads(features).contiguous().split([len(CLASSES), 1, 3], 1)
        return logits, (depth + 1).exp(), normals


def measure(image, outputs, targets):
    (logits, depth, normals), (labels, true_depth, true_normals) = outputs, targets
    has_reading = sp.depth.valid(true_depth)  # the depth losses find their holes by themselves
    return {
        "cross-entropy": sp.losses.cross_entropy(logits, labels, ignore_index=UNLABELLED),
        "dice": sp.losses.dice_loss(logits, labels, ignore_index=UNLABELLED, skip_absent=True),
        "depth": sp.depth.silog_loss(depth, true_depth),
        "normals": sp.losses.angular_loss(normals, true_normals, mask=has_reading),
        "roughness": sp.depth.smoothness_loss(depth, EDGE_CONTRAST * image),
    }


def train(model, objective, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=3e-4)
    for _ in trange(steps):
        image, targets = make_batch()
        loss = objective(measure(image, model(image), targets), at=model.shared.parameters())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        objective.step()


def score(terms, outputs, targets):
    (logits, depth, _), (labels, true_depth, _) = outputs, targets
    right = (logits.argmax(1, keepdim=True) == labels)[labels != UNLABELLED].float().mean()
    abs_rel = sp.depth.metrics(depth, true_depth)["abs_rel"]
    angle = terms["normals"].rad2deg()
    return f"Held out: {right:.2%} of labels right, AbsRel {abs_rel:.3f}, normals {angle:.1f}° off"


def pictures(classes, depth, normals):
    """One scene's maps as images. Gaps are left white."""
    return {
        "classes": (
            classes[0].float().where(classes[0] != UNLABELLED, torch.nan),
            (0, len(CLASSES) - 1),
        ),
        "depth": (depth[0], (1.5, 5)),
        "normals": ((F.normalize(normals, dim=0).movedim(0, -1) / 2 + 0.5).nan_to_num(1), None),
    }


def draw(view, image, outputs, targets, title):
    figure = view.plot()
    figure.set_size_inches(10, 7)
    figure.get_layout_engine().set(rect=(0, 0, 1, 0.5))
    figure.text(0.5, 0.965, title, ha="center", size="large")
    outputs = outputs[0].argmax(1, keepdim=True), *outputs[1:]
    is_labelled = (targets[0] != UNLABELLED).flatten(1).any(1)
    for row, scene in enumerate(is_labelled.nonzero()[:2, 0]):
        given, predicted = [pictures(*[x[scene] for x in maps]) for maps in (targets, outputs)]
        panels = {"image": (image[scene].movedim(0, -1).clamp(0, 1), None)}
        for task in given:
            panels |= {f"given {task}": given[task], f"predicted {task}": predicted[task]}
        for column, (name, (panel, limits)) in enumerate(panels.items()):
            box = (0.006 + column / 7, 0.72 - 0.2 * row, 0.13, 0.19)
            axes = figure.add_axes(box, xticks=[], yticks=[])
            axes.imshow(panel.numpy(), clim=limits)
            axes.set_title("" if row else name, size="medium")
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--output", type=Path, default=Path("outputs/dense_prediction.png"))
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    model = UNet()
    objective = sp.Objective(
        {
            "cross-entropy": 1.0,
            "dice": 1.0,
            "depth": sp.Share(0.5),
            "normals": sp.Share(0.5),
            "roughness": sp.AtMost(ROUGHNESS),
        }
    )
    train(model, objective, args.steps)
    print(objective.report())

    image, targets = make_batch(64)
    outputs = model.eval()(image)
    terms = measure(image, outputs, targets)
    view = objective.gradients(terms, at=model.shared.parameters())
    outputs = [output.detach() for output in outputs]
    summary = score(terms, outputs, targets)
    print(f"\nThe weighted gradients at the last shared layer\n{view}\n\n{summary}")

    args.output.parent.mkdir(parents=True, exist_ok=True)
    draw(view, image, outputs, targets, summary).savefig(args.output, dpi=80)
    print(f"Saved {args.output}")
    return objective


if __name__ == "__main__":
    main()

"""Complete noisy, sparse depth with a small network, under a limit on its roughness.

The network sees a photo and noisy readings of 3% of its pixels. It learns from other noisy
readings, through the masked depth losses. `AtMost` finds the weight of the smoothness term.

    python examples/depth.py
    torchrun --standalone --nproc-per-node 2 examples/depth.py

The data is Middlebury's motorcycle scene (Scharstein et al., 2014), which scikit-image ships.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, by DDP, it would keep the group alive past the exit
import torch.nn.functional as F
from skimage.data import stereo_motorcycle
from torch import nn
from tqdm import trange

import setpoint as sp

BATCH, HEIGHT, WIDTH = 8, 240, 320
SMOOTHNESS = 0.007
EDGE_CONTRAST = 10.0  # on greys from 0 to 1, the smoothness term would hardly notice edges


def load_scene():
    """Grey and depth in metres (0 where unknown), as (2, H, W): a part to train on, one to test."""
    photo, _, disparity = map(torch.tensor, stereo_motorcycle())
    depth = 994.978 * 0.193001 / (disparity + 31.086)  # the scene's calibration
    scene = torch.stack([photo.float().mean(2) / 255, depth.where(sp.depth.valid(depth), 0)])
    return scene[..., :-WIDTH], scene[:, 100 : 100 + HEIGHT, -WIDTH:]


def sense(depth, share=0.03, noise=0.03):
    """A simulated sensor: a share of the pixels, with relative noise, and 0 elsewhere."""
    readings = torch.zeros(depth.numel())
    hits = torch.randint(len(readings), (int(share * len(readings)),))
    readings[hits] = depth.flatten()[hits] * (1 + noise * torch.randn(len(hits)))
    return readings.view_as(depth)


def make_batch(scene, size=BATCH):
    """Random crops, each (size, 1, 240, 320): the photo, input readings and target readings."""
    tops = torch.randint(scene.shape[1] - HEIGHT + 1, (size,))
    lefts = torch.randint(scene.shape[2] - WIDTH + 1, (size,))
    crops = [scene[:, y : y + HEIGHT, x : x + WIDTH] for y, x in zip(tops, lefts, strict=True)]
    crops = torch.stack([crop.flip(2) if torch.rand(()) < 0.5 else crop for crop in crops])
    image, depth = crops[:, :1].contiguous(), crops[:, 1:].contiguous()
    return image, sense(depth), sense(depth)


class DepthNet(nn.Module):
    """Blends the readings' local means at four scales, guided by the photo."""

    def __init__(self, width=16):
        super().__init__()
        self.blend = nn.Sequential(
            nn.Conv2d(8, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.ReLU(),
            nn.Conv2d(width, 4, 3, padding=1),
        ).to(memory_format=torch.channels_last)

    def forward(self, image, readings):
        pooled = F.avg_pool2d(torch.cat([readings, (readings > 0).float(), image], 1), 4)
        sums, counts, grey = pooled.split(1, 1)
        means = [sums.mean((2, 3), keepdim=True) / counts.mean((2, 3), keepdim=True)]
        for window in (9, 5, 3, 1):  # where a window holds no reading, the wider one stands in
            local = F.avg_pool2d(pooled[:, :2], (1, window), 1, (0, window // 2))
            local = F.avg_pool2d(local, (window, 1), 1, (window // 2, 0))
            means.append((local[:, :1] + 1e-4 * means[-1]) / (local[:, 1:] + 1e-4))
        means = torch.cat(means[1:], 1)
        shade = grey - F.avg_pool2d(grey, 3, 1, 1, count_include_pad=False)
        detail = 10 * (means[:, 1:] / means[:, :1] - 1)
        features = torch.cat([detail, 16 * counts, grey, 5 * shade, shade.abs(), grey**2], 1)
        depth = (self.blend(features).softmax(1) * means).sum(1, keepdim=True)
        return F.interpolate(depth, scale_factor=4, mode="bilinear")


def measure(pred, image, target):
    # Ranks have different numbers of valid pixels. This factor gives their pooled mean.
    factor = sp.losses.pooling_factors(sp.depth.valid(target))
    return {
        "error": factor * sp.depth.relative_loss(pred, target),
        "smoothness": sp.depth.smoothness_loss(pred, EDGE_CONTRAST * image),
    }


def train(model, scene, objective, steps, size=BATCH, quiet=False):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=3e-4)
    for _ in trange(steps, disable=quiet):
        image, readings, target = make_batch(scene, size)
        loss = objective(measure(model(image, readings), image, target))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        objective.step()


@torch.no_grad()
def draw(model, test, objective):
    image, truth = test[None].split(1, 1)
    readings = sense(truth)
    pred = model(image, readings)
    abs_rel = sp.depth.metrics(pred, truth)["abs_rel"]
    print(f"AbsRel on the part that was held out: {abs_rel:.4f}")

    figure = objective.plot()
    figure.set_size_inches(10, 6.4)
    figure.get_layout_engine().set(rect=(0, 0, 1, 0.66))
    panels = {
        "photo (held out)": image,
        "noisy readings (enlarged)": F.max_pool2d(readings, 3),
        f"prediction, AbsRel {abs_rel:.3f}": pred,
        "true depth": truth,
    }
    for column, (title, panel) in enumerate(panels.items()):
        axes = figure.add_axes((0.01 + column / 4, 0.67, 0.23, 0.28), title=title)
        style = {"cmap": "gray"} if panel is image else {"vmin": 2.1, "vmax": 4.5}
        axes.imshow(panel[0, 0].where(panel[0, 0] > 0, torch.nan), **style)
        axes.axis("off")
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--output", type=Path, default=Path("outputs/depth.png"))
    args = parser.parse_args(argv)

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(rank)
    scene, test = load_scene()
    model = wrapped = DepthNet()
    if ranks > 1:
        dist.init_process_group("gloo")
        wrapped = nn.parallel.DistributedDataParallel(model)

    objective = sp.Objective({"error": 1.0, "smoothness": sp.AtMost(SMOOTHNESS)})
    train(wrapped, scene, objective, args.steps, size=max(BATCH // ranks, 1), quiet=rank > 0)

    if rank == 0:
        print(objective.report())
        args.output.parent.mkdir(parents=True, exist_ok=True)
        draw(model, test, objective).savefig(args.output, dpi=80)
        print(f"Saved {args.output}")
    if ranks > 1:
        del wrapped  # it holds the group, whose threads must end before Python does
        dist.destroy_process_group()
    return objective


if __name__ == "__main__":
    main()

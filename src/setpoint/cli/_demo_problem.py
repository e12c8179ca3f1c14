"""The demo's problem: the smoothest depth map that fits two sensors as well as their noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import setpoint as sp

# The calibration that scikit-image gives for the scene.
FOCAL_LENGTH_PX = 994.978
BASELINE_M = 0.193001
DISPARITY_OFFSET_PX = 31.086

# Each simulated sensor's share of the pixels, and its mean absolute error.
LIDAR_SHARE, LIDAR_NOISE = 0.02, 0.04  # metres
STEREO_SHARE, STEREO_NOISE = 0.08, 0.016  # 1 / metres

# On colours from 0 to 1, the smoothness term would hardly notice the photo's edges.
EDGE_CONTRAST = 18.0
STEPS = 1000


@dataclass(frozen=True)
class Scene:
    """A photo, `(1, 3, H, W)`, and depth maps in metres, `(1, 1, H, W)`, with 0 for unknown."""

    image: Tensor
    truth: Tensor
    lidar: Tensor
    stereo: Tensor

    @property
    def samples(self) -> Tensor:
        """Both sensors' readings. No pixel has two."""
        return self.lidar + self.stereo

    @property
    def unseen(self) -> Tensor:
        """Where the depth is known, but no sensor read it."""
        return sp.depth.valid(self.truth) & ~sp.depth.valid(self.samples)


def load_scene(device: torch.device | str = "cpu", *, stride: int = 1, seed: int = 0) -> Scene:
    """Simulate the sensors on every `stride`-th row and column of Middlebury's motorcycle."""
    from skimage.data import stereo_motorcycle

    photo, _, disparity = (torch.tensor(array[::stride, ::stride]) for array in stereo_motorcycle())
    depth = FOCAL_LENGTH_PX * BASELINE_M / (disparity[None, None] + DISPARITY_OFFSET_PX)
    known = sp.depth.valid(depth)

    generator = torch.Generator().manual_seed(seed)
    draw = torch.rand(depth.shape, generator=generator)
    unit_error = torch.randn(depth.shape, generator=generator) * math.sqrt(math.pi / 2)
    lidar = depth + LIDAR_NOISE * unit_error
    stereo = 1 / (1 / depth + STEREO_NOISE * unit_error)
    return Scene(
        image=(photo.permute(2, 0, 1)[None] / 255).contiguous().to(device),
        truth=depth.where(known, 0).to(device),
        lidar=lidar.where(known & (draw < LIDAR_SHARE), 0).to(device),
        stereo=stereo.where(known & (draw > 1 - STEREO_SHARE), 0).to(device),
    )


class DepthPyramid(nn.Module):
    """A log-depth map as a sum of ever coarser grids, so that a sample soon reaches far."""

    def __init__(self, scene: Scene, levels: int = 6) -> None:
        super().__init__()
        height, width = scene.samples.shape[-2:]
        self.first_guess = scene.samples[sp.depth.valid(scene.samples)].median().item()
        self.grids = nn.ParameterList(
            scene.image.new_zeros(1, 1, math.ceil(height / 2**level), math.ceil(width / 2**level))
            for level in reversed(range(levels))
        )

    def forward(self) -> Tensor:
        log_depth, *finer = self.grids
        for grid in finer:
            log_depth = grid + F.interpolate(log_depth, grid.shape[-2:], mode="bilinear")
        return self.first_guess * log_depth.exp()


def make_objective(lidar: float = LIDAR_NOISE, stereo: float = STEREO_NOISE) -> sp.Objective:
    """Minimise the smoothness term while each sensor's error stays within its target."""
    return sp.Objective({"smoothness": 1.0, "lidar": sp.AtMost(lidar), "stereo": sp.AtMost(stereo)})


def measure(depth: Tensor, scene: Scene) -> dict[str, Tensor]:
    """Return the three terms. None of them sees the true depth."""
    return {
        "smoothness": sp.depth.smoothness_loss(depth, EDGE_CONTRAST * scene.image),
        "lidar": sp.depth.l1_loss(depth, scene.lidar),
        "stereo": sp.depth.inverse_depth_loss(1 / depth, scene.stereo),
    }


def train(
    model: DepthPyramid, scene: Scene, objective: sp.Objective, steps: int = STEPS
) -> Iterator[int]:
    """Train `model`, and yield the number of each step after taking it."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, betas=(0.9, 0.99))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=0.0002)
    for step in range(steps):
        loss = objective(measure(model(), scene))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        objective.step()
        yield step


def fill_without_training(scene: Scene) -> tuple[Tensor, Tensor]:
    """Return two baselines: each pixel's nearest sample, and that map under a median filter."""
    from scipy import ndimage

    samples = scene.samples[0, 0].cpu().numpy()
    _, (rows, columns) = ndimage.distance_transform_edt(samples == 0, return_indices=True)
    nearest = samples[rows, columns]
    filtered = ndimage.median_filter(nearest, size=15)  # The size that scores best.
    return scene.truth.new_tensor(nearest[None, None]), scene.truth.new_tensor(filtered[None, None])

"""What SSIM compares over: a separable window on any number of trailing axes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from setpoint.losses._core.selection import Selection


class Window(NamedTuple):
    size: int
    sigma: float | None  # of a Gaussian, or None for a box
    data_range: float
    axes: tuple[int, ...] = (-2, -1)
    padding: str = "valid"
    luminance: bool = True  # without it, SSIM compares contrast and structure alone

    def taps(self) -> list[float]:
        """The weights along one axis, which sum to 1."""
        taps = [math.exp(-self.falloff() * (i - self.size // 2) ** 2) for i in range(self.size)]
        total = sum(taps)
        return [tap / total for tap in taps]

    def falloff(self) -> float:
        return 0.0 if self.sigma is None else 0.5 / self.sigma**2

    def least_coverage(self) -> float:
        """A floor on the valid share of a window, which one with a valid centre always exceeds."""
        return 0.5 / self.size ** len(self.axes)

    def stabilisers(self) -> tuple[float, float]:
        # Twice the paper's C1 and C2, since (x + y)^2 + (x - y)^2 is twice x^2 + y^2.
        return 2 * (0.01 * self.data_range) ** 2, 2 * (0.03 * self.data_range) ** 2

    def centres(self, maps: Tensor) -> Tensor:
        """The centre of each window that fits inside `maps`."""
        margin = self.size // 2
        for axis in self.axes:
            maps = maps.narrow(axis, margin, maps.shape[axis] - 2 * margin)
        return maps

    def select(self, pixels: Selection) -> Selection:
        """The windows, each with the validity and the weight of its centre."""
        if self.padding != "valid":
            return pixels
        given = pixels.valid, pixels.given_weight
        valid, weight = [x if x is None else self.centres(x) for x in given]
        return pixels.over(self.centres(pixels.like), valid, weight)

    def level(self, maps: Tensor, valid: Tensor | None) -> Tensor:
        """Each plane's mean over the valid centres, for maps that are 0 where invalid.

        Variances are taken about it. Far from 0, `E[x^2] - E[x]^2` cancels in float32.
        """
        centres = self.centres(maps.detach())
        if valid is None:
            return centres.mean(self.axes, keepdim=True)
        counts = self.centres(valid).sum(self.axes, keepdim=True)
        return centres.sum(self.axes, keepdim=True) / counts.clamp_min(1)

    def is_too_wide_to_reflect(self, maps: Tensor) -> bool:
        return min([maps.shape[axis] for axis in self.axes]) <= self.size // 2

    def pad(self, maps: Tensor, fill: float = 0.0) -> Tensor:
        """Add the border that the padding asks for: none, `fill`, or a reflection."""
        if self.padding == "valid":
            return maps
        margin = self.size // 2
        widths = [margin] * (2 * len(self.axes))
        if self.padding == "zeros" or not maps.numel():
            return functional.pad(maps, widths, value=fill)
        if self.is_too_wide_to_reflect(maps):
            return functional.pad(maps, widths, mode="replicate")
        if not (torch.are_deterministic_algorithms_enabled() or torch.compiler.is_compiling()):
            return functional.pad(maps, widths, mode="reflect")
        # CUDA has no deterministic backward for reflection, and compiled it is not vectorised.
        for axis in self.axes:
            before, after = maps.narrow(axis, 1, margin), maps.narrow(axis, -1 - margin, margin)
            maps = torch.cat([before.flip(axis), maps, after.flip(axis)], axis)
        return maps

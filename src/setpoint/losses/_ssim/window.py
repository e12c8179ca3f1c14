"""A separable window over any number of trailing axes, and the blur that it defines."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from setpoint.losses._core.arguments import constant
from setpoint.losses._core.execution import is_batched, is_transformed, without_autocast

_HAS_ONEDNN = torch.backends.mkldnn.is_available()


class Window(NamedTuple):
    """What SSIM compares over: a Gaussian, or a box if `sigma` is None.

    Without `luminance`, it compares contrast and structure alone.
    """

    size: int
    sigma: float | None
    data_range: float
    axes: tuple[int, ...] = (-2, -1)
    luminance: bool = True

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

    def level(self, maps: Tensor, valid: Tensor | None) -> Tensor:
        """Each plane's mean over the valid centres, for maps that are 0 where invalid.

        Variances are taken about it. Far from 0, `E[x^2] - E[x]^2` cancels in float32.
        """
        centres = self.centres(maps.detach())
        if valid is None:
            return centres.mean(self.axes, keepdim=True)
        counts = self.centres(valid).sum(self.axes, keepdim=True)
        return centres.sum(self.axes, keepdim=True) / counts.clamp_min(1)

    def pad(self, maps: Tensor, padding: str, fill: float = 0.0) -> Tensor:
        """Add the border that gives each pixel a window: `fill`, or else a reflection."""
        margin = self.size // 2
        widths = [margin] * (2 * len(self.axes))
        if padding == "zeros" or not maps.numel():
            return functional.pad(maps, widths, value=fill)
        if min([maps.shape[axis] for axis in self.axes]) <= margin:
            return functional.pad(maps, widths, mode="replicate")
        if not (torch.are_deterministic_algorithms_enabled() or torch.compiler.is_compiling()):
            return functional.pad(maps, widths, mode="reflect")
        # CUDA has no deterministic backward for reflection, and compiled it is not vectorised.
        for axis in self.axes:
            before, after = maps.narrow(axis, 1, margin), maps.narrow(axis, -1 - margin, margin)
            maps = torch.cat([before.flip(axis), maps, after.flip(axis)], axis)
        return maps


def blur(maps: Tensor, window: Window) -> Tensor:
    """The weighted mean of each window that fits inside `maps`. It is differentiable."""
    if is_transformed():
        return shifted_sums(maps, window, 0)
    blurred = _Blur.apply(maps, window, 0)
    if torch.compiler.is_compiling():
        # The compiler takes sums to be free, and would blur again in backward. It saves a `cat`.
        return torch.cat([blurred, _zeros(blurred, -2, 1)], -2)[..., :-1, :]
    return blurred


def convolve(maps: Tensor, window: Window, padding: int) -> Tensor:
    """`blur` without a graph, after padding with zeros. Full padding gives its transpose."""
    planes = maps.shape[: window.axes[0]]
    if maps.is_cpu:
        fast = window.size > 3 and maps.dtype == torch.float32 and _HAS_ONEDNN
    else:
        # One plane makes no depthwise convolution, so cuDNN would take it and round it to TF32.
        fast = planes.numel() > 1
    if not fast or torch.compiler.is_compiling() or maps.numel() == 0:
        return shifted_sums(maps, window, padding)
    with without_autocast(maps):
        method = by_columns if maps.is_cpu else by_rows
        blurred = method(maps.flatten(0, len(planes) - 1), constant(window.taps(), maps), padding)
    return blurred.unflatten(0, planes)


def shifted_sums(maps: Tensor, window: Window, padding: int) -> Tensor:
    """Works everywhere, and compiles to one tight loop for each axis."""
    taps, middle = window.taps(), window.size // 2
    for axis in window.axes:
        if padding:
            # Compiled, `pad` would test the bounds at every tap.
            border = _zeros(maps, axis, padding)
            maps = torch.cat([border, maps, border], axis)
        shifts = [maps.narrow(axis, i, maps.shape[axis] - 2 * middle) for i in range(len(taps))]
        maps = shifts[middle] * taps[middle]
        for i in range(middle):
            maps.add_(shifts[i] + shifts[-1 - i], alpha=taps[i])
    return maps


def _zeros(like: Tensor, axis: int, length: int) -> Tensor:
    shape = list(like.shape)
    shape[axis] = length
    return like.new_zeros(shape)


def by_columns(planes: Tensor, taps: Tensor, padding: int) -> Tensor:
    """For oneDNN, whose depthwise convolution is fast only with many channels, stored last.

    The axes after the blurred one are such channels as they lie. The last axis takes a transpose,
    which is left in memory for the next call to undo.
    """
    if planes.stride(-2) < planes.stride(-1):
        return by_columns(planes.mT, taps, padding).mT
    last = planes.ndim - 1
    for axis in range(1, last + 1):
        if axis == last:
            planes, axis = _transposed(planes), last - 1
        before, after = planes.shape[:axis], planes.shape[axis + 1 :]
        width = after.numel()
        columns = planes.contiguous().view(before.numel(), 1, -1, width).permute(0, 3, 1, 2)
        kernel = taps.expand(width, 1, 1, -1).contiguous()
        columns = functional.conv2d(columns, kernel, padding=(0, padding), groups=width)
        planes = columns.permute(0, 2, 3, 1).reshape(*before, -1, *after)
    return planes.mT


def _transposed(maps: Tensor) -> Tensor:
    """`maps.mT.contiguous()`. A channel shuffle is torch's one vectorised transpose."""
    flat = maps.reshape(-1, 1, 1, maps.shape[-2:].numel()).permute(0, 3, 1, 2)
    return functional.channel_shuffle(flat, maps.shape[-2]).reshape(maps.mT.shape)


def by_rows(planes: Tensor, taps: Tensor, padding: int) -> Tensor:
    """For accelerators: the usual depthwise convolution, with the leading axes as channels."""
    for axis in range(1, planes.ndim - 1):
        before, after = planes.shape[:axis], planes.shape[axis + 1 :]
        count = before.numel()
        kernel = taps.expand(count, 1, 1, -1).contiguous()
        rows = planes.contiguous().view(count, -1, after.numel())
        rows = functional.conv2d(rows, kernel.mT, padding=(padding, 0), groups=count)
        planes = rows.view(*before, -1, *after)
    rows = functional.conv2d(rows, kernel, padding=(0, padding), groups=count)
    return rows.view(*planes.shape[:-1], -1)


class _Blur(torch.autograd.Function):
    """The blur is its own backward, which is far cheaper than autograd's sum of padded slices."""

    setpoint_repeatable = True  # an objective may run this backward to measure a gradient

    @staticmethod
    def forward(ctx: Any, maps: Tensor, window: Window, padding: int) -> Tensor:
        ctx.window, ctx.padding = window, padding
        return convolve(maps, window, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        direct = torch.compiler.is_compiling() or is_batched(grad)
        transpose = shifted_sums if direct else _Blur.apply
        return transpose(grad, ctx.window, ctx.window.size - 1 - ctx.padding), None, None

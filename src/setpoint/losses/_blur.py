"""A separable, symmetric blur of the last two axes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from setpoint.losses._core.arguments import constant
from setpoint.losses._core.execution import is_batched, is_transformed, without_autocast

Taps = tuple[float, ...]


def window_taps(size: int, sigma: float | None) -> Taps:
    """A Gaussian window that sums to 1, or a box if `sigma` is None."""
    if sigma is None:
        return (1 / size,) * size
    taps = [math.exp(-((i - size // 2) ** 2) / (2 * sigma**2)) for i in range(size)]
    total = sum(taps)
    return tuple([tap / total for tap in taps])


def blur(maps: Tensor, taps: Taps) -> Tensor:
    """The weighted mean of each window that fits inside `maps`. It is differentiable."""
    if is_transformed():
        return shifted_sums(maps, taps, 0)
    blurred = _Blur.apply(maps, taps, 0)
    if torch.compiler.is_compiling():
        # The compiler takes sums to be free, and would blur again in backward. It saves a `cat`.
        return torch.cat([blurred, _zeros(blurred, -2, 1)], -2)[..., :-1, :]
    return blurred


def convolve(maps: Tensor, taps: Taps, padding: int) -> Tensor:
    """`blur` without a graph, after padding with zeros. Full padding gives its transpose."""
    if torch.compiler.is_compiling() or len(taps) <= 3 or maps.numel() == 0:
        return shifted_sums(maps, taps, padding)
    if maps.is_cpu and (maps.dtype != torch.float32 or not torch.backends.mkldnn.is_available()):
        return shifted_sums(maps, taps, padding)
    if not maps.is_cpu and maps.shape[:-2].numel() == 1:
        # One plane makes no depthwise convolution, so cuDNN would take it and round it to TF32.
        return shifted_sums(maps, taps, padding)
    with without_autocast(maps):
        method = by_columns if maps.is_cpu else by_planes
        blurred = method(maps.flatten(0, -3), constant(taps, maps), padding)
    return blurred.unflatten(0, maps.shape[:-2])


def shifted_sums(maps: Tensor, taps: Taps, padding: int) -> Tensor:
    """Works everywhere, and compiles to one tight loop for each axis."""
    middle = len(taps) // 2
    for dim in (-2, -1):
        if padding:
            # Compiled, `pad` would test the bounds at every tap.
            border = _zeros(maps, dim, padding)
            maps = torch.cat([border, maps, border], dim)
        shifts = [maps.narrow(dim, i, maps.shape[dim] - 2 * middle) for i in range(len(taps))]
        maps = shifts[middle] * taps[middle]
        for i in range(middle):
            maps.add_(shifts[i] + shifts[-1 - i], alpha=taps[i])
    return maps


def _zeros(like: Tensor, dim: int, length: int) -> Tensor:
    shape = list(like.shape)
    shape[dim] = length
    return like.new_zeros(shape)


def by_columns(planes: Tensor, taps: Tensor, padding: int) -> Tensor:
    """For oneDNN, whose depthwise convolution is fast only with many channels, stored last.

    A plane's columns are such channels as they lie. Blur down them, transpose, and repeat.
    """
    planes = planes.contiguous()
    for _ in range(2):
        count, _, width = planes.shape
        kernel = taps.expand(width, 1, 1, -1).contiguous()
        columns = planes.unsqueeze(1).permute(0, 3, 1, 2)
        columns = functional.conv2d(columns, kernel, padding=(0, padding), groups=width)
        height = columns.shape[-1]
        # A channel shuffle is torch's one vectorised transpose.
        flat = columns.permute(0, 2, 3, 1).reshape(count, 1, 1, -1).permute(0, 3, 1, 2)
        planes = functional.channel_shuffle(flat, height).reshape(count, width, height)
    return planes


def by_planes(planes: Tensor, taps: Tensor, padding: int) -> Tensor:
    """For accelerators: the usual depthwise convolution, with each plane as a channel."""
    count = planes.shape[0]
    kernel = taps.expand(count, 1, 1, -1).contiguous()
    planes = functional.conv2d(planes.contiguous(), kernel, padding=(0, padding), groups=count)
    return functional.conv2d(planes, kernel.mT.contiguous(), padding=(padding, 0), groups=count)


class _Blur(torch.autograd.Function):
    """The blur is its own backward, which is far cheaper than autograd's sum of padded slices."""

    setpoint_repeatable = True  # an objective may run this backward to measure a gradient

    @staticmethod
    def forward(ctx: Any, maps: Tensor, taps: Taps, padding: int) -> Tensor:
        ctx.taps, ctx.padding = taps, padding
        return convolve(maps, taps, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        direct = torch.compiler.is_compiling() or is_batched(grad)
        transpose = shifted_sums if direct else _Blur.apply
        return transpose(grad, ctx.taps, len(ctx.taps) - 1 - ctx.padding), None, None

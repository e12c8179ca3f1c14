"""The weighted mean of each window, in torch's operations."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from setpoint._torch import are_transforms_active, is_legacy_batched
from setpoint.losses._core.constants import on_device
from setpoint.losses._core.execution import is_plain_eager, without_autocast
from setpoint.losses._ssim.window import Window

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_BLOCK = 16  # the floats in a vector register


def blur(maps: Tensor, window: Window) -> Tensor:
    """The weighted mean of each window that fits inside `maps`. It is differentiable."""
    if is_plain_eager(maps):
        return _Blur.apply(maps, window, 0)
    if are_transforms_active() or not torch.compiler.is_compiling():
        return shifted_sums(maps, window, 0)
    blurred = _Blur.apply(maps, window, 0)
    # The compiler takes sums to be free, and would blur again in backward. It saves a `cat`.
    return torch.cat([blurred, _zeros(blurred, -2, 1)], -2)[..., :-1, :]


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
        blurred = method(maps.flatten(0, len(planes) - 1), on_device(window.taps(), maps), padding)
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
    """For oneDNN, whose convolutions are fast only with many channels, stored last.

    The axes after the blurred one are such channels as they lie, which serves all but the last.
    """
    width = planes.shape[-1]
    zeros = padding + -(width + padding) % _BLOCK
    planes = functional.pad(planes, (0, zeros)) if zeros else planes.contiguous()
    for axis in range(1, planes.ndim - 1):
        before, after = planes.shape[:axis], planes.shape[axis + 1 :]
        channels = after.numel()
        columns = planes.view(before.numel(), 1, -1, channels).permute(0, 3, 1, 2)
        kernel = taps.expand(channels, 1, 1, -1).contiguous()
        columns = functional.conv2d(columns, kernel, padding=(0, padding), groups=channels)
        planes = columns.permute(0, 2, 3, 1).reshape(*before, -1, *after)
    return _along_rows(planes, taps, padding)[..., : width + 2 * padding - len(taps) + 1]


def _along_rows(planes: Tensor, taps: Tensor, padding: int) -> Tensor:
    """Blur each plane as one long row, of blocks of pixels that are a convolution's channels.

    Each row ends in `padding` zeros or more, which pad the next row too. Its last results are void.
    """
    reach = math.ceil((len(taps) - 1) / _BLOCK)
    span = _BLOCK * (reach + 1)
    # A banded matrix, whose row `i` has the taps from column `i` on.
    band = functional.pad(taps, (_BLOCK - 1, span - len(taps))).unfold(0, span, 1).flip(0)
    kernel = band.reshape(_BLOCK, 1, -1, _BLOCK).permute(0, 3, 1, 2)
    blocks = planes.view(len(planes), 1, -1, _BLOCK).permute(0, 3, 1, 2)
    blurred = functional.conv2d(blocks, kernel, padding=(0, reach)).permute(0, 2, 3, 1).flatten(1)
    return blurred.narrow(1, _BLOCK * reach - padding, planes[0].numel()).view(planes.shape)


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
        is_plain = is_plain_eager(grad) and not is_legacy_batched(grad)
        transpose = _Blur.apply if is_plain else shifted_sums
        return transpose(grad, ctx.window, ctx.window.size - 1 - ctx.padding), None, None

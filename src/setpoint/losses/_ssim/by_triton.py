"""Launching the Triton kernels, as one node of the graph."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from setpoint.losses._core.arguments import working_dtype
from setpoint.losses._core.execution import is_plain_backward, savable
from setpoint.losses._core.fusing import plain_gradients
from setpoint.losses._core.selection import Selection, spread
from setpoint.losses._ssim import by_torch, kernels
from setpoint.losses._ssim.window import Window

OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}


class Plan(NamedTuple):
    """What the kernels are compiled for."""

    taps: tuple[float, ...]
    falloff: float
    least_coverage: float
    margin: int  # how far a window reaches from its centre
    border: int  # how far the padding reaches from the image: as far, or 0
    depth_border: int
    reflects: bool
    is_volume: bool
    luminance: bool
    moments: int  # the number of blurred maps, of which the fifth is the mask's
    derivatives: int  # the number of maps kept for backward, of which the fourth is for the target


def compare(
    pred: Tensor,
    target: Tensor,
    valid: Tensor | None,
    weight: Tensor | None,
    window: Window,
    kept: int | None,
) -> Any:
    """Each window's weighted loss if `kept` is None. The inputs may have any dtype and strides.

    Otherwise the summed loss, count and weight of the windows, over all but the `kept` first axes.
    `valid` and `weight` have the images' shape.
    """
    wanted = torch.is_grad_enabled() and (pred.requires_grad or target.requires_grad)
    plan = _plan(window, valid is not None, 3 + target.requires_grad if wanted else 0)
    return _Kernels.apply(savable(pred), savable(target), valid, weight, window, plan, kept)


@lru_cache(maxsize=64)
def _plan(window: Window, is_masked: bool, derivatives: int) -> Plan:
    margin, is_volume = window.size // 2, len(window.axes) == 3
    border = 0 if window.padding == "valid" else margin
    return Plan(
        taps=tuple(window.taps()),
        falloff=window.falloff(),
        least_coverage=window.least_coverage(),
        margin=margin,
        border=border,
        depth_border=border if is_volume else 0,
        reflects=window.padding == "reflect",
        is_volume=is_volume,
        luminance=window.luminance,
        moments=5 if is_masked else 4,
        derivatives=derivatives,
    )


def launch(kernel: Any, planes: int, shape: tuple[int, ...], plan: Plan, *arguments: Any) -> None:
    """Run one program for each tile of `shape`, in each plane."""
    kernel[(planes * _tiles(shape),)](*arguments, shape, plan, **OPTIONS)


def _tiles(shape: tuple[int, ...]) -> int:
    depth, height, width = shape
    return depth * math.ceil(height / kernels.ROWS.value) * math.ceil(width / kernels.COLUMNS.value)


def _size(images: Tensor) -> tuple[int, ...]:
    """`(C, D, H, W)`, with 1 for an axis that the images lack."""
    channels, depth = (*images.shape[1:-2], 1, 1)[:2]
    return channels, depth, *images.shape[-2:]


def _strided(images: Tensor | None) -> tuple[Any, ...] | None:
    """The tensor and its strides as `(B, C, D, H, W)`."""
    if images is None:
        return None
    strides = images.stride()
    return images, *strides[:-2], *[0] * (5 - len(strides)), *strides[-2:]


class _Kernels(torch.autograd.Function):
    setpoint_repeatable = True  # backward only reads what forward saved

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        pred, target, valid, weight, window, plan, kept = arguments
        dtype = working_dtype(pred=pred, target=target)
        leading, size = pred.shape[: window.axes[0]], _size(pred)
        planes, lost = leading.numel(), 2 * (plan.margin - plan.border)
        windows = size[1] - lost * plan.is_volume, size[2] - lost, size[3] - lost

        def new(*shape: int) -> Tensor:
            return pred.new_empty(shape, dtype=dtype)

        shape = size[1] + 2 * plan.depth_border, size[2] + 2 * plan.border, windows[2]
        levels, moments = new(planes, 2), new(planes, plan.moments, *shape)
        losses = new(*leading, *windows[window.axes[0] :]) if kept is None else None
        sums = None if kept is None else new(*leading, _tiles(windows), 3)
        derivatives = new(planes, plan.derivatives, *windows) if plan.derivatives else None
        with torch.cuda.device_of(pred):
            images = _strided(pred), _strided(target), _strided(valid)
            launch(kernels.blur_rows, planes, shape, plan, *images, size, levels, moments)
            if plan.is_volume:
                shape = 1, windows[0], shape[1] * shape[2]
                by_rows, moments = moments, new(planes, plan.moments, *shape)
                launch(kernels.blur_columns, planes * plan.moments, shape, plan, by_rows, moments)
            inputs = moments, images[2], _strided(weight), size, levels, window.data_range
            launch(kernels.score, planes, windows, plan, *inputs, losses, sums, derivatives)

        ctx.settings = window, plan, kept
        ctx.save_for_backward(pred, target, valid, weight, levels, derivatives)
        if sums is None:
            return losses
        # Autograd forbids changing in place a view that a custom function returns.
        total, count, mass = [
            x.detach() for x in sums.sum(tuple(range(kept, sums.ndim - 1))).unbind(-1)
        ]
        ctx.mark_non_differentiable(count, mass)
        ctx.set_materialize_grads(False)
        return total, count, mass

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 7
        pred, target, valid, weight, levels, derivatives = ctx.saved_tensors
        window, plan, kept = ctx.settings
        if not is_plain_backward(grad):

            def plain(pred: Tensor, target: Tensor) -> Tensor:
                pred, target = pred.to(levels.dtype), target.to(levels.dtype)
                losses = by_torch.dissimilarity(pred, target, valid, window)
                losses = window.select(Selection(pred, valid, weight)).weighted(losses)
                return losses if kept is None else losses.sum(tuple(range(kept, losses.ndim)))

            return *plain_gradients(plain, [pred, target], grad), *[None] * 5

        size, (planes, maps, *windows) = _size(pred), derivatives.shape
        of_windows = grad if kept is None else None
        of_planes = None if kept is None else spread(grad, pred).expand(pred.shape)
        slopes = [
            torch.empty_like(x) if is_wanted else None
            for x, is_wanted in zip((pred, target), ctx.needs_input_grad, strict=False)
        ]
        with torch.cuda.device_of(pred):
            shape = windows[0], size[2], windows[2]
            shares = derivatives.new_empty(planes, maps, *shape)
            inputs = derivatives, _strided(of_windows), size
            launch(kernels.spread_columns, planes, shape, plan, *inputs, shares)
            if plan.is_volume:
                shape = 1, size[1], shape[1] * shape[2]
                by_columns, shares = shares, shares.new_empty(planes, maps, *shape)
                launch(kernels.spread_columns, planes, shape, plan, by_columns, None, size, shares)
            images = map(_strided, (pred, target, valid, of_planes))
            outputs = map(_strided, slopes)
            launch(
                kernels.spread_rows, planes, size[1:], plan, shares, *images, size, levels, *outputs
            )
        return *slopes, *[None] * 5

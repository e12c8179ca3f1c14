"""The structural dissimilarity of each window, in torch's operations.

It is written for the sum and the difference of the two images. That takes four blurs instead of
five, and is exactly 0 for equal images. A window's moments are over its valid pixels.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from setpoint.losses._core import fusing
from setpoint.losses._core.execution import is_plain_backward, is_plain_eager, savable
from setpoint.losses._core.masks import as_numbers, keep
from setpoint.losses._core.selection import Selection
from setpoint.losses._ssim import in_place
from setpoint.losses._ssim.blur import blur
from setpoint.losses._ssim.window import Window

# On a CPU, planes are taken about this many pixels at a time, so that they stay in the cache.
_CHUNK = 200_000


def dissimilarity(pred: Tensor, target: Tensor, valid: Tensor | None, window: Window) -> Tensor:
    """`1 - SSIM` for each window, and 0 if its centre is invalid."""
    return _each_window(*_padded(pred, target, valid, window), window)


def plane_totals(
    windows: Selection, pred: Tensor, target: Tensor, valid: Tensor | None, window: Window
) -> Tensor:
    """The weighted sum of `dissimilarity` over the valid windows of each plane."""
    padded = _padded(pred, target, valid, window)
    return fusing.fast_path(_totals, _fused_totals, windows, *padded, window=window)


def _padded(
    pred: Tensor, target: Tensor, valid: Tensor | None, window: Window
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The images with their border and with 0 where invalid, and `valid` as ones and zeros."""
    pred, target = window.pad(keep(pred, valid)), window.pad(keep(target, valid))
    return pred, target, None if valid is None else window.pad(as_numbers(valid).to(pred.dtype), 1)


def _each_window(pred: Tensor, target: Tensor, valid: Tensor | None, window: Window) -> Tensor:
    needs_formula = torch.is_grad_enabled() and target.requires_grad
    if is_plain_eager(pred, target) and not needs_formula and pred.numel():
        return _Fused.apply(savable(pred), savable(target), valid, window)
    return _formula(pred, target, valid, window)


def _formula(pred: Tensor, target: Tensor, valid: Tensor | None, window: Window) -> Tensor:
    coverage = None if valid is None else blur(valid, window).clamp_min(window.least_coverage())

    def mean(maps: Tensor) -> Tensor:
        return blur(maps, window) if coverage is None else blur(maps, window) / coverage

    level, other_level = window.level(pred, valid), window.level(target, valid)
    pred, target = pred - level, target - other_level
    if valid is not None:
        pred, target = pred * valid, target * valid
    # Blurring the images themselves spares backward a blur when the target has no gradient.
    ours, theirs = mean(pred), mean(target)
    sums, differences = ours + theirs, ours - theirs
    for_means, for_variances = window.stabilisers()
    # Rounding can take a variance below 0. Unlike a clamp, `abs` compiles without booleans.
    similarity = _agreement(
        (mean((pred + target).square()) - sums.square()).abs(),
        (mean((pred - target).square()) - differences.square()).abs(),
        for_variances,
    )
    if window.luminance:
        sums, differences = sums + (level + other_level), differences + (level - other_level)
        similarity = similarity * _agreement(sums.square(), differences.square(), for_means)
    return _counted(1 - similarity, valid, window)


def _counted(values: Tensor, valid: Tensor | None, window: Window) -> Tensor:
    # A product, so that a NaN at a valid pixel shows even if no window around it counts.
    return values if valid is None else values * window.centres(valid)


def _agreement(of_sum: Tensor, of_difference: Tensor, stabiliser: float) -> Tensor:
    return 1 - 2 * of_difference / (of_sum + of_difference + stabiliser)


def _totals(
    windows: Selection, pred: Tensor, target: Tensor, valid: Tensor | None, *, window: Window
) -> Tensor:
    return windows.weighted(_each_window(pred, target, valid, window)).sum(window.axes)


def _fused_totals(
    windows: Selection, pred: Tensor, target: Tensor, valid: Tensor | None, *, window: Window
) -> tuple[Tensor, Tensor]:
    totals, slopes = [], []
    gates = windows.weight
    if gates is None and windows.valid is not None:
        gates = as_numbers(windows.valid)
    for *inputs, gate in _chunks(window, pred, target, valid, gates):
        losses, saved = in_place.compare(window, *inputs)
        if gate is not None:
            gate = gate.to(losses.dtype)
            losses.mul_(gate)
        totals.append(losses.sum(window.axes))
        slopes.append(in_place.pull_back(window, saved, gate))
    return _joined(totals, pred, window), _joined(slopes, pred, window)


class _Fused(torch.autograd.Function):
    setpoint_repeatable = True  # an objective may run this backward to measure a gradient

    @staticmethod
    def forward(
        ctx: Any, pred: Tensor, target: Tensor, valid: Tensor | None, window: Window
    ) -> Tensor:
        ctx.window = window
        parts = [in_place.compare(window, *x) for x in _chunks(window, pred, target, valid)]
        ctx.save_for_backward(pred, target, valid, *[x for _, saved in parts for x in saved])
        ctx.saved_per_chunk = len(parts[0][1])
        losses = _joined([losses for losses, _ in parts], pred, window)
        return _counted(losses.contiguous(), valid, window)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pred, target, valid, *saved = ctx.saved_tensors
        if not is_plain_backward(grad):
            formula = partial(_formula, target=target, valid=valid, window=ctx.window)
            return *fusing.plain_gradients(formula, [pred], grad), None, None, None
        size, grad = ctx.saved_per_chunk, _counted(grad, valid, ctx.window)
        slopes = [
            in_place.pull_back(ctx.window, saved[i * size : (i + 1) * size], part)
            for i, (_, part) in enumerate(_chunks(ctx.window, pred, grad))
        ]
        return _joined(slopes, pred, ctx.window), None, None, None


def _chunks(window: Window, pred: Tensor, *others: Tensor | None) -> Iterator[list[Any]]:
    """The tensors with their planes on axis 0, a few planes at a time."""
    planes = [x if x is None else x.flatten(0, window.axes[0] - 1) for x in (pred, *others)]
    count, pixels = pred.shape[: window.axes[0]].numel(), pred.shape[window.axes[0] :].numel()
    step = max(_CHUNK // pixels, 1) if pred.is_cpu else count
    if step >= count:
        yield planes
        return
    for start in range(0, count, step):
        yield [x if x is None else x[start : start + step] for x in planes]


def _joined(chunks: list[Tensor], pred: Tensor, window: Window) -> Tensor:
    joined = chunks[0] if len(chunks) == 1 else torch.cat(chunks)
    # Autograd forbids changing in place a view that a custom function returns.
    return joined.unflatten(0, pred.shape[: window.axes[0]]).detach()

"""The structural dissimilarity of each window, in torch's operations.

It is written for the sum and the difference of the two images. That takes four blurs instead of
five, and is exactly 0 for equal images. A window's moments are over its valid pixels.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from setpoint.losses._core.execution import is_plain_backward, is_plain_eager, savable
from setpoint.losses._core.fusing import plain_gradients
from setpoint.losses._core.masks import as_numbers, keep
from setpoint.losses._ssim.blur import blur, convolve
from setpoint.losses._ssim.window import Window

# On a CPU, planes are taken about this many pixels at a time, so that they stay in the cache.
_CHUNK = 200_000


def dissimilarity(pred: Tensor, target: Tensor, valid: Tensor | None, window: Window) -> Tensor:
    """`1 - SSIM` for each window, and 0 if its centre is invalid."""
    pred, target = window.pad(keep(pred, valid)), window.pad(keep(target, valid))
    valid = None if valid is None else window.pad(as_numbers(valid).to(pred.dtype), 1)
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


class _Fused(torch.autograd.Function):
    """`_formula` and its gradient for `pred` by hand, in place."""

    setpoint_repeatable = True  # an objective may run this backward to measure a gradient

    @staticmethod
    def forward(
        ctx: Any, pred: Tensor, target: Tensor, valid: Tensor | None, window: Window
    ) -> Tensor:
        losses = pred.new_empty(window.centres(pred).shape)
        chunks = _chunks(window, pred, target, valid, losses)
        saved = [x for chunk in chunks for x in _compare(window, *chunk)]
        ctx.window = window
        ctx.save_for_backward(pred, target, valid, *saved)
        return losses if valid is None else losses.mul_(window.centres(valid))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pred, target, valid, *saved = ctx.saved_tensors
        if not is_plain_backward(grad):
            formula = partial(_formula, target=target, valid=valid, window=ctx.window)
            return *plain_gradients(formula, [pred], grad), None, None, None
        window, slope = ctx.window, pred.new_empty(pred.shape)
        chunks = _chunks(window, slope, _counted(grad, valid, window))
        for (out, upstream), partials, centred in zip(chunks, saved[::2], saved[1::2], strict=True):
            back = convolve(partials * upstream, window, window.size - 1)
            torch.addcmul(back[0], back[1], centred[0], value=-1, out=out)
            out.addcmul_(back[2], centred[1], value=-1)
        return slope if valid is None else slope.mul_(valid), None, None, None


def _compare(
    window: Window, pred: Tensor, target: Tensor, valid: Tensor | None, out: Tensor
) -> tuple[Tensor, Tensor]:
    """Write the losses to `out`, and return their derivatives and the centred input maps."""
    maps = pred.new_empty(4 if valid is None else 5, *pred.shape)
    linear = maps[:2]
    torch.add(pred, target, out=maps[0])
    torch.sub(pred, target, out=maps[1])
    levels = window.level(linear, valid)
    linear.sub_(levels)
    if valid is not None:
        linear.mul_(maps[4].copy_(valid))
    torch.square(linear, out=maps[2:4])
    moments = convolve(maps, window, 0)
    if valid is not None:
        coverage = moments[4].clamp_min_(window.least_coverage())
        moments[:4].div_(coverage)

    for_means, for_variances = window.stabilisers()
    means, (total, gap) = moments[:2], moments[2:4].unbind()
    moments[2:4].addcmul_(means, means, value=-1).abs_()
    structure = torch.rsub(gap.div_(total.add_(gap).add_(for_variances)), 1, alpha=2)
    if window.luminance:
        of_sum, of_difference = (means + levels).unbind()
        shade = of_difference.square()
        brightness = torch.addcmul(shade, of_sum, of_sum).add_(for_means)
        luminance = torch.rsub(shade.div_(brightness), 4, alpha=8)  # 4 times the luminance
        torch.addcmul(pred.new_ones(()), luminance, structure, value=-0.25, out=out)
        pull = luminance.div_(total)
    else:
        torch.mul(gap, 2, out=out)
        pull = total.reciprocal().mul_(4)

    # `moments[1:4]` become the derivatives: a part that is the same for all of a window's pixels,
    # and minus the factors of a pixel's centred sum and difference.
    torch.mul(pull, gap, out=total)
    torch.sub(total, pull, out=gap)
    shared = means[1].mul_(gap).addcmul_(means[0], total)
    if window.luminance:
        tilt = of_sum.add_(of_difference).mul_(shade).sub_(of_difference)
        shared.addcmul_(tilt, structure.div_(brightness), value=-4)
    return moments[1:4] if valid is None else moments[1:4].div_(coverage), linear


def _chunks(window: Window, pred: Tensor, *others: Tensor | None) -> Iterator[list[Any]]:
    """The tensors with their planes on axis 0, a few planes at a time."""
    planes = [x if x is None else x.flatten(0, window.axes[0] - 1) for x in (pred, *others)]
    count, pixels = pred.shape[: window.axes[0]].numel(), pred.shape[window.axes[0] :].numel()
    step = max(_CHUNK // pixels, 1) if pred.is_cpu else count
    for start in range(0, count, step):
        yield [x if x is None else x[start : start + step] for x in planes]

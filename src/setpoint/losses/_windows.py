"""The structural dissimilarity of each window, which SSIM, MS-SSIM and photometric losses share.

It is written for the sum and the difference of the two images. That takes four blurs instead of
five, and is exactly 0 for equal images.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from setpoint.losses._blur import Taps, blur, convolve
from setpoint.losses._core.fusing import fast_path
from setpoint.losses._core.masks import stored
from setpoint.losses._core.selection import Selection

# On a CPU, planes are taken about this many pixels at a time, so that they stay in the cache.
_CHUNK = 200_000


class Window(NamedTuple):
    """What SSIM compares over. Without `luminance`, it is contrast and structure alone."""

    taps: Taps
    data_range: float
    luminance: bool = True


def reflect(maps: Tensor, margin: int) -> Tensor:
    """Pad the last two axes by reflection, or by repetition if they are too short for it."""
    mode = "reflect" if min(maps.shape[-2], maps.shape[-1]) > margin else "replicate"
    if mode == "replicate" or not torch.are_deterministic_algorithms_enabled():
        return functional.pad(maps, (margin,) * 4, mode=mode)
    # CUDA has no deterministic backward for reflection.
    for dim in (-2, -1):
        before, after = maps.narrow(dim, 1, margin), maps.narrow(dim, -1 - margin, margin)
        maps = torch.cat([before.flip(dim), maps, after.flip(dim)], dim)
    return maps


def inner(maps: Tensor, size: int) -> Tensor:
    """The centre of each window that fits inside `maps`."""
    margin = size // 2
    return maps[..., margin : maps.shape[-2] - margin, margin : maps.shape[-1] - margin]


def erode(valid: Tensor, size: int) -> Tensor:
    """1 for each window that holds only ones."""
    for dim in (-2, -1):
        reach = 1
        while reach < size:
            step = min(reach, size - reach)
            length = valid.shape[dim] - step
            valid = valid.narrow(dim, 0, length) * valid.narrow(dim, step, length)
            reach += step
        valid = stored(valid)
    return valid


def whole_windows(pixels: Selection, size: int) -> Selection:
    """The windows without a hole, each with the weight of its centre."""
    return pixels.over(
        inner(pixels.like, size),
        None if pixels.valid is None else erode(pixels.valid, size),
        None if pixels.weight is None else inner(pixels.weight, size),
    )


def dissimilarity(pred: Tensor, target: Tensor, window: Window) -> Tensor:
    """`1 - SSIM` for each window that fits inside the images."""
    # Blurring the images themselves spares backward a blur when the target has no gradient.
    ours, theirs = blur(pred, window.taps), blur(target, window.taps)
    squared_means = (ours + theirs).square(), (ours - theirs).square()
    # Rounding can take a variance below 0. Unlike a clamp, `abs` compiles without booleans.
    variances = [
        (blur(maps.square(), window.taps) - squared_mean).abs()
        for maps, squared_mean in zip((pred + target, pred - target), squared_means, strict=True)
    ]
    for_means, for_variances = _stabilisers(window)
    similarity = _agreement(variances[0], variances[1], for_variances)
    if window.luminance:
        similarity = similarity * _agreement(squared_means[0], squared_means[1], for_means)
    return 1 - similarity


def plane_totals(windows: Selection, pred: Tensor, target: Tensor, window: Window) -> Tensor:
    """The weighted sum of `dissimilarity` over the valid windows of each plane."""
    return fast_path(_plain, _fused, windows, pred, target, window=window)


def _stabilisers(window: Window) -> tuple[float, float]:
    # Twice the paper's C1 and C2, since (x + y)^2 + (x - y)^2 is twice x^2 + y^2.
    return 2 * (0.01 * window.data_range) ** 2, 2 * (0.03 * window.data_range) ** 2


def _agreement(of_sum: Tensor, of_difference: Tensor, stabiliser: float) -> Tensor:
    return 1 - 2 * of_difference / (of_sum + of_difference + stabiliser)


def _plain(windows: Selection, pred: Tensor, target: Tensor, *, window: Window) -> Tensor:
    return windows.weighted(windows.discard(dissimilarity(pred, target, window))).sum((-2, -1))


def _fused(
    windows: Selection, pred: Tensor, target: Tensor, *, window: Window
) -> tuple[Tensor, Tensor]:
    totals, slope = pred.new_empty(pred.shape[:-2]), pred.new_empty(pred.shape)
    gate = windows.valid if windows.weight is None else windows.weight
    tensors = [totals.view(-1), slope, pred, target, *([] if gate is None else [gate])]
    planes = [tensors[0], *[maps.flatten(0, -3) for maps in tensors[1:]]]
    step = max(_CHUNK // pred.shape[-2:].numel() if pred.is_cpu else totals.numel(), 1)
    for start in range(0, totals.numel(), step):
        _fuse_planes(window, *[maps[start : start + step] for maps in planes])
    return totals, slope


def _fuse_planes(
    window: Window, totals: Tensor, slope: Tensor, pred: Tensor, target: Tensor, gate: Any = None
) -> None:
    """Write the planes' totals and their gradient into `totals` and `slope`."""
    maps = pred.new_empty(4, *pred.shape)
    linear = maps[:2]
    torch.add(pred, target, out=maps[0])
    torch.sub(pred, target, out=maps[1])
    torch.mul(linear, linear, out=maps[2:])
    moments = convolve(maps, window.taps, 0)
    means = moments[:2].clone()
    moments[2:].sub_(moments[:2].square_()).abs_()

    # From here axis 0 is (luminance, structure), and each of these is a view into `moments`.
    of_sum, of_difference = moments[0::2], moments[1::2]
    for total, stabiliser in zip(of_sum.add_(of_difference), _stabilisers(window), strict=True):
        total.add_(stabiliser)
    halves = of_sum.mul_(0.5)
    gaps = of_difference.div_(halves)
    if not window.luminance:
        gaps[0].zero_()
    pulls = (1 - gaps).flip(0)
    losses = torch.addcmul(gaps[0], gaps[1], pulls[1]).clamp_min_(0)
    if gate is not None:
        losses.mul_(gate)
        pulls.mul_(gate)
    torch.sum(losses, (-2, -1), out=totals)
    if not window.luminance:
        pulls[0].zero_()

    # Overwrite `moments` with twice the derivative with respect to each squared mean and variance.
    pulls.div_(halves)
    torch.mul(gaps, pulls, out=of_sum).neg_()
    torch.add(of_sum, pulls, alpha=2, out=of_difference)
    moments[:2].sub_(moments[2:]).mul_(means)
    moments[1].add_(moments[0])
    back = convolve(moments[1:], window.taps, len(window.taps) - 1)
    torch.addcmul(back[0], back[1], maps[0], out=slope).addcmul_(back[2], maps[1])

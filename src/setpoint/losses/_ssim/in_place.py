"""`dissimilarity` and its gradient by hand, in torch's in-place operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from setpoint.losses._ssim.blur import convolve
from setpoint.losses._ssim.window import Window


def compare(
    window: Window, pred: Tensor, target: Tensor, valid: Tensor | None
) -> tuple[Tensor, tuple[Any, ...]]:
    """Each window's loss, and what `pull_back` needs. Planes are on axis 0."""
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
        losses = torch.addcmul(pred.new_ones(()), luminance, structure, value=-0.25)
        pull = luminance.div_(total)
    else:
        losses, pull = 2 * gap, total.reciprocal().mul_(4)

    # `moments[1:4]` become the derivatives: a part that is the same for all of a window's pixels,
    # and minus the factors of a pixel's centred sum and difference.
    torch.mul(pull, gap, out=total)
    torch.sub(total, pull, out=gap)
    shared = means[1].mul_(gap).addcmul_(means[0], total)
    if window.luminance:
        tilt = of_sum.add_(of_difference).mul_(shade).sub_(of_difference)
        shared.addcmul_(tilt, structure.div_(brightness), value=-4)
    partials = moments[1:4] if valid is None else moments[1:4].div_(coverage)
    return losses, (partials, linear, valid)


def pull_back(window: Window, saved: Sequence[Any], grad: Tensor | None) -> Tensor:
    """The gradient for `pred` of the losses, each multiplied by `grad` if that is given."""
    partials, linear, valid = saved
    back = convolve(partials if grad is None else partials * grad, window, window.size - 1)
    slope = torch.addcmul(back[0], back[1], linear[0], value=-1)
    slope.addcmul_(back[2], linear[1], value=-1)
    return slope if valid is None else slope.mul_(valid)

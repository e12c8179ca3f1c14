"""Each built-in loss beside its plain formula or a peer's version, with inputs for both."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional as F

from benchmarks.losses import published
from setpoint import depth, losses

CAMERA = (20.0, 20.0, 8.0, 6.0)


@dataclass(frozen=True)
class Pair:
    name: str
    built_in: Callable
    formula: Callable
    inputs: Callable


def images(shape=(3, 2, 12, 16)):
    target = torch.rand(shape)
    return (0.7 * target + 0.3 * torch.rand(shape)).requires_grad_(), target


def depths():
    noise, target = 0.5 + 9 * torch.rand(2, 3, 1, 12, 16)
    return (0.5 * noise + 0.6 * target).requires_grad_(), target * (torch.rand(target.shape) > 0.2)


def confident_depths():
    return *depths(), (1 + torch.rand(3, 1, 12, 16)).requires_grad_()


def classes():
    return torch.randn(3, 4, 12, 16, requires_grad=True), torch.randint(4, (3, 12, 16))


def vectors():
    pred, target = torch.randn(2, 2, 3, 12, 16)
    return pred.requires_grad_(), target, torch.rand(2, 12, 16) > 0.2


def confident_points():
    pred, target = torch.randn(2, 2, 12, 16, 3)
    confidence = (1 + torch.rand(2, 12, 16)).requires_grad_()
    return pred.requires_grad_(), target, confidence, torch.rand(2, 12, 16) > 0.2


def weights():
    return torch.randn(3, 4, 5, requires_grad=True), torch.randn(3, 4, requires_grad=True)


def of_squares(function):
    return lambda pred, target: function((pred - target).square()).mean()


def dice(logits, labels):
    pred, axes = logits.softmax(1), (0, 2, 3)
    truth = F.one_hot(labels, logits.shape[1]).movedim(-1, 1)
    return 1 - (2 * (pred * truth).sum(axes) / (pred + truth).sum(axes)).mean()


def similarities(x, y, size):
    """The maps of luminance and of contrast, under a Gaussian window (Wang et al., 2004)."""
    taps = (-((torch.arange(size, device=x.device) - size // 2) ** 2) / 4.5).softmax(0)
    window = (taps[:, None] * taps).expand(x.shape[1], 1, size, size).to(x.dtype)
    moments = (F.conv2d(t, window, groups=x.shape[1]) for t in (x, y, x * x + y * y, x * y))
    mean_x, mean_y, squares, product = moments
    power, joint = mean_x**2 + mean_y**2, mean_x * mean_y
    contrast = (2 * (product - joint) + 0.03**2) / (squares - power + 0.03**2)
    return (2 * joint + 0.01**2) / (power + 0.01**2), contrast


def ssim(pred, target):
    return 1 - math.prod(similarities(pred, target, 5)).mean()


def ms_ssim(pred, target):
    fine = similarities(pred, target, 3)[1]
    coarse = math.prod(similarities(F.avg_pool2d(pred, 2), F.avg_pool2d(target, 2), 3))
    return 1 - (fine.mean((2, 3)).relu() ** 0.4 * coarse.mean((2, 3)).relu() ** 0.6).mean()


def variation(image):
    return image.diff(dim=-1).abs().mean() + image.diff(dim=-2).abs().mean()


def _pair(built_in, formula, inputs=images, *, masked=False, **options):
    def call(*tensors):
        if masked:
            return built_in(*tensors[:-1], mask=tensors[-1], **options)
        return built_in(*tensors, **options)

    area = "depth." * (getattr(depth, built_in.__name__, None) is built_in)
    return Pair(area + built_in.__name__, call, formula, inputs)


def _penalty(built_in, power):
    def formula(*tensors):
        return sum(tensor.abs().pow(power).sum() for tensor in tensors)

    return Pair(built_in.__name__, lambda *tensors: built_in(tensors), formula, weights)


PAIRS = [
    _pair(losses.mse_loss, F.mse_loss),
    _pair(losses.l1_loss, F.l1_loss),
    _pair(losses.huber_loss, partial(F.huber_loss, delta=0.1), delta=0.1),
    _pair(losses.rmse_loss, published.rmse),
    _pair(losses.quantile_loss, partial(published.quantile, quantile=0.8), quantile=0.8),
    _pair(losses.log_cosh_loss, published.log_cosh),
    _pair(losses.charbonnier_loss, of_squares(lambda s: (s + 1).sqrt() - 1)),
    _pair(losses.cauchy_loss, of_squares(lambda s: (s / 2).log1p())),
    _pair(losses.welsch_loss, of_squares(lambda s: 1 - (-s / 2).exp())),
    _pair(losses.geman_mcclure_loss, of_squares(lambda s: 2 * s / (s + 4))),
    _pair(losses.cross_entropy, F.cross_entropy, classes),
    _pair(losses.focal_loss, published.focal, classes),
    _pair(losses.dice_loss, dice, classes),
    _pair(losses.distance_loss, published.distance, vectors, masked=True),
    _pair(losses.angular_loss, published.angle, vectors, masked=True),
    _pair(
        losses.confidence_loss, published.point_confidence, confident_points, masked=True, dim=-1
    ),
    _pair(losses.ssim_loss, ssim, data_range=1.0, window_size=5),
    _pair(losses.ms_ssim_loss, ms_ssim, data_range=1.0, window_size=3, scale_weights=(0.4, 0.6)),
    _pair(losses.total_variation, variation, lambda: images()[:1]),
    _penalty(losses.l1_penalty, 1),
    _penalty(losses.l2_penalty, 2),
    _pair(depth.l1_loss, published.depth_l1, depths),
    _pair(depth.l2_loss, published.depth_l2, depths),
    _pair(depth.relative_loss, published.relative, depths),
    _pair(depth.inverse_depth_loss, published.inverse_depth, depths),
    _pair(depth.berhu_loss, published.berhu, depths),
    _pair(depth.silog_loss, published.silog, depths),
    _pair(depth.confidence_loss, published.confidence, confident_depths),
    _pair(depth.scale_shift_invariant_loss, published.least_squares_invariant, depths),
    _pair(depth.pearson_loss, published.pearson, depths),
    _pair(depth.gradient_matching_loss, published.gradient_matching, depths),
    _pair(depth.smoothness_loss, published.smoothness, lambda: (depths()[0], images()[1])),
    _pair(depth.photometric_loss, published.photometric),
    _pair(
        depth.normal_loss, partial(published.normal, intrinsics=CAMERA), depths, intrinsics=CAMERA
    ),
]

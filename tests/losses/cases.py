"""Every loss with example inputs. A loss that is listed here inherits the property suite."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch

from setpoint import depth, losses

SHAPE = (3, 1, 9, 11)
ALL = ("mean", "weighted_mean", "sample_mean", "none", "sum")


@losses.pointwise
def log_ratio(pred, target, *, power=2):
    """A user's formula."""
    return (losses.safe.log(pred) - losses.safe.log(target)).abs() ** power


@dataclass
class Case:
    function: Callable
    module: Callable
    options: dict = field(default_factory=dict)
    inputs: int = 2
    channels: int = 1
    elementwise: bool = False  # "none" has the shape of the inputs
    pooled: bool = False
    zero_when_perfect: bool = True
    label: str = ""
    joins_channels: bool = False  # a pixel's channels are its classes or its vector

    def __call__(self, *tensors, **keywords):
        return self.function(*self.arguments(tensors), **self.options, **keywords)

    def arguments(self, tensors):
        """What the loss takes, given the floating-point tensors of one shape that tests vary."""
        if self.classifies and self.inputs == 1:
            return [*tensors, some_labels(tensors[0])]
        if self.classifies:
            return [tensors[0], some_probabilities(tensors[1], "multilabel" in self.options)]
        if self.function is losses.confidence_loss:
            return [*tensors[:2], tensors[2][:, :1]]
        return tensors

    def per_element(self, tensor):
        """`tensor`, which has the inputs' shape, in the fullest shape of a mask or weight."""
        return tensor[:, :1].clone() if self.joins_channels else tensor

    @property
    def classifies(self):
        return self.function in (losses.cross_entropy, losses.focal_loss, losses.dice_loss)

    @property
    def name(self):
        area = "depth." if self.is_depth else ""
        return area + self.function.__name__ + self.label

    @property
    def is_depth(self):
        return self.function.__module__.startswith("setpoint.depth")

    @property
    def finds_holes(self):
        return self.is_depth and self.function not in (
            depth.smoothness_loss,
            depth.photometric_loss,
        )

    @property
    def reductions(self):
        return ALL[:-1] if self.pooled else ALL

    def tensors(self, dtype=torch.float64, shape=SHAPE):
        shape = (shape[0], self.channels, *shape[2:]) if len(shape) == 4 else shape
        return [
            (0.5 + torch.rand(shape, dtype=torch.float64)).to(dtype) for _ in range(self.inputs)
        ]

    def perfect(self, tensors):
        if self.classifies:
            classes = torch.arange(self.channels).view(-1, 1, 1) + (self.channels == 1)
            is_label = some_labels(tensors[0])[:, None] == classes
            return [(2000 * is_label - 1000).to(tensors[0].dtype), *tensors[1:]]
        if self.function in (losses.total_variation, depth.smoothness_loss):
            return [torch.full_like(tensors[0], 0.7), *tensors[1:]]
        pred = 1 / tensors[1] if self.function is depth.inverse_depth_loss else tensors[1].clone()
        return [pred, *tensors[1:]]


def some_labels(logits):
    """A pattern of every class, which is the same in each sample."""
    batch, classes, height, width = logits.shape
    pattern = (
        torch.arange(height * width, device=getattr(logits, "device", None)) // 2 % max(classes, 2)
    )
    return pattern.view(height, width).repeat(batch, 1, 1)


def some_probabilities(values, multilabel):
    """Labels from values between 0.5 and 1.5, by a map that is linear, so a NaN stays in place."""
    if not torch.is_tensor(values):
        return values
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if multilabel:
        return values / 2
    return (values - values.mean(1, keepdim=True)) / 3 + 1 / values.shape[1]


def _labelled(module, label="", *, channels=3, soft=False, **options):
    return Case(
        module.function,
        module,
        options,
        inputs=1 + soft,
        channels=channels,
        pooled=module.pooled,
        zero_when_perfect=not soft and "label_smoothing" not in options,
        label=label,
        joins_channels="multilabel" not in options,
    )


def _vector(module, channels, **fields):
    return Case(module.function, module, channels=channels, joins_channels=True, **fields)


def _element(function, module, **options):
    return Case(function, module, options, elementwise=True)


def _invariant(label, **options):
    pair = depth.scale_shift_invariant_loss, depth.ScaleShiftInvariantLoss
    return Case(*pair, options, elementwise=True, label=label)


_WINDOW = {"data_range": 1.0, "window_size": 5}
CASES = [
    _element(losses.mse_loss, losses.MSELoss),
    _element(losses.l1_loss, losses.L1Loss),
    _element(losses.huber_loss, losses.HuberLoss, delta=0.3),
    _element(losses.quantile_loss, losses.QuantileLoss, quantile=0.8),
    _element(losses.charbonnier_loss, losses.CharbonnierLoss, scale=0.2),
    _element(losses.log_cosh_loss, losses.LogCoshLoss),
    _element(losses.cauchy_loss, losses.CauchyLoss, scale=0.4),
    _element(losses.welsch_loss, losses.WelschLoss, scale=0.4),
    _element(losses.geman_mcclure_loss, losses.GemanMcClureLoss, scale=0.4),
    _element(log_ratio, log_ratio.module, power=3),
    _labelled(losses.CrossEntropyLoss),
    _labelled(losses.CrossEntropyLoss, "-smoothed", label_smoothing=0.1, ignore_index=1),
    _labelled(losses.CrossEntropyLoss, "-soft", soft=True),
    _labelled(losses.FocalLoss, gamma=0.5, class_weight=(1.0, 2.0, 0.5)),
    _labelled(losses.FocalLoss, "-binary", channels=1, alpha=0.25),
    _labelled(losses.DiceLoss),
    _labelled(losses.FocalLoss, "-multilabel", soft=True, multilabel=True, class_weight=(1, 2, 3)),
    _labelled(losses.DiceLoss, "-soft", soft=True),
    _labelled(losses.DiceLoss, "-multilabel", soft=True, multilabel=True),
    _labelled(losses.DiceLoss, "-binary", channels=1, alpha=0.25, beta=1.0),
    _vector(losses.DistanceLoss, 2),
    _vector(losses.AngularLoss, 3),
    _vector(losses.ConfidenceLoss, 3, inputs=3, zero_when_perfect=False),
    Case(losses.rmse_loss, losses.RMSELoss, pooled=True),
    Case(losses.ssim_loss, losses.SSIMLoss, _WINDOW, channels=2),
    Case(losses.ssim_loss, losses.SSIMLoss, {**_WINDOW, "padding": "reflect"}, label="-reflect"),
    Case(losses.ssim_loss, losses.SSIMLoss, {**_WINDOW, "padding": "zeros"}, label="-zeros"),
    Case(
        losses.ms_ssim_loss,
        losses.MSSSIMLoss,
        {"data_range": 10.0, "window_size": 3, "scale_weights": (0.4, 0.6)},
        channels=2,
        pooled=True,
    ),
    Case(losses.total_variation, losses.TotalVariation, inputs=1, channels=2),
    _element(depth.l1_loss, depth.L1Loss),
    _element(depth.l2_loss, depth.L2Loss),
    _element(depth.relative_loss, depth.RelativeLoss),
    _element(depth.inverse_depth_loss, depth.InverseDepthLoss),
    _element(depth.berhu_loss, depth.BerHuLoss),
    Case(depth.berhu_loss, depth.BerHuLoss, {"threshold": 0.3}, elementwise=True, label="-fixed"),
    Case(
        depth.confidence_loss,
        depth.ConfidenceLoss,
        inputs=3,
        elementwise=True,
        zero_when_perfect=False,
    ),
    Case(depth.silog_loss, depth.SILogLoss, pooled=True),
    Case(depth.silog_loss, depth.SILogLoss, {"convention": "adabins"}, pooled=True, label="-ada"),
    _invariant(""),
    _invariant("-median-trim", alignment="median", trim=0.2),
    Case(depth.pearson_loss, depth.PearsonLoss, pooled=True),
    Case(depth.gradient_matching_loss, depth.GradientMatchingLoss),
    Case(depth.smoothness_loss, depth.SmoothnessLoss),
    Case(depth.photometric_loss, depth.PhotometricLoss, channels=2),
    Case(depth.normal_loss, depth.NormalLoss, {"intrinsics": (9.0, 8.0, 5.0, 4.0)}),
]


def each(cases=CASES):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


on_both_paths = pytest.mark.parametrize("path", ["shipped", "as-large"], indirect=True)


def some_mask(shape=SHAPE):
    """Leaves whole windows in the first two samples, and nothing in the last."""
    mask = torch.ones(shape, dtype=torch.bool)
    mask[0, ..., :2, :3] = mask[1, ..., -1, 1::3] = mask[1, ..., 2, 0] = mask[-1] = False
    return mask


def evaluate(loss, tensors, *, wrt=1, **keywords):
    """The result, and gradients for the first `wrt` tensors under an uneven upstream gradient."""
    leaves = [x.detach().requires_grad_() for x in tensors[:wrt]]
    result = loss(*leaves, *tensors[wrt:], **keywords)
    upstream = torch.linspace(0.5, 2, result.numel(), device=result.device).view(result.shape)
    return result.detach(), *torch.autograd.grad(result, leaves, upstream.to(result.dtype))

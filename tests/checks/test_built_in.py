"""Every built-in loss passes, as a function and as a module, with and without a mask."""

import inspect

import pytest
import torch

from setpoint import depth, losses
from setpoint.checks import check

NEEDED = ("intrinsics", "model_or_parameters")
BUILT_IN = [
    pytest.param(getattr(package, name), id=f"{package.__name__}.{name}")
    for package in (losses, depth)
    for name in package.__all__
    if name.lower().replace("_", "").endswith(("loss", "penalty", "variation"))
    and name != "PointwiseLoss"
]


def example(name, shape):
    if name in ("image", "warped"):
        return torch.rand(shape)
    return {
        "pred": 0.5 + 9 * torch.rand(shape),
        "target": 0.5 + 9 * torch.rand(shape),
        "logits": torch.randn(shape),
        "labels": torch.randint(max(2, shape[1]), (shape[0], *shape[2:])),
        "confidence": 1 + torch.rand(shape[0], 1, *shape[2:]),
        "intrinsics": torch.tensor([[20.0, 0, 12], [0, 20, 12], [0, 0, 1]]),
        "data_range": 10.0,
        "model_or_parameters": torch.nn.Linear(4, 3),
    }[name]


def required(function, shape):
    parameters = inspect.signature(function).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return {
        p.name: example(p.name, shape) for p in named if p.default is p.empty or p.name in NEEDED
    }


def assert_passes(loss, kwargs):
    report = check(loss, **kwargs)
    assert report.ok and not report.warnings, report


@pytest.mark.parametrize("loss", BUILT_IN)
def test_built_in_loss_passes(loss):
    size = 168 if "msssim" in loss.__name__.lower().replace("_", "") else 24
    is_depth = loss.__module__.startswith("setpoint.depth")
    shape = (2, 1 if is_depth or size > 24 else 3, size, size)
    is_module = isinstance(loss, type)
    loss = loss(**required(loss, shape)) if is_module else loss
    function = loss.forward if is_module else loss
    kwargs = required(function, shape)
    # The two forms share their code, so one takes the mask and the other does without.
    if not is_module and "mask" in inspect.signature(function).parameters:
        kwargs["mask"] = torch.ones(2, 1, size, size, dtype=torch.bool)
        kwargs["mask"][0, :, : size // 2] = False
    if is_module and "labels" in kwargs:
        kwargs["labels"][0, :5] = -100
    if not is_module and "confidence" in kwargs:
        kwargs["pred"].requires_grad_(), kwargs["confidence"].requires_grad_()
    assert_passes(loss, kwargs)


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.focal_loss, losses.dice_loss])
def test_binary_form_passes(loss):
    assert_passes(loss, required(loss, (2, 1, 24, 24)))


def test_ssim_of_volumes_passes():
    assert_passes(losses.ssim_loss, required(losses.ssim_loss, (2, 1, 12, 12, 12)))

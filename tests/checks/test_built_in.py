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


def example(name, size):
    shape = (2, 1, size, size)
    if name in ("image", "warped"):
        return torch.rand(shape)
    return {
        "pred": 0.5 + 9 * torch.rand(shape),
        "target": 0.5 + 9 * torch.rand(shape),
        "confidence": 1 + torch.rand(shape),
        "intrinsics": torch.tensor([[20.0, 0, 12], [0, 20, 12], [0, 0, 1]]),
        "data_range": 10.0,
        "model_or_parameters": torch.nn.Linear(4, 3),
    }[name]


def required(function, size):
    parameters = inspect.signature(function).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return {
        p.name: example(p.name, size) for p in named if p.default is p.empty or p.name in NEEDED
    }


@pytest.mark.parametrize("loss", BUILT_IN)
def test_built_in_loss_passes(loss):
    name = loss.__name__.lower().replace("_", "")
    size = 168 if "msssim" in name else 24
    is_module = isinstance(loss, type)
    loss = loss(**required(loss, size)) if is_module else loss
    function = loss.forward if is_module else loss
    kwargs = required(function, size)
    # The two forms share their code, so one takes the mask and the other does without.
    if not is_module and "mask" in inspect.signature(function).parameters:
        kwargs["mask"] = torch.ones(2, 1, size, size, dtype=torch.bool)
        kwargs["mask"][0, :, :5, :4] = False
    report = check(loss, **kwargs)
    assert report.ok and not report.warnings, report
    assert not [item for item in report.skipped if "itself failed" in item.reason], report

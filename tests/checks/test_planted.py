"""Each mechanical fault, planted in the plain formula of every built-in loss, is named.

A fault has several forms, and each formula gets one of them at random. A finding counts only if
the formula does not get it without the fault.
"""

import functools
import random

import pytest
import torch

from benchmarks.checks.formulas import PAIRS
from setpoint import check, depth, losses


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, incoming):
        return 2 * incoming * ctx.saved_tensors[0] ** 2


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, incoming):
        return incoming / 2


def hooked(x):
    x = x * 1
    x.register_hook(lambda gradient: gradient * 1.1)
    return x


def by_sample(formula, *inputs):
    return torch.stack([formula(*(x[i : i + 1] for x in inputs)) for i in range(len(inputs[0]))])


def weighted(fault):
    def planted(formula, *inputs):
        return fault(by_sample(formula, *inputs[:-1]), inputs[-1]).mean()

    planted.extra = lambda pred: torch.rand(len(pred))
    return planted


def masked(fault):
    """The formula sees the prediction only under a further mask, but for `fault`."""

    def planted(formula, pred, *rest):
        *rest, keep = rest
        rest = [x if x.shape != pred.shape else x.where(keep, 1.0) for x in rest]
        return formula(fault(pred, keep), *rest)

    planted.extra = lambda pred: torch.rand(len(pred), 1, *pred.shape[2:]) < 0.7
    return planted


FAULTS = {
    "a value or a gradient that is not finite": (
        {"nonfinite"},
        lambda f, p, *rest: f(p / p.std() * p.std(), *rest),
        lambda f, p, *rest: f(p + 1e-3 * p.abs().log(), *rest),
        lambda f, p, *rest: f(p * p / p, *rest),
        lambda f, p, *rest: f(torch.where(p > 1e3, (p - 1e3).sqrt(), p), *rest),
        lambda f, p, *rest: f(p.sign() * p.square().sqrt(), *rest),
        lambda f, p, *rest: f(p, *rest) + (p - p.mean()).square().mean().sqrt(),
    ),
    "a cut graph": (
        {"no-gradient", "wrong-gradient"},
        lambda f, p, *rest: f(p.detach(), *rest),
        lambda f, p, *rest: torch.tensor(f(p, *rest).item(), requires_grad=True),
        lambda f, p, *rest: f(p, *rest).detach() + 0.01 * p.square().mean(),
        lambda f, p, *rest: f((p * 255).round() / 255, *rest),
    ),
    "a wrong gradient": (
        {"wrong-gradient"},
        lambda f, p, *rest: f(p + 0.01 * Cube.apply(p), *rest),
        lambda f, p, *rest: Halved.apply(f(p, *rest)),
        lambda f, p, *rest: f(hooked(p), *rest),
    ),
    "a leak through a mask": (
        {"mask-leak"},
        masked(lambda p, keep: (p * (1 + 0.1 * p.std())).where(keep, 1.0)),
        masked(lambda p, keep: (0.9 * p + 0.1 * p.roll(1, -1)).where(keep, 1.0)),
    ),
    "a broadcast": (
        {"broadcast"},
        weighted(lambda each, weight: each[:, None] * weight),
        weighted(lambda each, weight: each * weight.unsqueeze(1)),
    ),
    "a changed input": (
        {"mutation"},
        lambda f, p, *rest: f(p.mul_(0.5), *rest),
        lambda f, p, *rest: f(p.clamp_(max=0.6 * float(p.detach().max())), *rest),
    ),
    "half precision": (
        {"half-precision"},
        lambda f, p, *rest: f(p * 1e5 / 1e5, *rest),
        lambda f, p, *rest: f(p * (p.square() * 1e-9 + 1e-8) / (p.square() * 1e-9 + 1e-8), *rest),
    ),
    "a device": (
        {"device"},
        lambda f, p, *rest: f(p * torch.ones(p.shape[-1]), *rest),
        lambda f, p, *rest: f(p + torch.zeros(p.shape), *rest),
    ),
}
SOUND_MASK = masked(lambda p, keep: p.where(keep, 1.0))


@functools.cache
def findings(pair, plant=None):
    torch.manual_seed(0)
    inputs = pair.inputs()
    inputs += (plant.extra(inputs[0]),) if hasattr(plant, "extra") else ()
    report = check(functools.partial(plant, pair.formula) if plant else pair.formula, *inputs)
    assert not any(item.crashed for item in report.skipped), report
    return {(f.code, f.severity, f.file, f.line) for f in report.errors + report.warnings}


def test_every_built_in_loss_has_a_formula():
    ends = ("loss", "penalty", "variation", "entropy")
    public = [f"depth.{name}" for name in depth.__all__] + list(losses.__all__)
    assert {name for name in public if name.endswith(ends)} == {pair.name for pair in PAIRS}


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_is_named(fault):
    (codes, *forms), draw, missed = FAULTS[fault], random.Random(0), []
    for pair in PAIRS:
        control = findings(pair, SOUND_MASK) if "mask-leak" in codes else findings(pair)
        found = findings(pair, form := draw.choice(forms)) - control
        if not any(code in codes for code, *_ in found):
            missed.append((pair.name, forms.index(form)))
    print(f"{fault}: {len(PAIRS) - len(missed)} of {len(PAIRS)}", *missed)
    assert len(missed) <= 0.05 * len(PAIRS), missed

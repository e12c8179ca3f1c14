"""Inverted maps, Pearson's loss, targets of any sign, and options that must not be dropped."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchmetrics.functional import pearson_corrcoef

from setpoint import depth
from tests.losses.cases import evaluate

RELATIVE = {
    "least-squares": depth.scale_shift_invariant_loss,
    "trimmed": partial(depth.scale_shift_invariant_loss, trim=0.2),
    "median": partial(depth.scale_shift_invariant_loss, alignment="median"),
    "pearson": depth.pearson_loss,
    "aligned": lambda pred, target, **shared: depth.gradient_matching_loss(
        depth.align(pred, target, **shared), target, **shared
    ),
}
each_loss = pytest.mark.parametrize("loss", RELATIVE.values(), ids=RELATIVE)


def ramp():
    return torch.linspace(1, 5, 64).view(1, 8, 8)


@each_loss
def test_an_inverted_map_is_worse_than_noise(loss):
    value, gradient = evaluate(loss, [6 - ramp() + 0.1 * torch.rand(1, 8, 8), ramp()])
    assert value > max(0.1, loss(ramp() + 0.3 * torch.rand(1, 8, 8), ramp()))
    # The median form is at its ceiling of 1 there, and flat, as published.
    assert gradient.abs().sum() > 0 or value.item() == pytest.approx(1)


@pytest.mark.parametrize("loss", [depth.scale_shift_invariant_loss, depth.pearson_loss])
def test_plain_descent_turns_an_inverted_map_over(loss):
    pred = 6 - ramp() + 0.3 * torch.rand(1, 8, 8)
    for _ in range(150):
        pred = pred - 30 * evaluate(loss, [pred, ramp()])[1]
    assert loss(pred, ramp()) < 1e-3


@pytest.mark.parametrize("slope", [-5, -0.2, 0.2])
def test_the_least_squares_loss_is_a_function_of_the_correlation(slope):
    target = 1 + torch.rand(1, 20, 20, dtype=torch.float64)
    pred = slope * target + 0.2 * torch.rand_like(target)

    def reference(pred, target):
        c = torch.corrcoef(torch.cat([pred, target]).flatten(1))[0, 1]
        return target.var(correction=0) * (0.5 - c if slope < 0 else (1 - c**2) / 2)

    for wrt in (1, 2):
        assert_close(
            evaluate(depth.scale_shift_invariant_loss, [pred, target], wrt=wrt),
            evaluate(reference, [pred, target], wrt=wrt),
        )


@pytest.mark.parametrize(("method", "pred"), [("least_squares", 6 - ramp()), ("median", -ramp())])
def test_alignment_never_turns_a_map_over(method, pred):
    assert (depth.align(pred, ramp(), method=method).flatten().diff() < 0).all()
    assert depth.metrics(pred, ramp(), align=method)["abs_rel"] > 0.5


def test_pearson_is_torchmetrics_for_each_image():
    target = (1 + torch.rand(3, 1, 9, 11)) * (
        torch.rand(3, 1, 9, 11) < torch.rand(3, 1, 1, 1) + 0.2
    )
    pred = 100 + torch.rand_like(target) + target * torch.tensor([1, -1, 0]).view(3, 1, 1, 1)

    def reference(pred, target):
        each = [pearson_corrcoef(p[t > 0], t[t > 0]) for p, t in zip(pred, target, strict=True)]
        return 1 - sum(each) / 3

    expected = evaluate(reference, [pred.double(), target.double()])
    assert_close(evaluate(depth.pearson_loss, [pred, target]), expected, check_dtype=False)


def test_pearson_weighs_the_moments():
    pred, target, weight = 0.1 + torch.rand(3, 1, 6, 7, dtype=torch.float64)
    (a, b), (_, c) = np.cov(pred.flatten(), target.flatten(), aweights=weight.flatten())
    actual = depth.pearson_loss(pred, target, weight=weight, reduction="weighted_mean")
    assert actual.item() == pytest.approx(1 - b / math.sqrt(a * c))


def test_pearson_trains_a_constant_prediction_and_leaves_out_a_constant_target():
    pred, target = torch.full((2, 8, 8), 0.3), torch.cat([ramp(), 0 * ramp() + 2])
    value, gradient = evaluate(depth.pearson_loss, [pred, target])
    assert value.item() == pytest.approx(1)
    assert depth.pearson_loss(-gradient[:1], ramp()) < 1e-5
    assert not gradient[1].any()


@each_loss
def test_finite_targets_count_whatever_their_sign(loss):
    target = torch.randn(2, 1, 8, 9, dtype=torch.float64)
    pred = target + torch.randn_like(target)
    target[..., 0, :] = 0
    target[..., 1, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    expected = evaluate(loss, [pred, target + 10])
    finite = partial(loss, valid="finite")
    assert_close(evaluate(finite, [pred, target]), expected)
    assert_close(torch.func.grad(finite)(pred, target), 2 * expected[1])
    torch.compiler.reset()  # torch 2.6 takes one `partial` for another
    assert_close(torch.compile(finite, fullgraph=True, backend="eager")(pred, target), expected[0])


@each_loss
def test_a_standardised_target_counts_whole(loss):
    target = torch.randn(2, 1, 32, 32, dtype=torch.float64)
    assert_close(
        evaluate(loss, [target.abs(), target]), evaluate(loss, [target.abs(), target + 10])
    )


@each_loss
def test_the_only_negative_value_of_an_image_marks_its_holes(loss):
    pred, target = torch.randn(2, 3, 1, 8, 9, dtype=torch.float64)
    known = torch.rand_like(target) > 0.3
    target[1:] += 10
    markers = torch.tensor([0, -1, -9999.0], dtype=torch.float64).view(3, 1, 1, 1)
    expected = evaluate(loss, [pred, target], valid="finite", mask=known)
    assert_close(evaluate(loss, [pred, target.where(known, markers)]), expected)


@pytest.mark.parametrize(
    "module", [depth.ScaleShiftInvariantLoss, depth.PearsonLoss, depth.GradientMatchingLoss]
)
def test_modules_hold_and_check_valid(module):
    pred, target = torch.randn(2, 1, 5, 6)
    expected = module.function(pred, target, valid="finite")
    assert (
        module(valid="finite")(pred, target) == expected != module(valid="positive")(pred, target)
    )
    for call in (module, partial(module.function, pred, target)):
        with pytest.raises(ValueError, match="valid must be one of"):
            call(valid=target > 0)


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (depth.SILogLoss, {"lam": 0.85, "convention": "depth_anything"}),
        (depth.BerHuLoss, {"fraction": 0.2, "threshold": 1.0}),
    ],
)
def test_a_stated_option_is_never_dropped(module, options):
    for call in (module, partial(module.function, ramp(), ramp())):
        with pytest.raises(ValueError, match=f"{next(iter(options))}.*only one"):
            call(**options)


@each_loss
@pytest.mark.parametrize("shape", [(16, 16, 1), (16, 16, 3), (2, 16, 16, 1)], ids=str)
def test_maps_with_channels_last_are_refused(loss, shape):
    with pytest.raises(ValueError, match="movedim"):
        loss(torch.rand(shape), torch.rand(shape))


@pytest.mark.parametrize("batch", [3, 4])
def test_a_padded_camera_matrix_is_not_read_as_one_camera_for_each_image(batch):
    pred, target = 1 + torch.rand(2, batch, 1, 5, 6)
    loss = partial(depth.normal_loss, pred, target)
    matrix = torch.eye(4)
    matrix[:2, :3] = torch.tensor([[9.0, 0, 2], [0, 8, 3]])
    expected = loss(intrinsics=(9, 8, 2, 3))
    assert_close(loss(intrinsics=matrix[:batch]), expected)
    assert_close(loss(intrinsics=torch.tensor([[9.0, 8, 2, 3]] * batch)), expected)

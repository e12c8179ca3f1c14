"""Distance, angle and confidence against torch's own operations."""

import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from setpoint import losses
from tests.losses.cases import evaluate

PEERS = {
    losses.distance_loss: lambda a, b, dim: torch.linalg.vector_norm(a - b, dim=dim),
    losses.angular_loss: lambda a, b, dim: functional.cosine_similarity(a, b, dim).acos(),
}
each_loss = pytest.mark.parametrize("loss", PEERS, ids=lambda loss: loss.__name__)
each_layout = pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((3, 3, 3, 3), 1),
        ((2, 4, 5, 2), -1),
        ((2, 3, 4, 5, 3), -1),
        ((2, 3, 2, 4, 5), 1),
        ((6, 9), 1),
        ((4, 7), 0),
        ((3,), 0),
    ],
    ids=str,
)


@each_loss
@each_layout
def test_the_value_and_gradients_are_torchs(loss, shape, dim):
    tensors = list(torch.randn(2, *shape, dtype=torch.float64))
    weight = torch.rand_like(tensors[0].sum(dim))
    mask = weight >= weight.median()

    def peer(a, b):
        return (weight * PEERS[loss](a, b, dim))[mask].mean()

    for wrt in (1, 2):
        expected = evaluate(peer, tensors, wrt=wrt)
        for given in (mask, mask.unsqueeze(dim), mask.unsqueeze(dim).expand(shape)):
            actual = evaluate(loss, tensors, wrt=wrt, dim=dim, mask=given, weight=weight)
            assert_close(actual, expected)
    assert_close(loss(*tensors, dim, reduction="none"), PEERS[loss](*tensors, dim))


@each_layout
def test_confidence_follows_its_formula_where_the_target_is_finite(shape, dim):
    pred, target = torch.randn(2, *shape, dtype=torch.float64)
    confidence = 1 + torch.randn_like(pred.sum(dim)).exp()
    known = confidence >= confidence.median()
    holed = target.clone()
    holed.select(dim, 1)[~known] = math.inf if dim == 1 else math.nan

    def formula(pred, c):
        return (c * (pred - target).norm(dim=dim) - 0.3 * c.log())[known].mean()

    def ours(pred, c):
        return losses.confidence_loss(pred, holed, c, dim, alpha=0.3)

    assert_close(*[evaluate(f, [pred, confidence], wrt=2) for f in (ours, formula)])


def test_the_distance_over_one_component_is_the_absolute_error():
    tensors = list(torch.randn(2, 3, 1, 4, 5))
    assert_close(evaluate(losses.distance_loss, tensors), evaluate(losses.l1_loss, tensors))


@pytest.mark.parametrize("wrt", [1, 2])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_lengths_neither_overflow_nor_vanish(scale, wrt):
    pred, target = torch.tensor([[[4.0, 4, 0]], [[1, 0, 0]]]) * scale
    value, gradient, *_ = evaluate(losses.distance_loss, [pred, target], wrt=wrt)
    assert_close((value / scale, 2 * gradient), (torch.tensor(5.0), torch.tensor([[0.6, 0.8, 0]])))
    value, gradient, *_ = evaluate(losses.angular_loss, [pred, target], wrt=wrt)
    assert_close(value, torch.tensor(math.pi / 4))
    assert_close(16 * scale * gradient, torch.tensor([[-1.0, 1, 0]]))


@pytest.mark.parametrize("wrt", [1, 2])
@pytest.mark.parametrize(
    ("pred", "angle", "slope"),
    [
        ([2.0, 0], 0, 0),
        ([-2.0, 0], math.pi, 0),
        ([0.0, 0], math.pi / 2, 0),
        ([1.0, 1e-6], 1e-6, 1),
        ([-1.0, 1e-6], math.pi - 1e-6, -1),
    ],
)
def test_the_angle_where_acos_fails(pred, angle, slope, wrt):
    tensors = [torch.tensor([pred]), torch.tensor([[1.0, 0]])]
    value, gradient, *_ = evaluate(losses.angular_loss, tensors, wrt=wrt)
    assert value.item() == pytest.approx(angle, rel=1e-6)
    assert (2 * gradient[0]).tolist() == pytest.approx([0, slope], abs=1e-5)


def test_a_zero_normal_is_a_hole():
    pred, target = torch.tensor([[[0.0, 1], [1, 1]], [[0, 2], [0, 0]]])
    assert losses.angular_loss(pred, target) == 0


@each_loss
def test_components_that_come_last_are_noticed(loss):
    pred, target = torch.rand(2, 2, 24, 32, 3)
    with pytest.raises(ValueError, match="dim=-1, or dim=-3"):
        loss(pred, target)
    assert_close(loss(pred, target, dim=-3), PEERS[loss](pred, target, 1).mean())
    with pytest.raises(ValueError, match="dim must be the axis"):
        loss(pred, target, dim=4)

"""`Share` keeps the ratio of gradient norms that it was asked for."""

import copy
import math
import statistics

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import setpoint as sp
from tests.rules.cases import norm


def follow(slopes, rule=None):
    """The ratio at each step, for a term whose gradient is `slopes` times the fixed term's."""
    objective = sp.Objective({"main": 1.0, "term": rule or sp.Share(0.25)})
    x, ratios = torch.ones((), requires_grad=True), []
    for slope in slopes:
        ratios.append(objective.weights["term"] * slope)
        objective({"main": x, "term": slope * x}, at=x)
        objective.step()
    return ratios


@pytest.mark.parametrize("where", ["output", "parameters"])
@pytest.mark.parametrize(("main_unit", "unit"), [(1, 1e-6), (1, 1), (1, 1e6), (1e-6, 1e-6)])
def test_the_ratio_is_kept_while_a_model_trains(main_unit, unit, where):
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 / main_unit)
    objective = sp.Objective({"fit": 2.0, "robust": sp.Weight(0.5), "rough": sp.Share(0.25)})
    ratios = []
    for _ in range(100):
        x = torch.randn(64, 4)
        pred, target = model(x), x.repeat(1, 2).sin()
        fit, robust = main_unit * F.mse_loss(pred, target), main_unit * F.l1_loss(pred, target)
        rough = unit * pred.diff().square().mean()
        at = [pred] if where == "output" else list(model.parameters())
        weighted = objective.weights["rough"] * norm(rough, at)
        ratios.append(weighted / norm(2 * fit + 0.5 * robust, at))
        optimizer.zero_grad()
        objective({"fit": fit, "robust": robust, "rough": rough}, at=iter(at)).backward()
        optimizer.step()
        objective.step()
        assert objective.metrics()["rough/share"] == pytest.approx(ratios[-1], rel=1e-4)
    for first in range(20, 100, 20):
        assert statistics.mean(ratios[first : first + 20]) == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize("slope", [1e-25, 1e25])
def test_gradients_whose_squares_are_beyond_float32(slope):
    assert follow([slope] * 5)[-1] == pytest.approx(0.25)


@pytest.mark.parametrize(
    "curve",
    [lambda t: 1.15**t, lambda t: 0.85**t, lambda t: 1 / (t + 10), lambda t: 3 ** math.sin(t / 32)],
    ids=["growing", "shrinking", "power_law", "swinging"],
)
def test_a_changing_ratio_is_followed_despite_the_delay(curve):
    ratios = follow(map(curve, range(150)), sp.Share(0.25, max_weight=1e20))
    assert ratios[15:] == pytest.approx([0.25] * 135, rel=0.1)


@pytest.mark.parametrize("every", [1, 4])
def test_noise_is_smoothed_and_drift_followed(every):
    noise = (0.2 * torch.randn(600)).exp()
    slopes = noise * (-0.01 * torch.arange(600)).exp()
    ratios = (
        torch.tensor(follow(slopes.tolist(), sp.Share(0.25, every=every, max_weight=1e4))) / noise
    )
    assert (ratios[100:] / 0.25 - 1).abs().mean() < 0.08


@pytest.mark.parametrize("jump", [0.02, 1e3])
def test_it_recovers_from_a_jump(jump):
    assert follow([1] * 50 + [jump] * 80)[-10:] == pytest.approx([0.25] * 10, rel=0.1)


@pytest.mark.parametrize("lull", [[0.0] * 100, [1e-12], [1e-12] * 5, [math.inf], [math.nan] * 3])
def test_a_lull_in_the_gradient_does_not_blow_the_weight_up(lull):
    after = follow([1] * 20 + lull + [1] * 80)[20 + len(lull) :]
    assert max(after) < 10 * 0.25
    assert after[-1] == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize("frozen_steps", [0, 8])
def test_a_kl_that_starts_at_zero_does_not_wreck_plain_sgd(frozen_steps):
    model = nn.Linear(8, 5)
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    objective = sp.Objective({"task": 1.0, "kl": sp.Share(0.25)})
    x, ratios = torch.randn(64, 8), []
    for step in range(60):
        logits = model(x)
        log_p = logits.log_softmax(1)
        kl = (log_p.exp() * (log_p - reference(x).log_softmax(1))).sum(1).mean()
        task = F.cross_entropy(logits, x[:, :5].argmax(1))
        ratios.append(objective.weights["kl"] * norm(kl, logits) / norm(task, logits))
        optimizer.zero_grad()
        objective({"task": task, "kl": kl}, at=logits).backward()
        if step >= frozen_steps:  # as when a GradScaler skips the first steps
            optimizer.step()
        objective.step()
    assert max(ratios) < 1
    assert ratios[-1] == pytest.approx(0.25, rel=0.1)


def test_every_spares_the_other_steps_their_backward_passes():
    objective = sp.Objective({"main": 1.0, "term": sp.Share(0.25, every=10, start=3)})
    x, measured = torch.ones((), requires_grad=True), []

    class Double(torch.autograd.Function):
        setpoint_repeatable = True
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, grad: measured.append(step) or 2 * grad)

    for step in range(45):  # noqa: B007
        objective({"main": x, "term": Double.apply(x)}, at=x)
        objective.step()
    assert measured == [3, 4, 5, 6, 13, 23, 33, 43]
    assert objective.weights["term"] == pytest.approx(0.125)


def test_options():
    ratios = follow([0.01] * 8, sp.Share(0.25, initial_weight=2, max_weight=10, start=2))
    assert ratios == pytest.approx([0, 0, 0.02, 0.02, 0.02, 0.02, 0.1, 0.1])


def test_it_holds_its_weight_while_the_fixed_term_is_absent_or_flat():
    objective = sp.Objective({"main": 1.0, "term": sp.Share(0.25)})
    x = torch.ones((), requires_grad=True)
    for main in [x] * 6 + [None] * 6 + [0 * x] * 6:
        objective({"main": main, "term": 5 * x}, at=x)
        objective.step()
    assert objective.weights["term"] == pytest.approx(0.05)


def descend(term, rule=None, optimizer=torch.optim.SGD):
    """The weights, and the parameters, of a run in which nothing opposes `term` of x[1]."""
    x, weights, path = torch.tensor([0.0, 1.0], requires_grad=True), [], []
    objective = sp.Objective({"main": 1.0, "term": rule or sp.Share(0.25)})
    optimizer = optimizer([x], lr=0.05)
    for _ in range(500):
        optimizer.zero_grad()
        objective({"main": (x[0] - 1 + torch.randn(())) ** 2, "term": term(x[1])}, at=x).backward()
        optimizer.step()
        objective.step()
        weights.append(objective.weights["term"])
        path.append(x.detach().clone())
    return weights, torch.stack(path)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize(
    ("term", "unit"), [(torch.square, 1), (lambda x: x**4, 1e-4), (F.softplus, 1)]
)
def test_the_weight_does_not_chase_a_gradient_that_training_makes_vanish(term, unit, optimizer):
    weights, path = descend(lambda x: unit * term(x), optimizer=optimizer)
    assert 10 < max(weights) * unit < 300
    assert path[:, 1].abs().max() < (12 if term is F.softplus else 5)


def test_a_collapse_for_good_is_not_chased():
    assert max(follow([1] * 20 + [1e-12] * 400)[20:]) < 1e-8


def test_max_weight_replaces_the_default_limit():
    assert max(descend(lambda x: x**4, sp.Share(0.25, max_weight=1e6))[0]) == 1e6


def test_wild_batches_do_not_lower_the_limit_for_good():
    assert follow([1] * 20 + [1e6] * 10 + [1] * 200)[-1] == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize("wobble", [0.5, 2])
@pytest.mark.parametrize("every", [10, 50])
def test_a_wobble_in_the_warm_up_is_not_drawn_out_over_every(every, wobble):
    ratios = follow([1, 1, 1, wobble] + [1] * 20 * every, sp.Share(0.25, every=every))[4:]
    assert min(ratios) > 0.25 / 4 and max(ratios) < 0.25 * 4
    assert ratios[-1] == pytest.approx(0.25, rel=0.1)


def test_a_rise_is_not_drawn_out_when_gradients_become_rare():
    ratios = follow([1, 2, 4, 8] + ([0] * 9 + [8]) * 30)[13::10]
    assert min(ratios) > 0.25 / 4 and ratios[-1] == pytest.approx(0.25, rel=0.1)

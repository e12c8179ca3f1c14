"""Closed-form solutions, and the invariances of the law.

tests/law/test_law.py runs the slow cases too, side by side and without an objective.
"""

import math
import random

import pytest
import torch

import setpoint as sp
from tests.objective.problems import Run, bowl, slow, steered

OPTIMIZERS = {
    "sgd": {},
    "momentum": {"lr": 0.01, "momentum": 0.9},
    "adam": {"optimizer": torch.optim.Adam, "lr": 0.02},
}
EACH_OPTIMIZER = ["sgd", *slow("momentum", "adam")]


class Opaque(torch.autograd.Function):
    """An identity that hides the gradients behind it, as a compiled step does."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("optimizer", EACH_OPTIMIZER)
@pytest.mark.parametrize(
    ("rule", "target"), [(sp.AtMost, 1.0), (sp.AtLeast, 9.0), (sp.Hold, 0.25), (sp.Hold, 9.0)]
)
def test_solution_and_weight_reach_the_closed_form(rule, target, optimizer):
    run = steered(rule(target), **OPTIMIZERS[optimizer]).train(1500)
    assert run.x.item() == pytest.approx(math.sqrt(target), rel=5e-3)
    assert run.weights[-1] == pytest.approx(2 / math.sqrt(target) - 1, rel=2e-2)
    assert run.row.status == "met"


@pytest.mark.parametrize("target", [0.0, *slow(-1.0, 1e-9)])
@pytest.mark.parametrize("rule", [sp.AtMost, sp.Hold])
def test_zero_and_negative_targets(rule, target):
    run = steered(rule(target), lambda x, _: {"main": (x - 2) ** 2, "goal": x}, start=1.0)
    run.train(1500)
    assert run.x.item() == pytest.approx(target, abs=0.02)
    assert run.weights[-1] == pytest.approx(2 * (2 - target), rel=0.05)


@pytest.mark.parametrize("start", [0.0, *slow(1e-9)])
@pytest.mark.parametrize("target", [0.0, sp.LinearTrajectoryTarget(0.0, 1.0, 500)], ids=repr)
def test_term_and_target_that_both_start_at_zero(target, start):
    run = steered(sp.Hold(target), lambda x, _: {"main": (x - 2) ** 2, "goal": x}, start=start)
    final = 1.0 if target else 0.0
    assert run.train(1200).x.item() == pytest.approx(final, abs=0.02)
    assert max(map(abs, run.values)) < 10


@pytest.mark.parametrize("start", [2.0, 2 - 1e-4])
@pytest.mark.parametrize("optimizer", EACH_OPTIMIZER)
def test_main_loss_that_starts_at_its_optimum(optimizer, start):
    run = steered(sp.AtMost(1.0), start=start, **OPTIMIZERS[optimizer]).train(1500)
    assert run.values[-1] == pytest.approx(1, rel=0.02)


def test_goal_without_a_main_loss():
    run = Run({"goal": sp.Hold(3.0)}, lambda x, _: {"goal": x**2}, start=1.0).train(1000)
    assert run.values[-1] == pytest.approx(3, rel=0.02)


def test_relative_target():
    run = steered(sp.Hold(sp.RelativeTarget(4.0, of="main"))).train(1000)
    assert run.x.item() == pytest.approx(4 / 3, rel=5e-3)


def test_moving_target_is_followed():
    run = steered(sp.Hold(sp.LinearTrajectoryTarget(3.0, 1.0, 1000))).train(1300)
    for step in range(500, 1300):
        assert run.values[step] == pytest.approx(max(3 - step / 500, 1), rel=0.05)


def test_hold_changes_the_sign_of_its_weight():
    def terms(x, step):
        return {"main": (x - (2 if step < 800 else 0.5)) ** 2, "goal": x**2}

    run = steered(sp.Hold(1.0), terms).train(2000)
    assert run.weights[799] == pytest.approx(1, rel=0.05)
    assert run.weights[-1] == pytest.approx(-0.5, rel=0.05)


def test_measured_value_is_what_reaches_the_target():
    def terms(x, _):
        return {"main": (x - 2) ** 2, "goal": sp.Term(x**2, measured=round(1000 * x.item()))}

    assert steered(sp.AtMost(500), terms).train(1200).x.item() == pytest.approx(0.5, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["mostly zero", "heavy tails"])
def test_noise_does_not_bias_the_mean(noise):
    rng = random.Random(0)
    draw = {
        "mostly zero": lambda: 5.0 * (rng.random() < 0.2),
        "heavy tails": lambda: rng.lognormvariate(-0.5, 1),
    }[noise]
    run = steered(
        sp.Hold(1.0), lambda x, _: {"main": (x - 2) ** 2, "goal": draw() * x**2}, lr=0.01
    ).train(5000)
    assert torch.tensor(run.values[1000:]).mean() == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("seed", [0, 1, 2, *slow(*range(3, 8))])
def test_units_scale_the_weight_and_change_nothing_else(seed):
    rng = random.Random(seed)
    term_unit, main_unit = (10 ** rng.choice([-6, 6, rng.uniform(-6, 6)]) for _ in range(2))
    rule, target = rng.choice([(sp.AtMost, 1.0), (sp.AtLeast, 6.0), (sp.Hold, 0.5), (sp.Hold, 0.0)])

    def train(term_unit, main_unit):
        noise = random.Random(seed)

        def terms(x, _):
            goal = (x**2 - 0.3) * noise.gauss(1, 0.2)
            return {"main": main_unit * (x - 2) ** 2, "goal": term_unit * goal}

        return steered(rule(target * term_unit), terms, start=1.0, lr=0.02 / main_unit).train(300)

    plain, scaled = train(1.0, 1.0), train(term_unit, main_unit)
    weights = [weight * term_unit / main_unit for weight in scaled.weights]
    assert weights == pytest.approx(plain.weights, rel=1e-6, abs=1e-9)
    assert scaled.x.item() == pytest.approx(plain.x.item(), rel=1e-6)
    assert scaled.row.status == plain.row.status


@pytest.mark.parametrize("gradients", ["seen", "hidden"])
@pytest.mark.parametrize("seed", [0, 1, *slow(*range(2, 6))])
def test_constant_added_to_the_main_loss_changes_no_weight(seed, gradients):
    rng = random.Random(seed)
    offset = rng.choice([-1, 1]) * 10 ** rng.uniform(-1, 4)
    rule, target = rng.choice([(sp.AtMost, 1.0), (sp.AtLeast, 6.0), (sp.Hold, 0.5), (sp.Hold, 0.0)])

    def train(offset):
        noise = random.Random(seed)

        def terms(x, _):
            losses = (x - noise.gauss(2, 0.2)) ** 2 + offset, (x**2 - 0.3) * noise.gauss(1, 0.2)
            main, goal = losses if gradients == "seen" else map(Opaque.apply, losses)
            return {"main": main, "goal": goal}

        return steered(rule(target), terms, start=1.0, lr=0.02).train(300)

    plain = train(0.0)
    assert any(plain.weights)
    assert train(offset).weights == pytest.approx(plain.weights, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("optimizer", EACH_OPTIMIZER)
@pytest.mark.parametrize(("start", "offset"), [(0.0, 0.0), (0.0, 1e4), (2.0, 0.0)])
def test_goal_lands_with_no_gradient_to_go_by(start, offset, optimizer):
    def terms(x, _):
        return {"main": Opaque.apply((x - 2) ** 2 + offset), "goal": Opaque.apply(x**2)}

    run = steered(sp.AtMost(1.0), terms, start=start, **OPTIMIZERS[optimizer]).train(1500)
    assert run.values[-1] == pytest.approx(1, rel=0.02)


def test_initial_weight_is_applied_at_once_and_kept_near():
    run = steered(sp.AtMost(1.0, initial_weight=1.0), start=1.0)
    assert run.objective.weights["goal"] == 1
    assert run.train(50).weights == pytest.approx([1] * 50, rel=0.01)
    assert sp.Objective({"goal": sp.AtLeast(1.0, initial_weight=2.0)}).weights["goal"] == -2


def test_start_delays_the_weight():
    run = steered(sp.AtMost(1.0, start=100)).train(900)
    assert not any(run.weights[:99])
    assert run.values[99] == pytest.approx(bowl(2.0, 0)["goal"], rel=1e-3)
    assert run.values[-1] == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize("shape", [(), (4,)])
@pytest.mark.parametrize("lr", [0.02, *slow(0.05, 0.1)])
def test_goal_that_joins_a_model_that_has_converged_to_the_last_bit(lr, shape):
    x = torch.zeros(shape, requires_grad=True)
    optimizer = torch.optim.SGD([x], lr)
    objective = sp.Objective({"main": 1.0, "goal": sp.AtMost(2.0, shape=shape, start=500)})
    for _ in range(1500):
        optimizer.zero_grad()
        objective({"main": (x - 2).square().sum(), "goal": x**2}).backward()
        optimizer.step()
        objective.step()
    torch.testing.assert_close(x.detach() ** 2, torch.full(shape, 2.0), rtol=0.02, atol=0)

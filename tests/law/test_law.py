"""The whole law, on given measurements."""

import math
import random

import numpy as np
import pytest

from setpoint.objective.law import Law, Observation

pytestmark = pytest.mark.filterwarnings("error")


def make_law(side=1.0, initial_weight=0.0, max_weight=math.inf):
    return Law(*np.broadcast_arrays(*map(np.atleast_1d, (side, initial_weight, max_weight))))


def show(law, value, target=1.0, loss=None, main=1.0, gradients=None):
    """One step. `gradients` are given if the law asked for them."""
    given = value, target, value if loss is None else loss
    columns = [np.broadcast_to(x, law.weight.shape).astype(float) for x in given]
    found = ()
    if gradients is not None and law.wants_gradients.any():
        found = [np.where(law.wants_gradients, x, math.nan) for x in gradients]
    law.update(Observation(*columns, main, *found))
    return law.weight


def test_the_weight_moves_with_the_relative_error_and_at_a_bounded_rate():
    def growth(value):
        law = make_law(initial_weight=1.0)
        weights = [show(law, value, gradients=(1, 1e6, step)).item() for step in range(30)]
        return weights[-1] / weights[9]

    assert 1 < growth(1.0001) < growth(1.01) < growth(101.0) < 3


@pytest.mark.parametrize("seed", range(40))
def test_any_measurements_leave_a_finite_weight_on_its_side(seed):
    rng = random.Random(seed)
    side, max_weight = rng.choice([-1, 0, 1]), rng.choice([math.inf, 3.0, 1e-9])
    wild = [0.0, math.nan, 1e-30, -1e30, 1e30, 1.0, -1.0]
    law, numbers = make_law(side, max_weight=max_weight), [1.0] * 7
    for _ in range(1500):
        if rng.random() < (0.9, 0.02)[seed % 2]:
            numbers = [rng.choice([*wild, rng.gauss(0, 3)]) for _ in range(7)]
        weight = show(law, *numbers[:4], np.abs(numbers[4:]) if seed % 4 < 2 else None).item()
        assert math.isfinite(weight) and abs(weight) <= max_weight and weight * side >= 0


def test_goals_side_by_side_move_as_each_does_alone():
    rng = np.random.default_rng(0)
    sides, targets = np.array([1.0, -1.0, 0.0]), np.array([1.0, 3.0, 0.0])
    together, alone = make_law(sides), [make_law(side) for side in sides]
    for step in range(400):
        values = np.where(rng.random(3) < [0, 0.3, 0.8], np.nan, rng.normal(2, 0.5, 3))
        main = rng.normal() + 10 / (step + 1)
        weights = [show(*x, main=main).item() for x in zip(alone, values, targets, strict=True)]
        assert show(together, values, targets, main=main) == pytest.approx(weights, rel=1e-9)
    assert all(weights)


def test_a_term_that_never_responds_gets_a_bounded_multiple_of_the_gradient_ratio():
    law, rng = make_law(), random.Random(0)
    weights = [show(law, rng.gauss(2, 0.2), gradients=(1, 5, step)).item() for step in range(3000)]
    assert 5 < max(weights) <= 10 * 5
    assert law.conditions()[0].limit == "gradient" and law.conditions()[0].steps_at_limit > 2000


@pytest.mark.parametrize(("main", "most"), [(0.0, 500), (1.0, 5)], ids=["unharmed", "harmed"])
def test_a_term_that_has_responded_gets_more_only_while_the_main_loss_does_well(main, most):
    law, rng = make_law(), random.Random(0)
    for step in range(3000):
        value, now = (4, 1 - step / 50) if step < 50 else (2, main)
        show(law, rng.gauss(value, 0.2), main=now, gradients=(1, 1, step))
    assert law.weight.item() == pytest.approx(most, rel=0.25)


def test_a_slow_run_gets_less_weight_while_the_main_loss_still_falls_with_the_gap():
    def weight(fall):
        law = make_law()
        for step in range(600):
            show(law, 4 - step / 1000, main=9 - fall * step, gradients=(1, 1, step))
        return law.weight.item()

    assert 3 * weight(fall=0.01) < weight(fall=0.0)


def test_a_model_that_stands_still_earns_no_more_than_about_the_gradient_ratio():
    law, rng = make_law(), random.Random(0)
    weights = [show(law, rng.gauss(2, 0.2), gradients=(1, 5, 0)).item() for _ in range(3000)]
    assert max(weights) <= 1.5 * 5 and law.conditions()[0].limit == "standstill"


@pytest.mark.parametrize("split", [0, 1, 2, 5, 63, 200])
def test_state_restores_the_law_exactly(split):
    def run(law, steps):
        draws = (random.Random(step).lognormvariate(0, 0.5) for step in steps)
        return [show(law, x, main=x, gradients=(x, 1, x)).item() for x in draws]

    first, second = make_law(0.0), make_law(0.0)
    run(first, range(split))
    second.load_state_dict(first.state_dict())
    assert run(second, range(split, 300)) == run(first, range(split, 300))


def test_a_rare_measurement_is_predicted_from_a_loss_that_follows_it():
    law, value, weights = make_law(), 4.0, []
    for step in range(600):
        value += (4 / (1 + law.weight.item()) ** 2 - value) / 10  # the right weight is 1
        shown = math.nan if step % 20 else value
        weights.append(show(law, shown, loss=5 + 3 * value, gradients=(3, 3, step)).item())
    assert weights[-50:] == pytest.approx([1] * 50, rel=0.02)


@pytest.mark.parametrize("gradients", [None, (0, 1, math.nan)], ids=["hidden", "seen"])
@pytest.mark.parametrize("noise", [0, 0.003])
def test_a_frozen_term_far_below_its_target_gets_a_bounded_weight(noise, gradients):
    law, rng = make_law(side=-1.0), random.Random(0)
    for step in range(2000):
        main = math.exp(-step / 100) + rng.gauss(0, 0.05)
        assert abs(show(law, rng.gauss(0.02, noise), main=main, gradients=gradients)) < 5


def test_a_wild_value_leaves_the_weight_above_its_floor():
    law = Law(np.ones(1), np.ones(1), np.full(1, math.inf), min_weight=0.5)
    assert min(show(law, 1e4 if step == 100 else 1.0).item() for step in range(120)) == 0.5


def test_a_loaded_weight_is_raised_to_a_new_floor():
    law = Law(np.ones(1), np.zeros(1), np.full(1, math.inf), min_weight=0.5)
    law.load_state_dict(make_law().state_dict())
    assert law.weight == 0.5 and show(law, 0.0) == 0.5

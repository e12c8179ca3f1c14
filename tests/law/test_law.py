"""The whole law, on given measurements."""

import math
import random
from dataclasses import fields

import numpy as np
import pytest

from benchmarks.simulator import scores
from benchmarks.simulator.loop import Loop
from setpoint.objective.law import CONTROLLER, Constants, Law, Observation, is_measuring_step

pytestmark = pytest.mark.filterwarnings("error")


def make_law(side=1.0, initial_weight=0.0, min_weight=0.0, max_weight=math.inf):
    options = np.broadcast_arrays(
        *map(np.atleast_1d, (side, initial_weight, min_weight, max_weight))
    )
    return Law(*options, Constants())


def show(law, value, target=1.0, loss=None, main=1.0, gradients=(), step=0):
    """One step. The `gradients`, of the term and the main loss and a checksum, count when due."""
    given = value, target, value if loss is None else loss, main
    given += tuple(gradients) if is_measuring_step(step) else ()
    law.update(Observation(*[np.broadcast_to(x, law.weight.shape).astype(float) for x in given]))
    return law.weight


def test_every_bowl_ends_at_its_closed_form():
    assert scores.closed_form([Constants()]).max() < 1


def test_a_controller_settles_on_every_response_without_noise():
    assert scores.exact([CONTROLLER]).max() < 1


def test_a_controller_overrides_few_constants():
    names = [field.name for field in fields(Constants)]
    assert sum(getattr(CONTROLLER, x) != getattr(Constants(), x) for x in names) <= 8


@pytest.mark.parametrize("seed", range(6))
def test_a_missed_goal_whose_gap_is_not_closing_never_loses_weight(seed):
    """The gap stays or widens, while the gradients and the main loss fall or wander at random."""
    rng, goals = np.random.default_rng(seed), 200
    side, missed_side = rng.choice([-1.0, 0.0, 1.0], goals), rng.choice([-1.0, 1.0], goals)
    direction, target = np.where(side == 0, missed_side, side), rng.normal(0, 3, goals)
    initial = direction * (rng.random(goals) < 0.3) * 10 ** rng.uniform(-3, 3, goals)
    gap, widening = 10 ** rng.uniform(-2, 3, goals), rng.choice([0, 1e-4, 3e-3], goals)
    period, has_gradients = rng.choice([1, 1, 5, 25], goals), rng.random(goals) < 0.8
    norms, is_moving = 10 ** rng.uniform(-3, 3, (2, goals)), rng.random(goals) < 0.8
    law, last = make_law(side, initial), abs(initial)
    for step in range(700):
        norms = norms * np.exp(rng.normal([[0.0], [-0.01]], 0.05, (2, goals)))
        value = target + direction * gap * (1 + widening * step)
        measured = np.where(step % period, np.nan, value)
        gradients = np.where(has_gradients, [*norms, step * is_moving], np.nan)
        weight = direction * show(law, measured, target, value, 0.99**step, gradients, step)
        assert (weight >= last * (1 - 1e-9)).all()
        last = weight
    assert (last > 0).all()


def test_skewed_noise_adds_no_bias():
    """Keep x² at most 1, on four seeds of each noise. Each has a mean of 1."""
    rng, x, total = np.random.default_rng(0), np.full(12, 2.0), 0.0
    loop, ones = Loop(np.ones(12), Constants()), np.ones(12)
    for step in range(12_000):
        rare = [10.0 * (rng.random(4) < 0.1), 50.0 * (rng.random(4) < 0.02)]
        noise = np.concatenate([*rare, rng.lognormal(-(1.3**2) / 2, 1.3, 4)])
        gradients = (abs(2 * x), abs(2 * x - 4), x) if loop.wants_gradients else ()
        seen = Observation(noise * x * x, ones, x * x, (x - 2) ** 2, *gradients)
        x = x - 0.02 * (2 * x - 4 + loop.weights(seen) * 2 * x)
        loop.step(seen)
        total = total + seen.value * (step >= 4000)
    assert (abs(total / 8000 - 1) < np.repeat([0.03, 0.1, 0.03], 4)).all()


def test_the_weight_moves_with_the_relative_error_and_at_a_bounded_rate():
    def growth(value):
        law = make_law(initial_weight=1.0)
        weights = [show(law, value, gradients=(1, 1e6, i), step=i).item() for i in range(30)]
        return weights[-1] / weights[9]

    assert 1 < growth(1.0001) < growth(1.01) and growth(101.0) < 3


@pytest.mark.parametrize("seed", range(4))
def test_any_measurements_leave_a_finite_weight_on_its_side(seed):
    rng, goals = np.random.default_rng(seed), 60
    side, max_weight = rng.choice([-1.0, 0, 1], goals), rng.choice([math.inf, 3.0, 1e-9], goals)
    law, numbers = make_law(side, max_weight=max_weight), np.ones((7, goals))
    for step in range(1500):
        wild = rng.choice([0.0, math.nan, 1e-30, -1e30, 1e30, 1, -1, rng.normal(0, 3)], (7, goals))
        numbers = np.where(rng.random(goals) < (0.9, 0.02)[seed % 2], wild, numbers)
        weight = show(law, *numbers[:4], abs(numbers[4:]) if seed < 2 else (), step)
        assert (np.isfinite(weight) & (abs(weight) <= max_weight) & (weight * side >= 0)).all()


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


@pytest.mark.parametrize(
    ("is_moving", "most", "cause"), [(True, 10, "gradient"), (False, 1.5, "standstill")]
)
def test_a_term_that_never_responds_gets_a_few_gradient_ratios(is_moving, most, cause):
    law, rng = make_law(), random.Random(0)
    for step in range(3000):
        show(law, rng.gauss(2, 0.2), gradients=(1, rng.gauss(5, 0.1), step * is_moving), step=step)
        assert law.weight.item() <= most * 5
    assert law.causes() == cause and (law.weight > 5 or not is_moving)


def test_an_initial_weight_on_a_bound_that_holds_does_not_vanish():
    law = make_law(initial_weight=1.0)
    for step in range(50):
        show(law, 0.01 * step, gradients=(1, 1, step), step=step)
    assert law.weight.item() > 0.5


@pytest.mark.parametrize("split", [0, 1, 2, 5, 63, 200])
def test_state_restores_the_law_exactly(split):
    def run(law, steps):
        draws = {step: random.Random(step).lognormvariate(0, 0.5) for step in steps}
        return [show(law, x, main=x, gradients=(x, 1, x), step=i).item() for i, x in draws.items()]

    first, second = make_law(0.0), make_law(0.0)
    run(first, range(split))
    second.load(split, np.ones(1, bool), *first.state())
    assert run(second, range(split, 300)) == run(first, range(split, 300))


def test_a_rare_measurement_settles():
    law, value, weights = make_law(), 4.0, []
    for step in range(1000):
        value += (4 / (1 + law.weight.item()) ** 2 - value) / 10  # the right weight is 1
        shown = math.nan if step % 20 else value
        weights.append(show(law, shown, 1.0, value, gradients=(1, 1, step), step=step).item())
    assert weights[-50:] == pytest.approx([1] * 50, rel=0.05)


@pytest.mark.parametrize("gradients", [(), (0, 1, math.nan)], ids=["hidden", "seen"])
@pytest.mark.parametrize("noise", [0, 0.003])
def test_a_frozen_term_far_below_its_target_gets_a_bounded_weight(noise, gradients):
    law, rng = make_law(side=-1.0), random.Random(0)
    for step in range(2000):
        main = math.exp(-step / 100) + rng.gauss(0, 0.05)
        assert abs(show(law, rng.gauss(0.02, noise), main=main, gradients=gradients, step=step)) < 5


def test_a_wild_value_leaves_the_weight_above_its_floor():
    law = make_law(initial_weight=1.0, min_weight=0.5)
    assert min(show(law, 1e4 if step == 100 else 0.1).item() for step in range(300)) == 0.5


def test_a_loaded_weight_is_raised_to_a_new_floor():
    law = make_law(min_weight=0.5)
    law.load(0, np.ones(1, bool), *make_law().state())
    assert law.weight == 0.5 and show(law, 0.0) == 0.5

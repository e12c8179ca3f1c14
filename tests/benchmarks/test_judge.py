"""The steering benchmark's judge, checked on a problem with a closed form."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.steering import TASKS, Fixed, Goal, Proxy, Run, Score, Setpoint, Task, train
from benchmarks.steering.judge import Verdict, compare, judge
from benchmarks.steering.peers import CooperNuPI, Violations
from benchmarks.steering.sweep import sweep
from benchmarks.steering.swept import constant_run, load_swept


def parabola(goal, term=lambda x: x, steps=100):
    """Minimising (x - 2)^2 / 2 + w x ends at x = 2 - w."""

    def start():
        x = torch.zeros((), requires_grad=True)

        def terms():
            return {"main": (x - 2) ** 2 / 2, "x": term(x + 0)}

        return Run(torch.optim.SGD([x], 0.5), terms, terms)

    return Task("parabola", steps, {"x": goal}, start)


def doubled(x):
    return Proxy(x, 2 * x.detach())


def ended_at(x, waste=0.0):
    return Score(0.0, (x - 2) ** 2 / 2 + waste, {"x": x})


@pytest.mark.parametrize(
    ("goal", "weight", "miss"),
    [
        (Goal("at_most", 1.0), 0.9, 0.1),
        (Goal("at_most", 1.0), 1.1, 0.1),  # the sweep aims at the bound from both sides
        (Goal("at_least", 4.0), 1.0, 0.25),
        (Goal("hold", -2.0), 3.0, 0.5),
        (Goal("hold", 0.0, scale=4.0), 1.0, 0.25),
        (Goal("hold", 4.0, relative_to="main"), 1.0, 0.5),
        (Goal("hold", 0.5, initial=2.0, ramp_steps=50), 1.0, 1.0),
    ],
)
def test_miss_is_a_fraction_of_the_final_target_or_its_scale(goal, weight, miss):
    assert constant_run(parabola(goal), {"x": weight}).miss == pytest.approx(miss, abs=1e-5)


def test_a_proxy_is_scored_on_its_measurement():
    score = constant_run(parabola(Goal("at_most", 1.0), doubled), {"x": 1.0})
    assert (score.miss, score.reached["x"], score.proxies["x"]) == pytest.approx((1, 2, 1))


@pytest.mark.parametrize("make", [CooperNuPI, Setpoint])
def test_the_unit_scales_terms_measurements_and_targets(make):
    task = parabola(Goal("hold", 1.0, scale=2.0, initial=3.0, ramp_steps=10), doubled)
    seen = {}

    class Spy(make):
        def __init__(self, goals):
            super().__init__(goals)
            seen["goal"] = goals["x"]

        def combine(self, terms):
            seen.setdefault("terms", []).append([v.item() for v in (terms["main"], *terms["x"])])
            return super().combine(terms)

    train(task, Spy, unit=0.5)
    assert seen["goal"] == Goal("hold", 0.5, scale=1.0, initial=1.5, ramp_steps=10)
    assert seen["terms"][1] == pytest.approx([0.5, 0.5, 1.0])  # x is 1 after one unweighted step


def test_peers_see_the_measurement_the_proxy_gradient_and_the_current_target():
    x = torch.tensor(3.0, requires_grad=True)
    violations = Violations({"x": Goal("at_least", 10.0, initial=0.0, ramp_steps=10)})
    violations.steps_done = 7
    violation = violations("x", {"x": doubled(x)})
    violation.backward()
    assert (violation.item(), x.grad.item()) == (1.0, -1.0)


@pytest.mark.parametrize(("target", "weight", "size"), [(1.0, 1.0, 1.0), (3.0, -1.0, 3.0)])
def test_only_waste_in_the_main_loss_counts_as_excess(target, weight, size):
    verdict = partial(compare, parabola(Goal("hold", target)), {"x": weight}, ended_at(target))
    assert verdict(ended_at(target - 0.04)).excess == pytest.approx(0.04**2 / 2 / size)
    assert verdict(ended_at(target, waste=0.049 * size)).landed
    assert not verdict(ended_at(target, waste=0.051 * size)).landed


@pytest.mark.parametrize(("kind", "side"), [("at_most", 1), ("at_least", -1)])
def test_a_slack_bound_is_no_miss_but_buys_no_main_loss(kind, side):
    task = parabola(Goal(kind, side * 1.0))

    def verdict(x, main):
        swept, score = (Score(abs(v - 1), m, {"x": side * v}) for v, m in ((1.0, 0.5), (x, main)))
        return compare(task, {"x": 1.0}, swept, score)

    assert verdict(0.7, main=0.5) == Verdict(0.0, 0.0)
    assert verdict(0.7, main=0.8).excess == pytest.approx(0.3)  # a fair exchange, but not asked for
    assert verdict(0.96, main=0.54).miss == pytest.approx(0.04)  # within the tolerance, it counts
    assert verdict(0.96, main=0.54).excess == pytest.approx(0.0)
    assert not verdict(1.3, main=0.2).landed


@pytest.mark.parametrize("x", [0.7, 1.3])
def test_a_held_term_is_never_slack(x):
    score = Score(0.3, 0.0, {"x": x})
    verdict = compare(parabola(Goal("hold", 1.0)), {"x": 1.0}, ended_at(1.0), score)
    assert verdict.miss == pytest.approx(0.3)


def test_a_slack_bound_does_not_excuse_another_goal():
    task = replace(parabola(Goal("hold", 1.0)), goals=dict.fromkeys("xy", Goal("at_most", 1.0)))
    swept, score = Score(0.0, 1.0, {"x": 1.0, "y": 1.0}), Score(0.5, 1.0, {"x": 0.5, "y": 1.1})
    verdict = compare(task, {"x": 1.0, "y": 1.0}, swept, score)
    assert (verdict.miss, verdict.excess) == pytest.approx((0.1, 0.05))


def test_a_diverged_run_does_not_land():
    task = parabola(Goal("hold", 1.0))
    score = train(task, partial(Fixed, weights={"x": math.inf}))
    assert not compare(task, {"x": 1.0}, ended_at(1.0), score).landed


@pytest.mark.parametrize(("target", "weight"), [(0.5, 1.5), (3.0, -1.0)])
def test_the_sweep_finds_the_closed_form_weight(target, weight):
    swept = sweep(parabola(Goal("hold", target)))
    assert swept.weights["x"] == pytest.approx(weight, abs=0.01 * target)


def test_the_sweep_refuses_a_goal_that_does_not_bind():
    with pytest.raises(ValueError, match="does not bind"):
        sweep(parabola(Goal("at_most", 3.0)))


def test_stored_sweeps_match_their_tasks_and_land():
    missed = []
    for task in TASKS:
        score = load_swept(task).scores[0]
        errors = [abs(goal.error(name, score.reached)) for name, goal in task.goals.items()]
        assert max(errors) == pytest.approx(score.miss, abs=1e-4), task.name
        if not judge(task, score).landed:
            missed.append(task.name)
    # The heat equation's reference is not swept: it is equal weights, as its field uses.
    assert missed == ["three_budgets", "heat_equation"]

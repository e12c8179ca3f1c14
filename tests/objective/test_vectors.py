"""Goals with a weight for each element, against closed forms and against scalar goals."""

import copy
import io
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib import pyplot

import setpoint as sp
from setpoint.objective.measure._goal_norms import Comparison
from tests.measure.models import step_and_read
from tests.objective.problems import assert_same_state

ONE = torch.tensor(1.0)


def solve(goal, terms, size, steps=800, lr=0.05):
    """`terms(x)` gives the main loss and the goal's term."""
    x = torch.zeros(size, dtype=torch.float64, requires_grad=True)
    objective, optimizer = sp.Objective({"goal": goal, "main": 1.0}), torch.optim.SGD([x], lr=lr)
    for step in range(steps):
        if step == steps * 0.9:
            objective.metrics(averaged=True)  # so that the next mean is over the last tenth
        optimizer.zero_grad()
        objective(dict(zip(("main", "goal"), terms(x), strict=True))).backward()
        optimizer.step()
        objective.step()
    return objective


def held(objective, term, steps):
    for _ in range(steps):
        objective({"goal": term})
        objective.step()
    return objective


def assert_near(weights, multipliers):
    torch.testing.assert_close(weights, multipliers.double(), rtol=0.05, atol=0.02)


@pytest.mark.parametrize(
    ("kind", "shape"), [(sp.AtMost, (600,)), (sp.AtLeast, (2, 3)), (sp.Hold, (8,))]
)
def test_a_box_finds_each_multiplier(kind, shape):
    size = math.prod(shape)
    sign = -1 if kind is sp.AtLeast else 1
    anchor = sign * torch.linspace(0.2, 4, size).view(shape)
    targets = sign * torch.linspace(1.5, 1, size).view(shape)
    objective = solve(kind(targets), lambda x: ((x - anchor).square().sum(), x), shape)
    multipliers = 2 * (anchor - targets)
    assert_near(objective.weights["goal"], multipliers * (kind.side * multipliers >= 0))
    row = objective.report()["goal"]
    assert (row.status, row.met, row.elements) == ("met", size, size)


def test_one_element_in_many_may_need_a_hundred_times_the_others_weight():
    anchor = torch.tensor([11.0] + [1.1] * 199)
    objective = solve(sp.AtMost(1.0, shape=200), lambda x: ((x - anchor).square().sum(), x), 200)
    assert_near(objective.weights["goal"], 2 * (anchor - 1))


def test_elements_may_have_different_units():
    units = torch.logspace(0, -1.5, 8)
    objective = solve(sp.AtMost(units), lambda x: ((x - 2).square().sum(), units * x), 8)
    assert_near(objective.weights["goal"], 2 / units)


@pytest.mark.parametrize("gradients", ["alike", "disjoint"])
def test_many_weights_together_pull_as_hard_as_one_goal_on_their_mean(gradients):
    def solved(shape, term):
        goal = sp.AtMost(-1.0, shape=shape)
        objective = solve(goal, lambda x: ((x - 2).square().sum(), term(x + 1)), 1000, 40, 1e-4)
        return torch.as_tensor(objective.weights["goal"]).sum().item()

    together = solved(1000, lambda x: x.mean().expand(1000) if gradients == "alike" else x)
    assert together == pytest.approx(solved((), torch.mean), rel=0.3) and together > 0


def test_loads_that_add_up_to_one_are_capped():
    logits = torch.linspace(-1.5, 1.5, 8)
    goal = sp.AtMost(0.16, shape=8)
    objective = solve(goal, lambda x: ((x - logits).square().sum(), x.softmax(0)), 8)
    assert objective.report()["goal"].met == 8
    assert objective.weights["goal"][4:].all() and not objective.weights["goal"][:2].any()


def test_the_measuring_passes_do_not_grow_with_the_elements(monkeypatch):
    passes, measure = [], Comparison.measure
    monkeypatch.setattr(Comparison, "measure", lambda *given: passes.append(1) or measure(*given))
    solve(sp.AtMost(1.0, shape=300), lambda x: ((x - 2).square().sum(), x + torch.randn(300)), 300)
    assert 4 * 5 < len(passes) < 4 * 30


@pytest.mark.parametrize("units", [[1.0, 30.0], [1e3, 1.0, 1e-2]])
def test_elements_in_different_units_land(units):
    units = torch.tensor(units)
    terms = lambda x: ((x - 2).square().sum(), units * x.square())  # noqa: E731
    assert_near(solve(sp.AtMost(units), terms, len(units)).weights["goal"] * units, units * 0 + 1)


def test_with_no_gradient_to_measure_it_still_finds_the_multipliers():
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: gradient)

    anchor = torch.linspace(1.5, 4, 32)
    goal = sp.AtMost(1.0, shape=32)
    objective = solve(goal, lambda x: ((x - anchor).square().sum(), Opaque.apply(x)), 32)
    assert_near(objective.weights["goal"], 2 * (anchor - 1))


def test_the_call_adds_each_weight_times_its_element():
    weights = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
    rules = {"grid": sp.Hold(0.0, shape=(2, 2), initial_weight=weights), "main": 2.0}
    objective = sp.Objective(rules | {"late": sp.AtLeast([1.0], initial_weight=1.0, start=5)})
    grid = torch.tensor([[1.0, 2.0], [4.0, 8.0]], dtype=torch.bfloat16, requires_grad=True)
    terms = {"grid": grid, "main": ONE, "late": torch.tensor([math.nan])}
    objective(terms).backward()
    assert objective(terms) == 43 and torch.equal(grid.grad.float(), weights)
    assert list(objective.weighted_terms(terms).items()) == [("grid", 41), ("main", 2)]
    assert objective(terms | {"grid": None}) == 2
    assert list(objective.weights) == list(objective.report()) == ["grid", "main", "late"]
    objective.weights["grid"].zero_()
    assert torch.equal(objective.weights["grid"], weights.double())


def by_class(losses, members, form):
    if form == "matrix":
        return losses @ members / members.sum(0).clamp(min=1)
    return torch.stack([losses[own > 0].mean() for own in members.T])


@pytest.mark.parametrize("form", ["matrix", "indexed"])
def test_an_absent_element_reaches_neither_the_sum_nor_the_gradient(form):
    objective = sp.Objective({"goal": sp.AtMost(0.1, shape=3, initial_weight=1.0)})
    losses = torch.tensor([1.0, 2.0, 4.0], requires_grad=True)
    members = F.one_hot(torch.tensor([0, 0, 2])).float()
    total = objective({"goal": sp.Term(by_class(losses, members, form), count=members.sum(0))})
    total.backward()
    assert total == 5.5 and losses.grad.tolist() == [0.5, 0.5, 1]
    assert step_and_read(objective).term_norm.min() > 0
    assert objective.metrics()["goal/mean_value"] == 2.75


def test_elements_that_are_mostly_absent_land():
    def terms(x):
        count = (torch.rand(8) < 0.3).double()
        return (x - 2).square().sum(), sp.Term(count * x / count.clamp(min=1), count=count)

    objective = solve(sp.AtMost(1.0, shape=8), terms, 8, steps=1500, lr=0.01)
    assert objective.weights["goal"].mean().item() == pytest.approx(2 / 0.3, rel=0.25)
    assert objective.metrics(averaged=True)["goal/mean_value"] == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("form", [torch.tensor, np.array, list])
def test_micro_batches_pool_each_element_by_its_count(form):
    objective = sp.Objective({"goal": sp.AtMost(0.0, shape=3)})
    for measured, count in [([4.0, 9.0, 1.0], [1, 0, 0]), ([0.0, 2.0, 7.0], [3, 5, 0])]:
        term = sp.Term(torch.ones(3), form(measured), form(count))
        objective({"goal": term})
    objective({"goal": sp.Term(torch.ones(3), measured=None, count=100)})
    metrics = objective.metrics()
    assert (metrics["goal/value"], metrics["goal/mean_value"]) == (2, 1.5)


def test_the_report_and_the_metrics_give_the_worst_element():
    objective = sp.Objective({"goal": sp.AtMost(torch.tensor([[1.0, 10.0], [0.1, 1.0]]))})
    held(objective, torch.tensor([[1.0, 12.0], [0.25, 0.0]]), 30)
    row, metrics = objective.report()["goal"], objective.metrics()
    assert (row.status, row.met, row.worst) == ("approaching", 2, (1, 0))
    assert (row.value, row.target) == pytest.approx((0.25, 0.1))
    assert row.weight == objective.weights["goal"][1, 0]
    assert "2 of 4 met, worst [1, 0]" in str(objective.report()).splitlines()[2]
    assert (metrics["goal/value"], metrics["goal/error"]) == pytest.approx((0.25, 0.15))
    assert len(metrics) == 8 and all(type(x) is float for x in metrics.values())

    held(objective, torch.tensor([[1.0, 12.0], [0.25, math.nan]]), 1)
    row = objective.report()["goal"]
    assert (row.status, row.worst) == ("diverged", (1, 1))
    assert math.isnan(objective.metrics()["goal/value"])


def test_an_unreachable_element_warns_once_and_the_others_land():
    targets = torch.tensor([1.0, -1.0, 1.0, 1.0])
    with pytest.warns(sp.SetpointWarning, match=r"'goal'\[1\] looks unreachable") as caught:
        objective = solve(
            sp.AtMost(targets), lambda x: ((x - 2).square().sum(), x**2), 4, 1500, 0.02
        )
    assert len(caught) == 1 and objective.report()["goal"].met == 3


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("size", [3, 300])
def test_the_plot_has_one_row_for_the_goal(size, steps):
    objective = sp.Objective({"goal": sp.AtMost(torch.rand(size))})
    figure = held(objective, torch.rand(size), steps).plot()
    assert len(figure.axes) == 2 and len(figure.axes[1].lines) == min(size, 32)
    assert figure.axes[0].get_title("left").startswith(f"goal: {size} elements")
    pyplot.close(figure)


@pytest.mark.parametrize(("split", "shape"), [(0, (4,)), (37, (20, 15)), (75, (2, 2))])
def test_a_resumed_run_equals_an_unbroken_one(split, shape):
    def build(order=1):
        rules = {"goal": sp.AtMost(0.5, shape=shape, over=50), "main": 1.0, "share": sp.Share(0.1)}
        rules |= {"pair": sp.Hold(lambda step: torch.tensor([1.0, 0.01 * step]), shape=2)}
        return sp.Objective(dict([*rules.items(), ("one", sp.AtLeast(3.0))][::order]))

    def train(objective, steps):
        for step in steps:
            torch.manual_seed(step)
            x = (1 + torch.rand(shape)).requires_grad_()
            terms = {"goal": sp.Term(x, count=torch.rand(shape) < 0.7), "main": x.square().sum()}
            terms |= {"share": x.sum(), "pair": x.flatten()[:2], "one": x.mean()}
            objective(terms, at=x)
            objective.step()
        return objective

    straight, resumed = train(build(), range(split + 40)), build(order=-1)
    resumed.load_state_dict(copy.deepcopy(train(build(), range(split))).state_dict())
    assert_same_state(train(resumed, range(split, split + 40)).state_dict(), straight.state_dict())


def test_a_checkpoint_of_10_000_elements_is_under_30_mb():
    objective = held(sp.Objective({"goal": sp.AtMost(1.0, shape=10_000)}), torch.rand(10_000), 3)
    torch.save(objective.state_dict(), file := io.BytesIO())
    assert file.tell() < 30e6


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (torch.ones(6), r"terms\['goal'\] must have its goal's shape \(2, 3\), got shape \(6,\)"),
        (torch.ones(3, 2), r"got shape \(3, 2\).*shape="),
        (ONE, r"got shape \(\)"),
        (sp.Term(torch.ones(2, 3), measured=torch.ones(3)), r"measured must have.*\(3,\)"),
        (sp.Term(torch.ones(2, 3), measured=1.0), "measured must be a tensor of shape"),
        (sp.Term(torch.ones(2, 3), count=torch.ones(3)), r"count must have.*\(3,\)"),
        (sp.Term(torch.ones(2, 3), count=1 - 3 * torch.eye(2, 3)), "not be negative, got -2.*or 0"),
        (sp.Term(torch.ones(2, 3), count=-1), "count must not be negative"),
    ],
)
def test_bad_terms_are_named_and_change_nothing(term, message):
    objective = held(sp.Objective({"goal": sp.Hold(2.0, shape=(2, 3))}), torch.ones(2, 3), 3)
    before = objective.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        objective({"goal": term})
    assert_same_state(objective.state_dict(), before)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sp.AtMost(1.0, shape=0), "shape.*0"),
        (lambda: sp.AtMost(1.0, shape=(2, 1.5)), "shape.*1.5"),
        (lambda: sp.AtMost(torch.ones(3), shape=4), r"target.*\(4,\), got shape \(3,\)"),
        (lambda: sp.AtMost(torch.tensor([1.0, math.nan])), "target.*nan"),
        (lambda: sp.AtMost(torch.ones(0)), "target must hold numbers"),
        (lambda: sp.AtMost(["a"]), "target must hold numbers"),
        (lambda: sp.AtMost(1.0, max_weight=torch.ones(2)), "max_weight must be a single number"),
        (lambda: sp.AtMost([1, 2], tolerance=torch.tensor([1, 0])), "tolerance must be positive"),
        (
            lambda: sp.Objective({"a": sp.Hold([1, 2]), "b": sp.Hold(sp.RelativeTarget(1, "a"))}),
            "another scalar term",
        ),
    ],
)
def test_bad_goals_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize(("tolerance", "worst"), [(None, 0), (torch.tensor([1, 0.1, 1]), 1)])
def test_the_metrics_and_the_report_pick_the_same_worst_element(tolerance, worst):
    goal = sp.AtMost(torch.tensor([0.01, 100.0, 0.0]), tolerance=tolerance)
    objective, values = sp.Objective({"goal": goal}), torch.tensor([0.5, 101.0, -1.0])
    for _ in range(20):
        objective({"goal": values})
        objective.step()
    assert objective.report()["goal"].worst == (worst,)
    assert objective.metrics()["goal/value"] == values[worst]


def test_a_count_may_be_a_boolean_array():
    objective = sp.Objective({"goal": sp.AtMost(1.0, shape=2)})
    objective({"goal": sp.Term(torch.tensor([2.0, 9.0]), count=np.array([True, False]))})
    assert objective.metrics()["goal/value"] == 2

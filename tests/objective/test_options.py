"""`over=`, `min_weight=`, `tolerance=`, and functions as targets."""

import math

import pytest
import torch

import setpoint as sp
from tests.objective.problems import feed, steered


def targets(goal, values):
    objective, seen = sp.Objective({"goal": goal}), []
    for value in values:
        feed(objective, goal=value)
        seen.append(objective.metrics()["goal/target"])
    return seen


def path(origin, target, *left):
    """The ramp's targets, with these shares of the way left."""
    size = abs(target)
    return [target + size * math.sinh(x * math.asinh((origin - target) / size)) for x in left]


@pytest.mark.parametrize(
    ("goal", "values", "expected"),
    [
        (sp.AtMost(1.0, over=4), [5.0] + [9.0] * 5, path(5, 1, 0.75, 0.5, 0.25, 0, 0)),
        (sp.AtLeast(1.0, over=4), [-3.0] * 6, path(-3, 1, 0.75, 0.5, 0.25, 0, 0)),
        (sp.Hold(5.0, over=4), [None, 1.0, 0.0, 0.0, 0.0, 0.0], path(1, 5, 0, 0.75, 0.5, 0.25, 0)),
        (sp.AtMost(1.0, over=4, start=2), [9.0, 9.0, 5.0, 5.0, 5.0], path(5, 1, 0, 0, 0.75, 0.5)),
        (sp.AtMost(1.0, over=4), [0.5, 5.0, 5.0], [1, 1]),
        (sp.AtLeast(1.0, over=4), [2.0, 0.0, 0.0], [1, 1]),
        (sp.Hold(lambda step: -step, over=2), [5.0] * 4, [*path(5, -1, 0.5), -2, -3]),
    ],
)
def test_a_ramp_runs_from_the_first_value_and_tightens_no_bound(goal, values, expected):
    assert targets(goal, values)[1:] == pytest.approx(expected)


def test_each_element_has_a_ramp_of_its_own():
    objective = sp.Objective({"goal": sp.AtMost(1.0, shape=2, over=10)})
    for step in range(6):
        objective({"goal": sp.Term(torch.tensor([2.0, 11.0]), count=torch.tensor([1, step >= 3]))})
        objective.step()
    assert objective._steering.targets.tolist() == pytest.approx(path(2, 1, 0.5) + path(11, 1, 0.8))


@pytest.mark.parametrize("target", [1.0, lambda step: 1.0], ids=["number", "function"])
def test_a_goal_on_its_ramp_is_not_met_until_it_is_at_its_final_target(target):
    run = steered(sp.AtMost(target, over=600), start=2.0)
    for _ in range(5):
        row = run.train(100).row
        assert (row.status, row.target) == ("approaching", pytest.approx(1))
        assert "On the way" in row.advice
    assert run.values[-1] == pytest.approx(*path(4, 1, 1 / 6), rel=0.1)
    assert run.train(400).row.status == "met"


@pytest.mark.parametrize(
    "goal", [sp.AtMost(9.0, min_weight=0.25), sp.AtLeast(0.1, min_weight=0.25)]
)
def test_a_slack_bound_rests_on_its_floor(goal):
    run = steered(goal, start=2.0).train(200)
    assert run.weights == pytest.approx([0.25 * goal.side] * 200)
    assert (run.row.status, run.row.advice) == ("slack", "")


@pytest.mark.parametrize(
    ("value", "tolerance", "status"),
    [(1001.0, None, "met"), (1001.0, 0.5, "approaching"), (1100.0, 101.0, "met")],
)
def test_the_tolerance_says_what_counts_as_met(value, tolerance, status):
    objective = sp.Objective({"goal": sp.Hold(1000.0, tolerance=tolerance)})
    for measured in [1200.0] * 3 + [value] * 60:
        feed(objective, goal=measured)
    assert objective.report()["goal"].status == status


def test_a_function_of_the_step_is_a_target_or_a_schedule():
    assert targets(sp.Hold(lambda step: torch.tensor(2**step)), [1.0] * 3) == [1, 2, 4]
    objective = sp.Objective({"a": sp.Weight(lambda step: step / 4)})
    feed(objective, a=1.0)
    assert objective.weights == {"a": 0.25}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sp.AtMost(1, over=-1), "over.*-1"),
        (lambda: sp.AtMost(1, over=0.5), "over.*0.5"),
        (lambda: sp.AtMost(1, tolerance=0), "tolerance must be positive"),
        (lambda: sp.AtMost(1, min_weight=-1), "min_weight.*-1"),
        (lambda: sp.AtMost(1, min_weight=2, max_weight=1), "min_weight must be within"),
        (lambda: sp.AtMost(1, min_weight=2, initial_weight=1), "at least min_weight"),
        (lambda: sp.Hold(1, min_weight=1), "AtMost or AtLeast"),
        (lambda: sp.Hold(lambda: 1.0), "function of the step alone"),
        (lambda: sp.Objective({"a": lambda step: 1.0}), r"Hold\(target\).*Weight\(target\)"),
    ],
)
def test_bad_options_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize("option", ["max_weight", "min_weight", "over", "tolerance", "start"])
def test_an_option_cannot_be_assigned_since_it_would_be_ignored(option):
    with pytest.raises(AttributeError, match=f"The {option} of .* cannot be assigned"):
        setattr(sp.AtMost(1.0), option, 2)

"""What an objective says of measurements that are periodic, held, rare, wild or not finite."""

import math
import warnings

import pytest
import torch
from matplotlib import pyplot

import setpoint as sp
from tests.objective.problems import bowl, feed, steered


def replay(rule, values):
    """An objective that has seen `values`, whatever its weight was."""
    objective, one = sp.Objective({"fit": 1.0, "term": rule}), torch.ones((), requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sp.SetpointWarning)
        for value in values:
            objective({"fit": one * 1, "term": None if value is None else one * value}).backward()
            objective.step()
    return objective


@pytest.mark.parametrize("steps", [3000, 3050])
def test_report_of_a_term_that_restarts_with_each_rollout(steps):
    row = replay(sp.AtMost(1.0), [step % 80 / 39.5 for step in range(steps)]).report()["term"]
    assert row.value == pytest.approx(1.0, rel=0.1)
    assert row.status in ("met", "slack")


@pytest.mark.parametrize("seed", range(4))
def test_report_of_a_measurement_held_for_16_steps(seed):
    torch.manual_seed(seed)
    row = replay(sp.Hold(10.0), (10 + torch.randn(200)).repeat_interleave(16)).report()["term"]
    assert (row.status, row.value) == ("met", pytest.approx(10.0, rel=0.05))


def test_report_100_steps_after_one_wild_value():
    row = replay(sp.AtMost(1.0), [0.5] * 2000 + [1000.0] + [0.5] * 100).report()["term"]
    assert (row.status, row.value) == ("slack", pytest.approx(0.5, rel=0.05))


def test_diverged_run_says_so():
    objective = replay(sp.AtMost(1.0), [1.0] * 300 + [math.nan] * 40)
    assert objective.report()["term"].status == "diverged"
    assert math.isnan(objective.metrics()["term/value"])


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("rule", [1.0, 0, sp.Hold(2.0)], ids=repr)
def test_any_term_is_diverged_until_it_is_finite_again(rule, bad):
    objective = replay(rule, [2.0] * 5)
    for value in [bad, bad, None, None]:
        feed(objective, fit=1.0, term=value)
        resumed = sp.Objective({"fit": 1.0, "term": rule})
        resumed.load_state_dict(objective.state_dict())
        report, metrics = resumed.report(), resumed.metrics()
        assert (report["fit"].status, report["term"].status) == (None, "diverged")
        numbers = report["term"].value, metrics["term/value"], metrics["term/loss"]
        assert all(map(math.isnan, numbers)) and math.isfinite(metrics["term/weight"])
    feed(objective, fit=1.0, term=2.0)
    assert objective.report()["term"].status != "diverged"
    assert objective.metrics()["term/value"] == objective.report()["term"].value == 2


def test_target_that_follows_a_diverged_term_is_not_stale():
    objective = replay(sp.Hold(sp.RelativeTarget(0.5, of="fit")), [0.5] * 5)
    feed(objective, fit=math.nan, term=0.5)
    assert (
        math.isnan(objective.metrics()["term/target"]) and objective.metrics()["term/value"] == 0.5
    )


@pytest.mark.parametrize("absence", [40, 400])
def test_absent_term_keeps_its_value_and_is_not_diverged(absence):
    objective = replay(sp.Hold(2.0), [2.0] * 50 + [None] * absence)
    row = objective.report()["term"]
    assert (row.status, row.value, objective.metrics()["term/value"]) == ("met", 2, 2)
    assert f"not been measured for {absence} steps" in row.advice


def test_rare_measurement_is_not_called_absent():
    objective = replay(sp.Hold(2.0), ([2.0] + [None] * 199) * 4)
    assert objective.report()["term"].advice == ""
    figure = objective.plot()
    assert figure.axes[2].lines[0].get_marker() == "."
    pyplot.close(figure)


def test_plot_shades_the_steps_since_a_term_diverged():
    figure = replay(sp.Hold(2.0), [2.0] * 20 + [math.nan] * 30).plot()
    assert figure.axes[2].get_title(loc="left") == "term (diverged)"
    assert figure.axes[2].get_xlim()[1] >= 50 and len(figure.axes[2].patches) == 1
    pyplot.close(figure)


@pytest.mark.parametrize("target", [-3.0, 1e-6, 1001.0])
def test_tolerance_is_5_percent_of_the_target(target):
    for error, status in [(0.049, "met"), (0.051, "approaching"), (-0.051, "approaching")]:
        assert (
            replay(sp.Hold(target), [target * (1 + error)] * 30).report()["term"].status == status
        )


@pytest.mark.parametrize(("at", "batches"), [(0, 1), (100, 1), (100, 10)])
def test_wild_values_do_not_widen_the_tolerance_of_a_target_of_0(at, batches):
    values = [1e4 if at <= step < at + batches else 1.0 for step in range(300)]
    assert replay(sp.Hold(0.0), values).report()["term"].status == "approaching"


def test_target_of_0_is_met_at_1_percent_of_the_largest_size():
    for end, status in [(0.009, "met"), (0.011, "approaching")]:
        values = [max(0.95**step, end) for step in range(200)]
        assert replay(sp.Hold(0.0), values).report()["term"].status == status


def test_moving_target_is_reported_where_it_is_now():
    torch.manual_seed(0)
    ramp = sp.LinearTrajectoryTarget(1.0, 11.0, 1000)
    row = replay(sp.Hold(ramp), 1 + torch.arange(501) / 100 + 0.1 * torch.randn(501)).report()[
        "term"
    ]
    assert (row.status, row.target) == ("met", pytest.approx(6))
    assert row.value == pytest.approx(6, abs=0.03)


def test_model_that_stands_still_is_not_blamed_on_the_target():
    row = steered(sp.AtMost(0.25), start=1.0, lr=0.0).train(1500).row
    assert row.status == "approaching" and "not moving" in row.advice


@pytest.mark.parametrize("frozen", [range(1000), range(300, 1700)], ids=str)
def test_term_that_is_frozen_for_a_while_is_not_unreachable(frozen):
    def terms(x, step):
        return bowl(x, step) | {"goal": (x.detach() if step in frozen else x) ** 2}

    run = steered(sp.AtMost(1.0), terms, start=1.5, lr=1e-4).train(frozen.stop)
    assert run.row.status == "approaching" and "no gradient" in run.row.advice


def test_goal_that_closes_slowly_at_max_weight_is_on_its_way():
    def terms(x, _):
        return {"main": (x[0] - 1) ** 2 + 0.01 * x[1], "goal": x[1]}

    rule = sp.AtMost(1.0, initial_weight=1.0, max_weight=1.0)
    run = steered(rule, terms, start=[0.0, 10.0], lr=1e-3).train(1000)
    assert (run.row.status, run.row.weight) == ("approaching", pytest.approx(1, rel=0.2))

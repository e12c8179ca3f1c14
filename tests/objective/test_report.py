"""What the objective does and says when it cannot land."""

import random
import warnings

import pytest
import torch
from matplotlib import pyplot

import setpoint as sp
from tests.objective.problems import Run, feed, slow, steered

ADAM = {"optimizer": torch.optim.Adam, "lr": 0.02}


def above_one(until):
    return lambda x, step: {"main": (x - 2) ** 2, "goal": x**2 + (step < until)}


@pytest.mark.parametrize("start", [2.0, *slow(0.0)])
@pytest.mark.parametrize("options", [ADAM, *slow({"lr": 0.01}, {"lr": 0.1})], ids=str)
def test_unreachable_target_is_bounded_named_once_and_recovered_from(options, start):
    run = steered(sp.AtMost(0.5), above_one(until=5000), start=start, **options)
    with pytest.warns(sp.SetpointWarning, match=r"'goal' looks unreachable.*seen is 1") as caught:
        run.train(5000)
    assert len(caught) == 1
    assert run.row.status == "unreachable"
    assert max(run.weights) < 40 and max(run.values) < 1000
    run.train(500)
    assert torch.tensor(run.values[-200:]).mean() == pytest.approx(0.5, rel=0.05)
    assert run.row.status != "unreachable"


def test_max_weight_is_respected_and_named():
    run = steered(sp.AtMost(0.25, max_weight=1.0))
    with pytest.warns(sp.SetpointWarning, match="raise max_weight"):
        run.train(800)
    assert max(run.weights) == 1
    assert run.x.item() == pytest.approx(1, rel=0.03)


def test_slack_bound_costs_nothing_and_returns_when_needed():
    def terms(x, step):
        return {"main": (x - (1 if step < 3000 else 3)) ** 2, "goal": x**2}

    run = steered(sp.AtMost(4.0), terms, start=5.0).train(3000)
    assert run.row.status == "slack"
    assert run.weights[-1] == 0 and run.x.item() == pytest.approx(1, abs=1e-9)
    assert run.train(600).values[-1] == pytest.approx(4, rel=0.05)


@pytest.mark.filterwarnings("ignore::setpoint.SetpointWarning")
@pytest.mark.parametrize("options", [{"lr": 0.01}, ADAM], ids=str)
def test_conflicting_goals_are_named(options):
    rules = {"main": 1.0, "goal": sp.AtMost(1.0), "floor": sp.AtLeast(2.0)}
    run = Run(rules, lambda x, _: {"main": (x - 3) ** 2, "goal": x, "floor": x}, **options)
    report = run.train(3000).objective.report()
    assert "unreachable" in {report["goal"].status, report["floor"].status}
    assert "conflict with 'floor'" in str(report) or "conflict with 'goal'" in str(report)
    assert 0 < run.x.item() < 3


def test_weight_that_adam_cancels_is_named():
    def terms(x, _):
        return {"main": (x[0] - 2) ** 2, "goal": x[1].abs()}

    run = steered(sp.AtMost(0.5), terms, start=[0.0, 10.0], optimizer=torch.optim.Adam, lr=3e-3)
    assert run.train(800).row.status == "approaching"
    assert "no effect" in run.row.advice


def test_weight_that_sets_the_pace_is_not_called_futile():
    def terms(x, _):
        return {"main": (x[0] - 2) ** 2, "goal": x[1].abs()}

    run = steered(sp.AtMost(0.5), terms, start=[0.0, 10.0], lr=3e-4)
    for _ in range(8):
        assert (run.train(100).row.status, run.row.advice) == ("approaching", "")


def test_term_without_gradient_is_named():
    run = steered(sp.AtMost(0.5), lambda x, _: {"main": (x - 2) ** 2, "goal": torch.tensor(1.0)})
    with pytest.warns(sp.SetpointWarning, match="no effect"):
        run.train(1500)
    assert run.row.status == "unreachable"


@pytest.mark.parametrize("period", [2, 20, 300])
def test_oscillation_is_named(period):
    objective = sp.Objective({"main": 1.0, "goal": sp.Hold(1.0)})
    for step in range(3000):
        feed(objective, main=1.0, goal=1 + 0.3 * torch.tensor(6.2832 * step / period).cos().item())
    assert objective.report()["goal"].status == "oscillating"
    assert "learning rate" in objective.report()["goal"].advice


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_met_is_withdrawn_as_soon_as_the_target_is_missed(noise):
    rng = random.Random(0)
    objective = sp.Objective({"main": 1.0, "goal": sp.Hold(1.0)})
    for _ in range(2000):
        feed(objective, main=1.0, goal=rng.gauss(1, noise))
    assert objective.report()["goal"].status == "met"
    for _ in range(3):
        feed(objective, main=1.0, goal=rng.gauss(1.5, noise))
    assert objective.report()["goal"].status == "approaching"


@pytest.mark.parametrize("rule", [sp.Hold(1.0), sp.AtMost(0.3), sp.AtLeast(6.0)], ids=repr)
def test_never_met_after_three_misses_in_a_row(rule):
    run, statuses = steered(rule, lr=0.01), set()
    for _ in range(150):
        statuses.add(status := run.train(7).row.status)
        errors = [value / rule.target.target - 1 for value in run.values[-3:]]
        assert status != "met" or min(rule.side * x if rule.side else abs(x) for x in errors) < 0.06
    assert {"approaching", "met"} <= statuses


def test_diverged_run_does_not_look_healthy():
    run = steered(sp.AtMost(1.0)).train(800)
    assert run.row.status == "met"
    run.x.data.fill_(float("nan"))
    with pytest.warns(sp.SetpointWarning, match="diverged") as caught:
        run.train(200)
    assert len(caught) == 1
    assert run.row.status == "diverged" and "NaN" in run.row.advice


def test_report_before_any_step_and_for_an_absent_term():
    objective = sp.Objective({"main": 1.0, "goal": sp.Hold(1.0)})
    assert "call objective.step()" in str(objective.report())
    for _ in range(3):
        feed(objective, main=2.0, goal=None)
    report = objective.report()
    assert (report["main"].value, report["main"].status) == (2.0, None)
    assert report["goal"].status == "approaching" and "no finite value" in report["goal"].advice


def test_names_stay_text():
    name = "$\\bad{$ <b>\x1b[2J\n"
    objective = sp.Objective({"_main": 1.0, name: sp.Hold(1.0)})
    for _ in range(5):
        feed(objective, **{"_main": 1.0, name: 2.0})
    assert len(str(objective.report()).splitlines()) == 5 and "\x1b" not in str(objective.report())
    assert "<b>" not in objective.report()._repr_html_()
    figure = objective.plot()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        figure.canvas.draw()
    assert figure.axes[2].get_title(loc="left").startswith("$\\bad{$ <b>")
    pyplot.close(figure)


def test_plot_shows_the_run():
    run = steered(sp.AtMost(1.0)).train(1000)
    figure = run.objective.plot()
    value, target = figure.axes[2].lines
    assert len(value.get_xdata()) <= 256 and value.get_xdata()[-1] > 990
    assert value.get_ydata()[10] == pytest.approx(sum(run.values[40:44]) / 4)
    assert set(target.get_ydata()) == {1.0}
    assert figure.axes[3].lines[0].get_ydata()[-1] == pytest.approx(run.weights[-1], rel=0.01)
    pyplot.close(figure)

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


@pytest.mark.parametrize(
    ("last", "status"), [([12, 8, 12], "met"), ([12, 12.1, 12], "approaching")]
)
def test_the_last_measurements_overrule_their_mean_only_from_one_side(last, status):
    values = (10 + 0.5 * torch.randn(600)).tolist() + last
    assert replay(sp.Hold(10.0, tolerance=0.5), values).report()["term"].status == status


def test_measurement_that_is_held_for_16_steps_counts_once_in_the_error():
    rows = []
    for _ in range(10):
        values = (10 + torch.randn(32)).repeat_interleave(16)
        rows.append(control(sp.Hold(10.0, initial_weight=1.0), values).report()["term"])
    assert sum(row.error for row in rows) / 10 == pytest.approx((16 / 100) ** 0.5, rel=0.3)
    assert sum(row.status == "met" for row in rows) >= 8


def test_a_few_noisy_measurements_do_not_excuse_a_wide_miss():
    controller = control(sp.AtMost(0.05, initial_weight=1.0), [0, 0.196, 0.496, 0.084])
    assert controller.report()["term"].status == "approaching"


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
@pytest.mark.parametrize(("widest", "tolerance"), [(3.0, 0.05), (0.4, 0.02)])
def test_tolerance_is_5_percent_of_the_target_or_of_the_widest_gap(target, widest, tolerance):
    for share, status in [(0.98, "met"), (1.02, "approaching"), (-1.02, "approaching")]:
        errors = [widest] * 3 + [share * tolerance] * 60
        row = replay(sp.Hold(target), [target * (1 + error) for error in errors]).report()["term"]
        assert (row.status, row.tolerance) == (status, pytest.approx(abs(target) * tolerance, 0.01))


def control(goal, values):
    controller = sp.Controller(goal, name="term")
    for value in values:
        controller.update(value)
    return controller


def test_bound_that_never_came_closer_is_not_met():
    controller = control(sp.AtMost(3.30, initial_weight=1.0), [3.45] * 200)
    assert controller.report()["term"].status != "met" and controller.metrics()["term/missed"] == 1


def test_bound_that_needs_its_weight_is_not_slack():
    controller = sp.Controller(sp.AtMost(0.15, initial_weight=0.4), name="kl")
    for step in range(300):  # the pressure eases at the end, as under a decaying learning rate
        controller.update(0.08 * min(1, 0.97 ** ((step - 280) / 2)) / (0.02 + controller.weight))
    assert controller.report()["kl"].status == "met" and controller.metrics()["kl/missed"] == 0


@pytest.mark.parametrize("noise", [0.0, 0.2])
def test_report_remembers_a_collapse(noise):
    torch.manual_seed(0)
    values = torch.tensor([3.0] * 40 + [0.1] * 100 + [2.0] * 160) + noise * torch.randn(300)
    report = control(sp.AtLeast(2.0, initial_weight=0.1), values).report()
    assert report["term"].extreme == pytest.approx(0.1, abs=0.05 + noise)
    assert report["term"].violated == pytest.approx(1 / 3, abs=0.05 + noise)
    assert f"{report['term'].violated:.0%}" in str(report)


@pytest.mark.parametrize("steps", [40, 2000])
def test_value_and_error_can_be_recomputed_from_a_log(steps):
    torch.manual_seed(0)
    values = 1 + 0.1 * torch.randn(steps, dtype=torch.float64)
    row, last = control(sp.Hold(1.0, initial_weight=1.0), values).report()["term"], steps // 5
    last = values[-min(last, 100) :]
    assert row.value == pytest.approx(last.mean().item())
    assert row.error == pytest.approx(0.1 / len(last) ** 0.5, rel=0.5)


def test_goal_that_stays_far_off_is_warned_of_whatever_its_weight_does():
    controller = sp.Controller(sp.AtMost(1.0, initial_weight=1.0))
    with pytest.warns(sp.SetpointWarning, match="far off") as caught:
        for step in range(1500):
            controller.update(100 * 0.998**step)
    assert len(caught) == 1


def test_averaged_metrics_are_the_mean_since_they_were_last_asked_for():
    objective = replay(sp.Hold(1.0), [1.0, 2.0, 6.0])
    assert objective.metrics(averaged=True)["term/value"] == 3
    for value in 4.0, 5.0:
        feed(objective, fit=1.0, term=value)
    assert objective.metrics(averaged=True)["term/value"] == 4.5
    resumed = sp.Objective({"fit": 1.0, "term": sp.Hold(1.0)})
    resumed.load_state_dict(objective.state_dict())
    feed(resumed, fit=1.0, term=9.0)
    assert resumed.metrics(averaged=True)["term/value"] == 9


def test_report_gives_the_initial_weight_for_a_next_run():
    run = steered(sp.AtMost(1.0)).train(500)
    assert str(run.objective.report()).endswith("For a next run, initial_weight: goal 1")


def test_report_names_a_negative_term_in_a_group():
    objective = sp.Objective({("a", "b"): sp.DWA()})
    for _ in range(10):
        feed(objective, a=1.0, b=-1.0)
    report = objective.report()
    assert "negative" in report["b"].advice and not report["a"].advice


def test_report_names_a_term_that_has_taken_over_its_group():
    objective = sp.Objective({("a", "b"): sp.DWA()})
    for _ in range(10):
        feed(objective, a=1000.0, b=1.0)
    report = objective.report()
    assert "taken over" in report["a"].advice and not report["b"].advice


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


@pytest.mark.parametrize("event", ["frozen", "paused"])
def test_time_in_which_nothing_could_move_does_not_count_towards_unreachable(event):
    def terms(x, step):
        is_held = 5 <= step < 900
        run.optimizer.param_groups[0]["lr"] = 0.0 if is_held and event == "paused" else 2e-4
        return bowl(x, step) | {"goal": (x.detach() if is_held and event == "frozen" else x) ** 2}

    run = steered(sp.AtMost(2.0, max_weight=0.05), terms, start=1.5)
    assert run.train(1150).row.status == "approaching"  # a warning would be an error
    with pytest.warns(sp.SetpointWarning, match="looks unreachable"):
        run.train(350)


def test_goal_that_closes_slowly_at_max_weight_is_on_its_way():
    def terms(x, _):
        return {"main": (x[0] - 1) ** 2 + 0.01 * x[1], "goal": x[1]}

    rule = sp.AtMost(1.0, initial_weight=1.0, max_weight=1.0)
    run = steered(rule, terms, start=[0.0, 10.0], lr=1e-3).train(1000)
    assert (run.row.status, run.row.weight) == ("approaching", pytest.approx(1, rel=0.2))

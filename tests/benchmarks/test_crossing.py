"""The steering benchmark's events and its rule for ruin, checked under constant weights."""

import math
from dataclasses import replace
from functools import partial
from multiprocessing.pool import ThreadPool

import pytest
import torch

from benchmarks.steering import DEVELOPMENT, EVENTS, Fixed, Goal, Run, Score, Task, crossing, swept
from benchmarks.steering import __main__ as command
from benchmarks.steering.crossing import Crossing, cross, load_crossings, save_crossings, trial
from benchmarks.steering.judge import Verdict, ruined
from benchmarks.steering.methods import Setpoint, watched_run
from benchmarks.steering.tables import PAGE, event_table
from benchmarks.steering.task import DIVERGED, differentiable, train

STEPS = 200


def start():
    """With a weight w on x, it ends at x = 2 - w and y = 3. The goal does not reach y."""
    x, y = torch.zeros((), requires_grad=True), torch.zeros((), requires_grad=True)

    def terms():
        return {"main": ((x - 2) ** 2 + (y - 3) ** 2) / 2, "x": x + 0}

    optimizer = torch.optim.SGD([x, y], 0.1)
    return Run(optimizer, terms, terms, torch.optim.lr_scheduler.StepLR(optimizer, 150, 0.5))


BOWL = Task("bowl", STEPS, {"x": Goal("at_most", 1.0)}, start)
RIGHT = partial(Fixed, weights={"x": 1.0})


def seen(task):
    """The terms of each update under a weight of 1."""
    rows = []

    class Spy(Fixed):
        def combine(self, terms):
            rows.append(terms)
            return super().combine(terms)

    train(task, partial(Spy, weights={"x": 1.0}))
    return rows


def series(task, name):
    return [differentiable(row[name]).item() for row in seen(task)]


@pytest.fixture
def results(tmp_path, monkeypatch):
    """An empty results folder, but for the bowl's sweep."""
    for module in (crossing, command):
        monkeypatch.setattr(module, "RESULTS", tmp_path)
    monkeypatch.setattr(swept, "_FILE", tmp_path / "swept.json")
    (tmp_path / "swept.json").write_text("{}")
    swept.save_swept(BOWL, swept.Swept({"x": 1.0}, 1, [train(BOWL, RIGHT)]))
    return tmp_path


@pytest.mark.parametrize("updates", [1, 3])
@pytest.mark.parametrize("event", EVENTS)
def test_the_closed_form_weight_lands_under_every_event(results, event, updates):
    result = cross(replace(BOWL, updates_per_step=updates), event, make=RIGHT)
    assert result.verdict.within(0.001) and not result.ruined and not result.warned
    assert not (results / "swept_events.jsonl").exists()


@pytest.mark.parametrize("updates", [1, 3])
def test_a_freeze_stops_what_the_goal_reaches_while_the_rest_trains(updates):
    task = EVENTS["freeze"](replace(BOWL, updates_per_step=updates))
    x, thaw = series(task, "x"), STEPS * updates
    assert not any(x[: thaw + 1]) and x[thaw + 1] == pytest.approx(0.1)
    assert series(task, "main")[thaw] == pytest.approx(2.0)  # y has reached 3


def test_a_freeze_stops_the_first_half_where_the_goal_reaches_everything():
    task = EVENTS["freeze"](replace(BOWL, goals={"main": Goal("at_most", 1.0)}))
    run = task.start()
    run.batch_terms()
    assert [p.requires_grad for p in run.optimizer.param_groups[0]["params"]] == [False, True]


def test_a_pause_is_cut_into_the_calm_run_and_the_scheduler_waits():
    calm = series(BOWL, "x")
    assert series(EVENTS["pause"](BOWL), "x") == calm[:10] + [calm[10]] * STEPS + calm[10:]
    run = start()
    train(EVENTS["pause"](replace(BOWL, start=lambda: run)), RIGHT)
    assert (run.scheduler.last_epoch, run.optimizer.param_groups[0]["lr"]) == (STEPS, 0.05)


def test_a_warm_up_raises_the_rate_linearly():
    x = series(EVENTS["warm_up"](BOWL), "x")
    assert len(x) == 1.5 * STEPS
    assert x[50] == pytest.approx(1 - math.prod(1 - 0.1 * i / STEPS for i in range(50)), rel=1e-4)


def test_a_spike_is_ten_huge_batches_that_clipping_contains():
    x = series(EVENTS["spike"](BOWL), "x")
    assert [step for step, value in enumerate(x) if value > 2] == list(range(80, 90))
    assert x[80:91] == pytest.approx([1000.0] * 10 + [1.0], rel=0.01)


def test_an_offset_changes_only_the_main_value():
    task = EVENTS["offset"](BOWL)
    assert series(task, "main")[0] == 1e4 + 6.5 and series(task, "x") == series(BOWL, "x")


def test_skewed_noise_has_a_mean_of_1_and_leaves_the_batches_alone():
    rows = seen(EVENTS["skewed_noise"](replace(BOWL, steps=4000)))
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(0))
    noise = torch.stack([row["x"].measured / row["x"].loss.detach() for row in rows[1:]])
    assert (noise.mean(), noise.median()) == pytest.approx((1, math.exp(-0.5)), rel=0.06)


@pytest.mark.parametrize(("steps", "period"), [(200, 4), (1500, 25)])
def test_rare_measurements_are_none_in_between(steps, period):
    rows = seen(EVENTS["rare_measurements"](replace(BOWL, steps=steps)))
    measured = [step for step, row in enumerate(rows) if row["x"].measured is not None]
    assert measured == list(range(0, steps, period))


def test_a_shift_changes_the_right_weight():
    x = series(EVENTS["shift"](BOWL), "x")
    assert (x[100], x[-1]) == pytest.approx((-2 * (1 - 0.975**100), 1.0), rel=1e-3)


def test_an_event_that_cannot_happen_is_skipped():
    tasks = {task.name: task for task in DEVELOPMENT}
    assert cross(tasks["depth_smoothing"], "freeze") is None  # it has one parameter
    assert cross(tasks["ratio"], "offset") is None and cross(tasks["ratio"], "shift") is None


@pytest.mark.parametrize(
    ("untrained", "best", "poor", "wrecked"),
    [
        (2.3, 0.1, 0.4, 2.3),  # a classifier
        (-10.0, -18.0, -16.0, -10.0),  # a reward
        (1.0, 0.0, 0.1, 1.0),  # a loss that ends at 0
        (0.0, 0.001, 0.01, 0.5),  # fine-tuning from a minimum
        (1e4, 60.0, 120.0, 1000.0),  # a huge first loss
    ],
)
def test_ruin_is_more_than_a_poor_main_loss(untrained, best, poor, wrecked):
    is_ruined = partial(ruined, {"x": 0.1}, untrained, Score(0.0, best, {"x": 1.0}))
    assert not is_ruined(Score(0.5, poor, {"x": 0.5}))
    assert is_ruined(Score(0.5, wrecked, {"x": 0.5})) and is_ruined(DIVERGED)


def test_a_ruin_counts_only_where_the_swept_weight_survives(results, monkeypatch):
    monkeypatch.setitem(EVENTS, "cut_short", lambda task: replace(task, steps=1))
    assert not cross(BOWL, "cut_short", make=RIGHT).ruined
    assert not cross(BOWL, "pause", make=partial(Fixed, weights={"x": 1.5})).ruined
    for weight in (5.0, math.inf):
        assert cross(BOWL, "pause", make=partial(Fixed, weights={"x": weight})).ruined
    assert len((results / "swept_events.jsonl").read_text().splitlines()) == 2  # one for each event


def test_a_goal_that_nothing_can_move_is_warned_about():
    stuck = replace(BOWL, steps=1500, goals={"x": Goal("at_most", -1.0)})

    def start_stuck():
        run = start()
        return replace(run, batch_terms=lambda: (t := run.batch_terms()) | {"x": 1 + t["x"] ** 2})

    assert watched_run(replace(stuck, start=start_stuck), Setpoint)[1]


def test_a_trial_prints_its_verdicts_and_stores_nothing(results, capsys):
    crossings = trial([BOWL], seeds=[0, 1], make=partial(Fixed, weights={"x": 0.9}))
    assert [c.verdict.miss for c in crossings] == pytest.approx([0.1, 0.1], rel=1e-3)
    assert "0 of 2 landed, 0 ruined" in capsys.readouterr().out
    assert [path.name for path in results.iterdir()] == ["swept.json"]


def test_the_table_counts_only_warnings_on_runs_that_landed(results):
    crossings = [
        Crossing("a", "pause", 0, Verdict(0.01, 0.0), ruined=False, warned=True),
        Crossing("b", "pause", 0, Verdict(math.inf, math.inf), ruined=True, warned=True),
    ]
    save_crossings(crossings)
    assert load_crossings() == crossings
    assert "| `pause` | 50% (1/2) | 100% (1/1) |  | 1 | 0 | 1 |" in event_table(
        crossings, crossings[:1]
    )


def test_the_command_resumes_from_what_is_stored(results, monkeypatch):
    stored = Crossing("bowl", "pause", 0, Verdict(0.5, 0.5), ruined=True, warned=False)
    save_crossings([stored])
    monkeypatch.setitem(command.BY_NAME, "bowl", BOWL)
    arguments = ["steering", "events", "--tasks", "bowl", "--events", "calm", "pause"]
    monkeypatch.setattr("sys.argv", arguments)
    monkeypatch.setattr(command, "Pool", ThreadPool)  # workers must see this folder and this task
    monkeypatch.setattr("benchmarks.pages.DOCS", results)
    (page := results / PAGE).write_text("<!-- events: start --><!-- events: end -->")
    command.main()
    calm, pause = load_crossings()
    assert (calm.event, pause) == ("calm", stored)
    assert "`calm`" in page.read_text()
    monkeypatch.setattr("sys.argv", [*arguments, "--fresh"])
    command.main()
    assert len(load_crossings()) == 2 and stored not in load_crossings()

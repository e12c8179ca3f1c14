"""A run whose targets or terms change on the way."""

import copy
import math

import pytest
import torch
from torch import nn

import setpoint as sp
from tests.objective import released
from tests.objective.problems import Run, assert_same_state, bowl, feed, steered


def target_of(objective):
    feed(objective, main=1.0, goal=1.0)
    return objective.metrics()["goal/target"]


def resumed(saved, goal):
    objective = sp.Objective({"main": 1.0, "goal": goal})
    objective.load_state_dict(saved.state_dict())
    return objective


def test_a_new_target_applies_at_once_and_is_reached():
    goal = sp.AtMost(1.0)
    run, other = steered(goal).train(500), sp.Objective({"main": 1.0, "goal": goal})
    run.objective.set_target("goal", 0.25)
    assert (run.row.target, run.row.status) == (0.25, "approaching")
    assert run.row.value == pytest.approx(1, rel=0.02)
    assert run.objective.metrics()["goal/target"] == 0.25 and target_of(other) == 1
    assert run.train(700).weights[-1] == pytest.approx(3, rel=0.05) and run.row.status == "met"


def test_under_over_a_new_target_is_approached_from_the_old_one():
    objective = steered(sp.AtMost(5.0, over=4)).train(10).objective
    seen = []
    for _ in range(5):
        objective.set_target("goal", 1.0)
        seen.append(target_of(objective))
    assert seen == pytest.approx([3.301, 2.250, 1.548, 1, 1], abs=1e-3)  # 1 + sinh(x asinh(4))


@pytest.mark.parametrize("target", [0.5, sp.LinearTrajectoryTarget(1, 0, 100)], ids=repr)
def test_a_checkpoint_keeps_a_new_target_unless_the_rule_has_changed_too(target):
    saved = steered(sp.AtMost(1.0)).train(50).objective
    before = saved.state_dict()
    saved.set_target("goal", target)
    assert target_of(resumed(resumed(saved, sp.AtMost(1.0)), sp.AtMost(1.0))) == 0.5
    assert target_of(resumed(saved, sp.AtMost(2.0))) == 2
    saved.load_state_dict(before)
    assert target_of(saved) == 1


def test_a_target_that_is_set_before_loading_counts_as_built():
    objective = sp.Objective({"main": 1.0, "goal": sp.AtMost(1.0)})
    objective.set_target("goal", 3.0)
    objective.load_state_dict(steered(sp.AtMost(1.0)).train(5).objective.state_dict())
    assert target_of(objective) == 3


def test_a_checkpoint_keeps_the_last_value_of_a_new_function_and_says_so():
    saved, again = (steered(sp.AtMost(1.0)).train(steps).objective for steps in (10, 0))
    for objective in (saved, again):
        objective.set_target("goal", lambda step: float(step))
    with pytest.warns(sp.SetpointWarning, match="Call set_target again"):
        assert target_of(resumed(saved, sp.AtMost(1.0))) == 9
    again.load_state_dict(saved.state_dict())
    assert target_of(again) == target_of(copy.deepcopy(saved)) == 10


def test_a_vector_goal_takes_a_number_or_a_tensor():
    saved, objective = (sp.Objective({"goal": sp.AtMost([[1.0, 2.0]])}) for _ in range(2))
    for target, expected in [(3.0, [3, 3]), (torch.tensor([[4, 5]]), [4, 5])]:
        saved.set_target("goal", target)
        objective.load_state_dict(saved.state_dict())
        assert objective._steering.targets.tolist() == expected


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("gaol", 1.0, r"got 'gaol'. Pass one of \['goal'\]"),
        ("main", 1.0, "a term with a target, got 'main'"),
        ("goal", math.nan, "target.*nan"),
        ("goal", torch.ones(2), r"target.*\(2,\)"),
        ("goal", lambda step: math.inf, "target.*inf"),
        ("goal", sp.RelativeTarget(1, of="other"), r"one of \['main'\]"),
    ],
)
def test_a_bad_new_target_is_named_and_changes_nothing(name, target, message):
    objective = steered(sp.AtMost(1.0)).train(5).objective
    before = objective.state_dict()
    with pytest.raises(ValueError, match=message):
        objective.set_target(name, target)
    assert_same_state(objective.state_dict(), before)


def test_a_goal_is_no_target():
    objective = sp.Objective({"goal": sp.AtMost(1.0)})
    with pytest.raises(TypeError, match=r"must be a number or a `Target`, but got AtMost"):
        objective.set_target("goal", sp.AtMost(2.0))


def test_assigning_to_a_rules_target_raises():
    with pytest.raises(AttributeError, match=r"objective.set_target\(name, target\)"):
        sp.AtMost(1.0).target = 2.0


def entries(objective, name):
    return {key: x for key, x in objective.state_dict().items() if key.startswith(f"{name}/")}


@pytest.mark.parametrize("inside_a_model", [False, True])
def test_terms_that_match_are_kept_and_the_others_start_afresh(inside_a_model):
    def terms(x, step):
        return bowl(x, step) | {"gone": x**4, "swapped": x**2, "grown": x.expand(2)}

    same = {"main": 1.0, "goal": sp.AtMost(0.01)}
    old = {"gone": sp.AtMost(2.0), "swapped": sp.Hold(1.0), "grown": sp.AtMost(0.5, shape=2)}
    new = {"new": sp.Share(0.1), "swapped": sp.AtMost(1.0), "grown": sp.AtMost(0.5, shape=3)}
    saved = Run(same | old, terms).train(60).objective
    objective, fresh = sp.Objective(new | same), sp.Objective(new | same)
    x = torch.ones((), requires_grad=True)
    for _ in range(20):
        objective(dict.fromkeys(new | same, x) | {"grown": x.expand(3)}, at=x)
        objective.step()
    source, loading = (nn.ModuleDict({"o": x}) if inside_a_model else x for x in (saved, objective))

    before = objective.state_dict()
    with pytest.raises(ValueError, match="strict=False"):
        objective.load_state_dict(saved.state_dict())
    assert_same_state(objective.state_dict(), before)
    if inside_a_model:
        with pytest.raises(RuntimeError, match=r'(?s)Missing.*"o.new/Share".*"o.gone/AtMost"'):
            copy.deepcopy(loading).load_state_dict(source.state_dict())

    missing, unexpected = loading.load_state_dict(source.state_dict(), strict=False)
    assert {key.removeprefix("o.") for key in missing} == {
        "new/Share",
        "swapped/AtMost",
        "grown/AtMost",
    }
    assert {key.removeprefix("o.") for key in unexpected} == {
        "gone/AtMost",
        "swapped/Hold",
        "grown/AtMost",
    }
    assert objective.report().steps == 60 and objective.weights["goal"] == saved.weights["goal"] > 0
    assert_same_state(entries(objective, "goal"), entries(saved, "goal"))
    assert_same_state(entries(objective, "new"), entries(fresh, "new"))
    assert objective.weights["swapped"] == 0 and not objective.weights["grown"].any()


@pytest.mark.parametrize("watched", [True, False])
def test_a_goal_that_joins_a_run_lands(watched):
    first = steered(0.0).train(300)
    saved = first.objective if watched else sp.Objective({"main": 1.0})
    for _ in range(0 if watched else 300):
        feed(saved, main=0.0)
    run = steered(sp.AtMost(1.0), start=1.9)
    run.objective.load_state_dict(saved.state_dict(), strict=False)
    assert run.row.value == pytest.approx(4 if watched else math.nan, nan_ok=True)
    assert run.train(800).weights[-1] == pytest.approx(1, rel=0.05) and run.row.status == "met"


def test_a_path_is_no_state():
    with pytest.raises(TypeError, match="dict-like"):
        sp.Objective({"main": 1.0}).load_state_dict("objective.pt")


def test_a_new_schedule_goes_by_the_runs_step():
    objective = sp.Objective({"main": 1.0, "new": sp.Weight(sp.LinearTrajectoryTarget(0, 1, 10))})
    objective.load_state_dict(steered(0.0).train(5).objective.state_dict(), strict=False)
    assert objective.weights["new"] == 0.5


@pytest.mark.parametrize("version", released.FIXTURES)
def test_a_released_checkpoint_loads_in_part(version):
    saved = released.load(version)
    rules = {"main": 1.0, "AtMost": sp.AtMost(0.25), "Hold": 0.5, "AtLeast": sp.Hold([1.0, 2.0])}
    objective = sp.Objective(rules | {"new": sp.AtMost(1.0)})
    missing, _ = objective.load_state_dict(saved["objective"], strict=False)
    assert sorted(missing) == ["AtLeast/Hold", "Hold/Weight", "new/AtMost"]
    assert objective.weights["AtMost"] == saved["weights"]["AtMost"]


def test_under_over_a_target_that_changes_on_resume_is_approached_as_by_set_target():
    saved = steered(sp.AtMost(5.0, over=4)).train(10).objective
    rebuilt = resumed(saved, sp.AtMost(1.0, over=4))
    saved.set_target("goal", 1.0)
    seen = [[target_of(objective) for _ in range(5)] for objective in (rebuilt, saved)]
    assert seen[0] == seen[1] and seen[0][0] > 2 and seen[0][-1] == 1


@pytest.mark.parametrize(("final", "expected"), [(5.0, 2.0), (50.0, 50.0)])
def test_a_line_that_was_rebuilt_wins_over_an_earlier_set_target(final, expected):
    saved = steered(sp.AtMost(sp.LinearTrajectoryTarget(10.0, 5.0, 4))).train(10).objective
    saved.set_target("goal", 2.0)
    rebuilt = resumed(saved, sp.AtMost(sp.LinearTrajectoryTarget(10.0, final, 4)))
    assert target_of(rebuilt) == expected


def test_a_dict_that_is_no_state_is_named_as_such():
    objective = sp.Objective({"main": 1.0})
    with pytest.raises(ValueError, match=r"must have a 'format', got the keys \['objective'\]"):
        objective.load_state_dict({"objective": objective.state_dict()}, strict=False)

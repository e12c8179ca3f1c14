"""Resuming: exactly, under changed rules, and never from damaged state."""

import random

import pytest
import torch
from torch import nn

import setpoint as sp
from tests.objective.problems import Counting, Run, assert_same_state, feed, steered


def resumable(reverse=False):
    def terms(x, step):
        noise = random.Random(step).gauss(1, 0.1)
        extra = {"ratio": x.abs() if step % 3 else None, "ramp": x, "late": x**4}
        return {"main": (x - 2) ** 2, "goal": noise * x**2, **extra}

    rules = {
        "main": 1.0,
        "goal": sp.Hold(Counting()),
        "ratio": sp.AtLeast(sp.RelativeTarget(0.1, of="main")),
        "ramp": sp.Weight(sp.LinearTrajectoryTarget(0, 0.1, 150)),
        "late": sp.AtMost(2.0, start=120),
    }
    return Run(dict(reversed(rules.items())) if reverse else rules, terms)


@pytest.mark.parametrize("split", [0, 1, 100, 257])
def test_resumed_run_equals_an_unbroken_one(split, tmp_path):
    straight = resumable().train(split + 100)
    first, second = resumable().train(split), resumable()
    torch.save(first.objective.state_dict(), tmp_path / "objective.pt")
    second.objective.load_state_dict(torch.load(tmp_path / "objective.pt"))
    second.x.data, second.values, second.weights = first.x.data, first.values, first.weights
    assert second.train(100).weights == straight.weights
    assert_same_state(second.objective.state_dict(), straight.objective.state_dict())


def test_checkpoint_is_keyed_by_name_not_by_order():
    saved, reordered = resumable().train(50).objective, resumable(reverse=True).objective
    reordered.load_state_dict(saved.state_dict())
    assert reordered.weights == saved.weights


@pytest.mark.parametrize(
    ("rules", "change", "message"),
    [
        ({"main": 1.0, "kl": sp.Hold(1.0)}, {}, r"for the terms \['goal', 'main'\].*'kl'"),
        ({"main": 1.0, "goal": 0.5}, {}, "kinds of rule"),
        ({"main": 1.0, "goal": sp.AtMost(1.0)}, {}, "rule for 'goal': Hold.*has AtMost"),
        ({"main": 1.0, "goal": sp.Hold(1.0)}, {"format": torch.tensor(99)}, "99.*upgrade"),
    ],
)
def test_wrong_checkpoint_is_refused_and_changes_nothing(rules, change, message):
    saved = steered(sp.Hold(1.0)).train(10).objective.state_dict() | change
    objective = sp.Objective(rules)
    before = objective.state_dict()
    with pytest.raises(ValueError, match=message):
        objective.load_state_dict(saved)
    assert_same_state(objective.state_dict(), before)


def test_rules_as_built_override_the_checkpoint():
    saved = steered(sp.AtMost(1.0)).train(100).objective.state_dict()
    resumed = sp.Objective({"main": 1e-4, "goal": sp.AtMost(1.0, max_weight=1e-6)})
    resumed.load_state_dict(saved)
    assert resumed.weights["main"] == 1e-4 and resumed.weights["goal"] <= 1e-6
    with pytest.raises(ValueError, match="'goal'"):
        sp.Objective({"main": 1.0, "goal": sp.AtLeast(1.0)}).load_state_dict(saved)


def test_schedules_targets_and_limits_as_built_apply_from_the_first_resumed_call():
    def build(factor, start=0):
        ramp = sp.LinearTrajectoryTarget(0, factor, 100)
        goals = {"flat": sp.Hold(factor), "moving": sp.Hold(ramp)}
        share = sp.Share(1.0, max_weight=1 / factor)
        late = sp.Weight(1.0, start=start)
        return sp.Objective({"ramp": sp.Weight(ramp), "share": share, "late": late, **goals})

    saved, resumed, x = build(1.0), build(8.0, start=30), torch.ones((), requires_grad=True)
    for _ in range(25):
        saved(dict.fromkeys(saved.weights, x), at=x)
        saved.step()
    resumed.load_state_dict(saved.state_dict())
    weights, metrics = resumed.weights, resumed.metrics()
    assert (weights["ramp"], weights["share"], weights["late"]) == (2, 1 / 8, 0)
    assert (metrics["flat/target"], metrics["moving/target"]) == (8, 8 * 0.24)


def test_a_schedule_that_keeps_state_is_not_asked_twice_for_one_step():
    schedules = Counting(), Counting()
    saved, resumed = (sp.Objective({"a": sp.Weight(schedule)}) for schedule in schedules)
    for _ in range(3):
        feed(saved, a=1.0)
    resumed.load_state_dict(saved.state_dict())
    assert (resumed.weights, schedules[1].asked) == (saved.weights, [0, 1, 2, 3])


def test_names_may_hold_slashes_and_dots():
    names = ["a/b.c", "a", "a/tally", "format"]
    saved, resumed = (sp.Objective({tuple(names): sp.Uncertainty()}) for _ in range(2))
    for _ in range(3):
        feed(saved, **dict(zip(names, [1.0, 2.0, 4.0, 8.0], strict=True)))
    resumed.load_state_dict(saved.state_dict())
    assert list(resumed.weights.values()) == pytest.approx([1 / 2, 1 / 4, 1 / 8, 1 / 16])


def averaged(decay, in_place=True):
    def damage(run, module):
        average = {key: value.clone() for key, value in module.state_dict().items()}
        for _ in range(20):
            run.train(1)
            for key, value in module.state_dict().items():
                mean = decay * average[key] + (1 - decay) * value
                average[key] = average[key].copy_(mean) if in_place else mean
        return average

    return damage


def each_entry(change):
    return lambda _, module: {key: change(x) for key, x in module.state_dict().items()}


DAMAGE = {
    "averaged": averaged(0.99),
    "averaged slowly": averaged(0.9999),
    "averaged into floats": averaged(0.5, in_place=False),
    "cast": each_entry(lambda x: x.bfloat16()),
    "cast and back": each_entry(lambda x: x.to(torch.int8).to(x.dtype).clamp(max=127)),
    "truncated": each_entry(lambda x: x[: len(x) // 2] if x.dim() else x),
    "emptied": each_entry(lambda x: x[:0] if x.dim() else x),
}


@pytest.mark.parametrize("inside_a_model", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_state_is_refused_and_changes_nothing(damage, inside_a_model):
    run, twin = steered(sp.AtMost(1.0)).train(60), steered(sp.AtMost(1.0)).train(5)
    saved, loading = (
        nn.ModuleDict({"objective": x.objective}) if inside_a_model else x.objective
        for x in (run, twin)
    )
    state, before = DAMAGE[damage](run, saved), loading.state_dict()
    with pytest.raises(ValueError, match="averaged, cast or truncated"):
        loading.load_state_dict(state)
    assert_same_state(loading.state_dict(), before)


def test_state_that_lacks_any_one_entry_is_refused():
    objective = steered(sp.AtMost(1.0)).train(5).objective
    state = objective.state_dict()
    for key in state:
        with pytest.raises(ValueError, match="truncated"):
            objective.load_state_dict({other: x for other, x in state.items() if other != key})

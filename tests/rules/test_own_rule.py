"""A user's rule is treated as the built-in ones are."""

import copy
import math

import numpy as np
import pytest
import torch

import setpoint as sp
from tests.objective.problems import assert_same_state, feed, steered
from tests.stacks.ranks import on_two_ranks


class InverseMean(sp.Rule):
    def initial_state(self, size):
        return {"weight": 1 / size, "total": 0.0, "count": 0.0}

    def update(self, state, reading):
        known = np.isfinite(reading.value)
        total, count = state["total"] + np.where(known, reading.value, 0), state["count"] + known
        weight = np.where(count > 0, count / total, state["weight"])
        return {"weight": weight, "total": total, "count": count}

    def metrics(self, state, reading):
        return {"mean": state["total"] / state["count"]}


class Ascent(sp.Rule):
    """Plain dual ascent."""

    is_main, side = False, 1

    def __init__(self, target):
        self.target = target

    def update(self, state, reading):
        return {"weight": np.fmax(state["weight"] + 0.05 * (reading.value - reading.target), 0)}


class Scripted(sp.Rule):
    def __init__(self, update, first=None, **options):
        super().__init__(**options)
        self.script, self.first = update, first or {"weight": 1.0, "sum": 0.0}

    def initial_state(self, size):
        return self.first

    def update(self, state, reading):
        return self.script(state, reading)


def inverse_means():
    return sp.Objective({"main": 1.0, ("a", "b"): InverseMean(), "c": InverseMean()})


def test_micro_batches_are_pooled_before_the_rule_sees_them():
    objective = inverse_means()
    assert objective.weights == {"main": 1, "a": 0.5, "b": 0.5, "c": 1}
    for _ in range(3):
        objective({"main": None, "a": sp.Term(torch.tensor(1.0), count=3), "b": None, "c": None})
        feed(objective, main=1.0, a=5.0, b=8.0, c=None)
    assert objective.weights == {"main": 1, "a": 1 / 2, "b": 1 / 8, "c": 1}
    metrics = objective.metrics()
    assert (metrics["a/mean"], metrics["b/mean"]) == (2, 8) and "c/mean" not in metrics
    assert (objective.report()["b"].rule, objective.report()["b"].value) == ("InverseMean", 8)


def pool(rank):
    objective = inverse_means()
    for _ in range(3):
        feed(objective, main=1.0, a=1.0 + 6 * rank, b=None if rank else 8.0, c=None)
    assert objective.weights == {"main": 1, "a": 1 / 4, "b": 1 / 8, "c": 1}


def test_ranks_are_pooled_before_the_rule_sees_them():
    on_two_ranks(pool)


def test_its_state_is_saved_by_name():
    first, second = inverse_means(), inverse_means()
    for step in range(1, 5):
        feed(first, main=1.0, a=float(step), b=2.0, c=4.0)
    assert first.state_dict()["a/InverseMean.total"] == 1 + 2 + 3
    second.load_state_dict(first.state_dict())
    for objective in (copy.deepcopy(first), second):
        objective.step()
        assert objective.weights["a"] == 4 / (1 + 2 + 3 + 4)


def test_a_rule_with_a_target_is_judged_by_it():
    run = steered(Ascent(0.25)).train(4000)
    assert run.weights[-1] == pytest.approx(3, rel=0.01)
    assert (run.row.status, run.row.target) == ("met", 0.25)
    assert run.objective.metrics()["goal/error"] == pytest.approx(0, abs=0.01)


def test_it_sees_only_its_own_terms_and_only_from_its_start():
    seen = []
    rule = Scripted(lambda _, reading: seen.append(reading) or {}, start=2)
    objective = sp.Objective({"main": -2.0, ("a", "b"): rule, "other": sp.Weight(1.0, start=9)})
    for _ in range(4):
        terms = {"main": 3.0, "a": math.inf, "other": 7.0}
        terms = {name: torch.tensor(value) for name, value in terms.items()}
        objective(terms | {"b": sp.Term(torch.tensor(5.0), measured=6)})
        objective.step()
    (reading,) = seen
    assert (reading.step, reading.main) == (2, -2 * 3 + 5)
    np.testing.assert_array_equal(
        [reading.loss, reading.value, reading.finite, reading.weight, reading.term_norm],
        [[np.nan, 5], [np.nan, 6], [0, 1], [1, 1], [np.nan, np.nan]],
    )


def test_it_may_ask_for_gradients():
    class Normalise(sp.Rule):
        needs_gradients = True

        def update(self, state, reading):
            return {"weight": 1 / reading.term_norm}

    objective, x = sp.Objective({("a", "b"): Normalise()}), torch.ones(4, requires_grad=True)
    for _ in range(2):
        objective({"a": x.sum(), "b": 4 * x[0]}, at=x)
        objective.step()
    assert objective.weights == pytest.approx({"a": 1 / 2, "b": 1 / 4})


def spoil_and_raise(state, reading):
    for array in (*state.values(), *reading[2:]):
        array += 1
    raise ZeroDivisionError("oops")


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (spoil_and_raise, RuntimeError, "raised ZeroDivisionError.*oops"),
        (lambda *_: None, TypeError, "must return a dict.*None"),
        (lambda *_: {"wieght": 1.0}, ValueError, r"only the fields \['weight', 'sum'\].*'wieght'"),
        (lambda *_: {"weight": [1.0, math.nan]}, ValueError, r"finite weight.*\[1.0, nan\]"),
        (lambda *_: {"sum": [1.0, 2.0, 3.0]}, ValueError, r"'sum'.*shape \(2,\)"),
        (lambda *_: {"sum": "1"}, ValueError, "'sum' as a number"),
        (lambda *_: {"sum": None}, ValueError, "'sum' as a number"),
    ],
)
def test_a_failing_update_is_named_and_changes_nothing(update, error, message):
    rule = Scripted(lambda state, _: {"sum": state["sum"] + 1})
    objective = sp.Objective({"first": InverseMean(), "goal": sp.Hold(1.0), ("a", "b"): rule})
    for step in range(3):
        feed(objective, first=1.0 + step, goal=2.0, a=3.0, b=4.0)
    objective(dict.fromkeys(objective.weights, torch.tensor(1.0)))
    before, sound, rule.script = objective.state_dict(), rule.script, update
    with pytest.raises(error, match=f"Scripted.update, in the rule for 'a', 'b',.*{message}"):
        objective.step()
    assert_same_state(objective.state_dict(), before)
    rule.script = sound
    objective.step()
    assert objective.state_dict()["a/Scripted.sum"] == 3


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"a": sp.Rule()}, "must have an update method"),
        ({"a": Scripted(None, {"mean": 0.0})}, r"initial_state.*must return 'weight'.*\['mean'\]"),
        ({"a": Scripted(None, {"weight": 1.0, "a/b": 0.0})}, "named like Python variables"),
        ({"a": Scripted(None, {"weight": [[1.0, 2.0]]})}, "one finite weight"),
        ({"a": Ascent("low")}, r"rules\['a'\].target.*'low'"),
        ({("a",): InverseMean()}, "two or more names"),
    ],
)
def test_a_bad_rule_is_refused_when_the_objective_is_built(rules, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sp.Objective(rules)

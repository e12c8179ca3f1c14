"""The call, the step and bad input."""

import copy
import dataclasses
import math
import pickle
import tracemalloc

import pytest
import torch

import setpoint as sp
from tests.objective.problems import Counting, assert_same_state, bowl, feed, steered

ONE = torch.tensor(1.0)


def test_call_returns_the_weighted_sum_and_changes_no_weight():
    objective = sp.Objective({"a": 2.0, "b": sp.AtLeast(9.0, initial_weight=0.5), "c": 3})
    a, b = torch.tensor(3.0, requires_grad=True), torch.tensor(4.0, requires_grad=True)
    for _ in range(3):
        loss = objective({"b": b, "c": None, "a": a})
    loss.backward()
    assert (loss.item(), a.grad.item(), b.grad.item()) == (4.0, 2.0, -0.5)
    assert objective.weights == {"a": 2.0, "b": -0.5, "c": 3.0}


def test_logged_weights_and_terms_rebuild_the_total():
    run = steered(sp.AtMost(1.0)).train(60)
    loss = run.objective(bowl(run.x, 0)).item()
    for _ in ("before the step", "after it"):
        logged = run.objective.metrics()
        total = sum(logged[f"{n}/weight"] * logged[f"{n}/value"] for n in ("main", "goal"))
        assert total == pytest.approx(loss, rel=1e-12)
        assert logged["goal/error"] == logged["goal/value"] - logged["goal/target"]
        run.objective.step()


@pytest.mark.parametrize("rule", [0, sp.AtMost(1.0, start=5), sp.Weight(1.0, start=5)], ids=repr)
def test_switched_off_term_reaches_neither_sum_nor_gradient(rule):
    objective = sp.Objective({"main": 1.0, "off": rule})
    x = torch.tensor(-1.0, requires_grad=True)
    loss = objective({"main": x**2, "off": x.sqrt()})
    loss.backward()
    assert (loss.item(), x.grad.item()) == (1.0, -2.0)
    feed(objective, main=1.0, off=7.0)
    assert objective.metrics()["off/value"] == objective.report()["off"].value == 7


def test_scheduled_weight():
    objective = sp.Objective({"a": sp.Weight(sp.LinearTrajectoryTarget(0.0, 1.0, 4))})
    applied = []
    for _ in range(6):
        applied.append(objective({"a": ONE}).item())
        objective.step()
    assert applied == [0, 0.25, 0.5, 0.75, 1, 1]


def test_target_is_asked_once_a_step_even_when_shared():
    target = Counting()
    objective = sp.Objective({"a": sp.Hold(target), "b": sp.AtMost(target)})
    for _ in range(4):
        objective({"a": ONE, "b": ONE})
        feed(objective, a=1.0, b=1.0)
        objective.report(), objective.metrics()
    assert target.asked == [0, 1, 2, 3]


def test_micro_batches_pool_by_count_and_skip_absent_and_non_finite_terms():
    objective = sp.Objective({"a": sp.Hold(1.0)})
    for value, count in [(4.0, 1), (0.0, torch.tensor(3)), (9.0, 0), (math.inf, 2), (math.nan, 1)]:
        objective({"a": sp.Term(torch.tensor(value), count=count)})
    feed(objective, a=None)
    assert objective.metrics()["a/value"] == 1


def test_measured_none_is_no_measurement_but_the_loss_is_weighted():
    objective = sp.Objective({"a": 2.0, "b": 3.0})
    x = torch.tensor(5.0, requires_grad=True)
    objective({"a": sp.Term(x, measured=None), "b": sp.Term(x)}).backward()
    objective.step()
    metrics = objective.metrics()
    assert (x.grad, metrics["a/loss"], metrics["b/value"]) == (5, 5, 5) and "a/value" not in metrics
    for measured in (None, 7.0, None):
        objective({"a": sp.Term(x, measured=measured), "b": None})
    for _ in range(3):
        objective.step()
        objective({"a": sp.Term(x, measured=None), "b": x})
        assert objective.metrics()["a/value"] == 7


@pytest.mark.parametrize(
    "remake",
    [
        lambda term: dataclasses.replace(term, count=2),
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
def test_a_copied_term_keeps_whether_measured_was_left_out(remake):
    objective = sp.Objective({"left out": 1.0, "none": 1.0})
    objective({"left out": remake(sp.Term(ONE)), "none": remake(sp.Term(ONE, measured=None))})
    assert [key for key in objective.metrics() if key.endswith("value")] == ["left out/value"]


@pytest.mark.parametrize(
    "terms",
    [
        [ONE.half(), ONE.half()],
        [ONE.half(), ONE],
        [ONE.long(), ONE.long()],
        [ONE.view(1), ONE.view(1)],
        [ONE.view(1, 1), ONE],
        [torch.nn.Parameter(ONE), ONE],
    ],
)
def test_any_tensor_of_one_element_is_a_term(terms):
    loss = sp.Objective({"a": 1e5, "b": 0.5})(dict(zip("ab", terms, strict=True)))
    assert (loss.item(), loss.shape, loss.dtype) == (100_000.5, (), torch.float32)


def test_a_constant_target_may_be_moved_during_a_run():
    target = sp.ConstantTarget(1.0)
    objective = sp.Objective({"a": sp.Hold(target)})
    target.target = 3.0
    feed(objective, a=1.0)
    assert objective.metrics()["a/target"] == 3


def test_eval_and_no_grad_record_nothing():
    objective = steered(sp.AtMost(1.0)).train(20).objective
    before = objective.state_dict()
    with torch.no_grad():
        objective(bowl(ONE, 0))
    objective.eval()(bowl(ONE, 0))
    assert_same_state(objective.state_dict(), before)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("name", ["main", "goal"])
def test_one_bad_batch_does_no_lasting_damage(name, bad):
    run = steered(sp.AtMost(1.0)).train(600)
    loss = run.objective(bowl(run.x, 0) | {name: torch.tensor(bad)})
    assert loss.isfinite() == math.isfinite(bad)
    run.objective.step()
    run.train(800)
    assert run.values[-1] == pytest.approx(1, rel=0.02)
    if not math.isfinite(bad):
        assert run.weights[600:] == pytest.approx([1] * 800, rel=0.05)


@pytest.mark.parametrize(
    ("terms", "error", "message"),
    [
        ({"a": ONE}, ValueError, r"missing \['b'\].*Pass None"),
        ({"a": ONE, "bb": ONE}, ValueError, r"unknown names \['bb'\].*Correct the name"),
        ({"a": ONE, "b": torch.ones(3)}, ValueError, r"terms\['b'\].*shape \(3,\).*mean"),
        ({"a": ONE, "b": 1.0}, TypeError, r"terms\['b'\].*float.*item"),
        ({"a": ONE, "b": sp.Term(ONE, torch.ones(2))}, ValueError, r"measured.*\(2,\)"),
        ({"a": ONE, "b": sp.Term(ONE, count="3")}, TypeError, r"count.*str"),
        ([ONE, ONE], TypeError, "terms must be a dict.*list"),
    ],
)
def test_bad_terms_are_named_and_change_nothing(terms, error, message):
    objective = sp.Objective({"a": 1.0, "b": sp.Hold(2.0)})
    feed(objective, a=1.0, b=1.0)
    before = objective.state_dict()
    with pytest.raises(error, match=message):
        objective(terms)
    assert_same_state(objective.state_dict(), before)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sp.Hold(math.nan), "target.*nan"),
        (lambda: sp.AtMost("1"), "target.*'1'"),
        (lambda: sp.AtMost(1, initial_weight=-1), "initial_weight.*-1"),
        (lambda: sp.Hold(1, initial_weight=3, max_weight=2), "within max_weight"),
        (lambda: sp.Hold(1, max_weight=0), "max_weight must be positive"),
        (lambda: sp.Hold(1, start=-1), "start.*-1"),
        (lambda: sp.Weight(sp.RelativeTarget(1, of="a")), "schedule.*Hold"),
        (lambda: sp.Objective({}), "at least one term"),
        (lambda: sp.Objective({"a": math.inf}), r"rules\['a'\].*inf"),
        (lambda: sp.Objective({"a": sp.ConstantTarget(1)}), r"Hold\(target\).*Weight\(target\)"),
        (lambda: sp.Objective({"a": sp.Hold}), "must be a number or a rule"),
        (lambda: sp.Objective({"a": 1, "b": sp.Hold(sp.RelativeTarget(1))}), r"one of \['a'\]"),
    ],
)
def test_bad_rules_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_target_that_turns_non_finite_raises_and_changes_nothing():
    class Broken(sp.Target):
        def get_target(self, *, step):
            return 1.0 if step < 3 else math.nan

    objective = steered(sp.Hold(Broken())).train(3).objective
    objective(bowl(ONE, 0))
    before = objective.state_dict()
    with pytest.raises(ValueError, match=r"rules\['goal'\].target.*nan"):
        objective.step()
    assert_same_state(objective.state_dict(), before)


def test_forgetting_step_warns_once_at_the_users_line():
    objective = sp.Objective({"a": sp.Hold(1.0)})
    with pytest.warns(sp.SetpointWarning, match=r"without objective.step\(\)") as caught:
        for _ in range(1000):
            objective({"a": ONE})
    assert [warning.filename for warning in caught] == [__file__]


def test_stepping_an_objective_left_in_eval_warns_once():
    objective = sp.Objective({"a": sp.Hold(1.0)}).eval()
    with pytest.warns(sp.SetpointWarning, match="nothing recorded") as caught:
        for _ in range(500):
            feed(objective, a=2.0)
    assert len(caught) == 1


def test_a_main_term_that_is_never_present_warns_once():
    late = sp.Weight(1.0, start=150)
    rules = {"never": 1.0, "rare": 1.0, "late": late, "off": 0, "goal": sp.AtMost(2.0)}
    objective = sp.Objective(rules | {"penalty": 0.1})
    with pytest.warns(sp.SetpointWarning, match="'never' has never been present") as caught:
        for step in range(300):
            present = {"rare": 1.0 if step == 40 else None, "late": 1.0 if step >= 150 else None}
            feed(objective, **dict.fromkeys(rules) | present, penalty=1.0)
    assert [warning.filename for warning in caught] == [feed.__code__.co_filename]


def test_memory_does_not_grow_with_the_run():
    def measure(steps):
        for _ in range(steps):
            objective({"main": ONE, "goal": ONE})
            objective.step()
        return tracemalloc.get_traced_memory()[0], len(pickle.dumps(objective))

    tracemalloc.start()
    try:
        objective = sp.Objective({"main": 1.0, "goal": sp.Hold(1.0)})
        measure(256)
        early, late = measure(128), measure(1280)
    finally:
        tracemalloc.stop()
    assert late[0] - early[0] < 5000 and late[1] == early[1]

"""A coefficient outside a loss, on plants whose answer is known."""

import copy
import math
import pickle
import re
import warnings

import numpy as np
import pytest
import torch

import setpoint as sp
from tests.objective.problems import assert_same_state


def run(controller, plant, steps):
    return [controller.update(plant(controller.weight)) for _ in range(steps)]


def falling(weight):
    return 3 / (1 + weight)


@pytest.mark.parametrize(
    ("goal", "plant", "answer"),
    [
        (sp.AtMost(1.0, initial_weight=1.0), falling, 2.0),
        (sp.AtLeast(2.0, initial_weight=1.0), lambda weight: 3 - falling(weight), 2.0),
        (sp.Hold(2.0, initial_weight=0.5), lambda weight: 1 - weight, -1.0),
    ],
    ids=["AtMost", "AtLeast", "Hold"],
)
def test_it_finds_the_coefficient(goal, plant, answer):
    controller = sp.Controller(goal, name="kl")
    assert controller.weight == goal.initial_weight
    weights = run(controller, plant, 600)
    assert type(weights[-1]) is float and weights[-1] == pytest.approx(answer, rel=0.05)
    row, metrics = controller.report()["kl"], controller.metrics()
    assert row.status == "met" and row.weight == metrics["kl/weight"] == weights[-1]
    assert metrics.keys() == {"kl/value", "kl/weight", "kl/target", "kl/error", "kl/missed"}


@pytest.mark.parametrize("first", [30, 1 / 30])
@pytest.mark.parametrize("lag", [1, 5])
@pytest.mark.parametrize(
    "plant", [lambda w: w**-0.5, lambda w: 1 / w, lambda w: w**-2, lambda w: 2 / (1 + w)]
)
def test_a_start_30_times_off_is_mended_in_100_measurements(plant, lag, first):
    controller, value = sp.Controller(sp.AtMost(1.0, initial_weight=first)), plant(first)
    for _ in range(100):
        value += (plant(controller.weight) - value) / lag
        controller.update(value)
    assert value == pytest.approx(1, rel=0.1) and controller.weight == pytest.approx(1, rel=0.1)


def test_a_slack_bound_fades_but_stays_above_0():
    assert 0 < run(sp.Controller(sp.AtMost(1.0, initial_weight=1.0)), lambda _: 0.1, 300)[-1] < 1e-6


@pytest.mark.parametrize("slack", [50, 500, 2000])
def test_a_long_slack_spell_does_not_delay_the_answer_to_a_violation(slack):
    controller = sp.Controller(sp.AtMost(1.0, initial_weight=1.0))
    run(controller, lambda weight: falling(weight) / 6, slack)
    assert falling(run(controller, falling, 100)[-1]) == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("first", [1.0, 1.8, 3.0])
def test_a_value_that_answers_at_once_is_not_thrown_off_a_good_start(first):
    weights = run(sp.Controller(sp.AtMost(1.0, initial_weight=first)), falling, 100)
    assert min(first, 2) / 1.5 < min(weights) and max(weights) < 1.5 * max(first, 2)


def test_a_vector_goal_finds_each_coefficient():
    controller = sp.Controller(sp.AtMost(torch.tensor([1.0, 1.5]), initial_weight=1.0))
    weights = run(controller, falling, 600)
    torch.testing.assert_close(weights[-1], torch.tensor([2.0, 1.0]), rtol=0.05, atol=0)


def test_the_coefficient_answers_the_measurement_that_it_was_just_given():
    controller = sp.Controller(sp.AtMost(1.0, initial_weight=2.0))
    run(controller, lambda _: 1.1, 7)
    assert copy.deepcopy(controller).update(1.15) > copy.deepcopy(controller).update(1.05)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_value_may_come_in_any_form(context):
    forms = float, np.float32, lambda x: torch.tensor([x], dtype=torch.bfloat16, requires_grad=True)
    courses = []
    for form in forms:
        controller = sp.Controller(sp.AtMost(1.0, initial_weight=1.0))
        with context():
            courses.append([controller.update(form(1.5)) for _ in range(12)])
    assert courses[0] == courses[1] == courses[2] and courses[0][-1] > 1


def test_no_measurement_leaves_the_coefficient_alone():
    controller = sp.Controller(sp.AtMost(1.0, initial_weight=1.0))
    weight = run(controller, falling, 30)[-1]
    value = controller.metrics()["controller/value"]
    assert run(controller, lambda _: None, 60) == [weight] * 60
    assert controller.metrics()["controller/value"] == value
    assert controller.report()["controller"].status != "diverged"


@pytest.mark.parametrize("bad", [math.nan, math.inf, torch.tensor(math.nan)])
def test_a_value_that_is_not_finite_leaves_it_alone_too_but_has_diverged(bad):
    controller = sp.Controller(sp.AtMost(1.0, initial_weight=1.0))
    weight = run(controller, falling, 30)[-1]
    assert run(controller, lambda _: bad, 40) == [weight] * 40
    assert math.isnan(controller.metrics()["controller/value"])
    assert controller.report()["controller"].status == "diverged"


def test_it_is_saved_with_the_module_that_holds_it():
    first, resumed = torch.nn.Module(), torch.nn.Module()
    for module in first, resumed:
        module.controller = sp.Controller(sp.AtMost(1.0, initial_weight=1.0))
    run(first.controller, falling, 10)
    resumed.load_state_dict(first.state_dict())
    assert run(resumed.controller, falling, 10) == run(first.controller, falling, 10)


@pytest.mark.parametrize("first", [1.99, 2.0, 2.01])
def test_it_stays_calm_from_the_right_weight(first):
    weights = run(sp.Controller(sp.AtMost(1.0, initial_weight=first)), falling, 100)
    assert max(abs(falling(weight) - 1) for weight in weights) < 0.03


@pytest.mark.parametrize(
    ("plant", "status", "advice"),
    [
        (lambda _: 2.0, "unreachable", "had no effect. Check that each new weight is put to use"),
        (lambda weight: 1 + weight, "unreachable", "its sign is wrong"),
        (lambda _: math.inf, "diverged", "It is NaN or infinite"),
        (lambda _: None, "approaching", "It has had no finite value"),
    ],
)
def test_its_advice_has_no_word_of_a_loss_or_a_gradient(plant, status, advice):
    controller = sp.Controller(sp.AtMost(1.0, initial_weight=1.0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(controller, plant, 700)
    row = controller.report()["controller"]
    assert row.status == status and advice in row.advice
    assert len(caught) == (status == "unreachable")
    said = " ".join([str(controller.report()), *(str(x.message) for x in caught)])
    assert not re.search(r"loss|gradient|objective|sp\.check|reference", said)


@pytest.mark.filterwarnings("ignore::setpoint.SetpointWarning")
def test_the_most_weight_that_it_tries_goes_with_the_initial_weight():
    small, large = (sp.Controller(sp.AtMost(1.0, initial_weight=x)) for x in (1.0, 10.0))
    reached = [run(controller, lambda _: 2.0, 700)[-1] for controller in (small, large)]
    assert reached[1] == pytest.approx(10 * reached[0])


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    first, second = (sp.Controller(sp.AtMost(1.0, initial_weight=1.0, over=50)) for _ in range(2))
    run(first, falling, 23)
    first.set_target(0.8)
    torch.save(first.state_dict(), tmp_path / "controller.pt")
    second.load_state_dict(torch.load(tmp_path / "controller.pt"))
    third = pickle.loads(pickle.dumps(first))
    assert run(first, falling, 60) == run(second, falling, 60) == run(third, falling, 60)
    assert second.metrics()["controller/target"] == 0.8


def test_a_ramp_begins_at_the_first_value():
    controller, targets = sp.Controller(sp.AtMost(1.0, initial_weight=1.0, over=4)), []
    for value in [None, 5.0, 4.5, 4.0, 3.5, 3.0, 2.5]:
        controller.update(value)
        targets.append(controller.metrics()["controller/target"])
    assert targets == pytest.approx([1, 5, 3.301, 2.250, 1.548, 1, 1], abs=1e-3)


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        (sp.AtMost(1.0), r"initial_weight.*as in AtMost\(..., initial_weight=0.1\)"),
        (sp.Hold([1.0, 2.0], initial_weight=torch.tensor([1.0, 0.0])), "other than 0"),
        (0.05, "must be a Hold, AtMost or AtLeast, got 0.05"),
        (sp.Hold(sp.RelativeTarget(1, of="a"), initial_weight=1.0), "another term"),
    ],
)
def test_a_goal_that_it_cannot_follow_is_refused(goal, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sp.Controller(goal)


@pytest.mark.parametrize("name", ["", 3, ("a", "b")])
def test_a_bad_name_is_refused(name):
    with pytest.raises(TypeError, match="name must be a non-empty string"):
        sp.Controller(sp.AtMost(1.0, initial_weight=1.0), name=name)


@pytest.mark.parametrize("value", [torch.ones(3), [1.0, 2.0], "1.0", True])
def test_a_bad_value_is_named_and_changes_nothing(value):
    controller = sp.Controller(sp.AtMost(1.0, initial_weight=1.0))
    run(controller, falling, 3)
    before = controller.state_dict()
    with pytest.raises((TypeError, ValueError), match=r"value`? must be"):
        controller.update(value)
    assert_same_state(controller.state_dict(), before)

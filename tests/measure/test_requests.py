"""When an objective measures a goal's gradients, and what it hands to the law."""

import copy
import math

import pytest
import torch
from torch import nn

import setpoint as sp
from tests.measure.models import engine_norm, mlp, step_and_read, two_losses


@pytest.fixture
def weight():
    return nn.Parameter(torch.ones(4))


def make_objective(**options):
    return sp.Objective({"main": 3.0, "goal": sp.AtMost(1.0, **options)})


def term_norms(objective, weight, goals):
    """What the law gets for each step, where `goals` holds each step's micro-batches."""
    found = []
    for calls in goals:
        for goal in calls:
            objective({"main": weight.sum(), "goal": goal})
        found.append(step_and_read(objective).term_norm[1])
    return [None if math.isnan(norm) else norm for norm in found]


def test_the_law_gets_both_norms_and_the_checksum(weight):
    objective = make_objective()
    objective({"main": weight.sum(), "goal": 5 * weight.sum()})
    reading = step_and_read(objective)
    assert (reading.term_norm[1], reading.main_norm[1]) == (10, 6)
    assert math.isfinite(reading.parameter_sum[1])


def test_only_the_first_call_that_has_the_goal_is_measured(weight):
    goals = [[None], [None, weight.sum(), 2 * weight.sum()], [weight.sum()]]
    assert term_norms(make_objective(), weight, goals) == [None, 2, None]


def test_a_goal_is_measured_before_it_is_switched_on_and_again_then(weight):
    assert term_norms(make_objective(start=2), weight, [[weight.sum()]] * 4) == [2, None, 2, None]


def test_a_detached_goal_is_measured_again_when_it_is_attached_but_not_each_time(weight):
    attached, detached = [weight.sum()], [weight.sum().detach()]
    assert term_norms(make_objective(), weight, [detached, detached, attached]) == [0, None, 2]
    assert term_norms(make_objective(), weight, [detached, attached, detached]) == [0, 2, None]


def test_an_empty_batch_is_not_taken_for_a_lack_of_gradient(weight):
    empty = sp.Term(0 * weight.sum(), count=torch.tensor(0))
    assert term_norms(make_objective(), weight, [[empty]]) == [None]


@pytest.mark.parametrize("measured", [False, True])
def test_a_checkpoint_keeps_what_is_owed(weight, measured):
    objective = make_objective()
    term_norms(objective, weight, [[None]])
    objective({"main": weight.sum(), "goal": weight.sum() if measured else None})
    found = term_norms(copy.deepcopy(objective), weight, [[5 * weight.sum()]])
    assert found == [2 if measured else 10]


@pytest.mark.parametrize("at", [iter([]), torch.ones(1), "output", {"depth": torch.ones(1)}])
def test_an_at_that_is_of_no_use_is_passed_over(weight, at):
    objective = make_objective()
    objective({"main": weight.sum(), "goal": weight.sum()}, at=at)
    assert step_and_read(objective).term_norm[1] == 2


def test_a_goal_and_a_share_read_the_same_generator():
    model = mlp()
    main, term = two_losses(model(torch.randn(8, 6)))
    objective = sp.Objective({"main": 1.0, "goal": sp.Hold(1.0), "share": sp.Share(0.5)})
    objective({"main": main, "goal": term, "share": term}, at=model[2].parameters())
    reading = step_and_read(objective)
    for found, loss in (reading.term_norm, term), (reading.main_norm, main):
        assert found[1:] == pytest.approx(engine_norm(loss, model[2].parameters()), rel=1e-5)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_objective_measures_nothing(weight, fullgraph):
    torch.compiler.reset()
    objective = make_objective()
    compiled = torch.compile(objective, backend="aot_eager", fullgraph=fullgraph)
    compiled({"main": weight.sum(), "goal": weight.sum()}).backward()
    assert math.isnan(step_and_read(objective).term_norm[1])

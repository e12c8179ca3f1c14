"""Copies that are trained side by side end as a run by itself does."""

import pytest

from benchmarks.simulator import scores
from benchmarks.steering import TOLERANCE, Setpoint, judge, train
from setpoint.objective.law import Constants


def test_a_copy_gets_the_verdict_of_a_run_by_itself():
    task, never_rises = scores.TASKS["radiotherapy"], Constants(budget=1e-9, first_allowance=1e-9)
    usual, stuck = scores.real([Constants(), never_rises], task.name, seed=0)[0]
    alone = judge(task, train(task, Setpoint)).shortfall / TOLERANCE
    assert usual == pytest.approx(alone, abs=0.05) and usual < 1 < stuck

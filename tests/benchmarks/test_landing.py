"""A few quick tasks of the steering benchmark, so that a worse control law fails."""

import pytest

from benchmarks.steering import DEVELOPMENT, Setpoint, judge, train

TASKS = {task.name: task for task in DEVELOPMENT}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("vae_distortion", 1.0),
        ("weight_budget_sgd", 1e3),
        ("false_alarms", 1e-3),
        ("binary_codes", 1.0),
        ("stiff_gradient_penalty", 1e3),
        ("exploration", 1e-3),
        ("sparse_dictionary", 1.0),
    ],
)
def test_lands(name, unit):
    verdict = judge(TASKS[name], train(TASKS[name], Setpoint, unit=unit))
    assert verdict.landed, verdict

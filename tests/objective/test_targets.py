import math
import pickle
import random

import numpy as np
import pytest
import torch

from setpoint.objective.targets._target import (
    ConstantTarget,
    LinearTrajectoryTarget,
    RelativeTarget,
    Target,
    as_target,
)


def test_a_subclass_needs_only_get_target():
    class Halving(Target):
        def __init__(self, first):
            self.first = first

        def get_target(self, *, step):
            return self.first / 2**step

    target = Halving(8)
    target.load_state_dict(target.state_dict())
    assert (target.get_target(step=2), target.state_dict(), repr(target)) == (2, {}, "Halving()")
    with pytest.raises(TypeError, match="abstract"):
        Target()


def test_a_trajectory_with_a_step_is_a_pure_function_that_ends_exactly():
    rng = random.Random(0)
    for _ in range(500):
        initial, final = rng.uniform(-9, 9), rng.choice([0.0, rng.uniform(-9, 9)])
        length = rng.randint(1, 5000)
        target = LinearTrajectoryTarget(initial, final, length)
        before = target.state_dict()
        step = rng.randint(0, length)
        expected = np.interp(step, [0, length], [initial, final])
        assert target.get_target(step=step) == pytest.approx(expected, abs=1e-12)
        assert target.get_target(step=0) == initial
        assert target.get_target(step=length) == target.get_target(step=9 * length) == final
        assert target.state_dict() == before


def test_a_trajectory_without_a_step_advances_first_and_resumes():
    target, resumed = LinearTrajectoryTarget(4, 0, 4), LinearTrajectoryTarget(4, 0, 4)
    assert [target.get_target() for _ in range(2)] == [3, 2]
    resumed.load_state_dict({key: torch.tensor(x) for key, x in target.state_dict().items()})
    assert [resumed.get_target() for _ in range(4)] == [1, 0, 0, 0]


def test_a_relative_target_detaches_its_reference():
    reference = torch.tensor(3.0, requires_grad=True)
    value = RelativeTarget(0.5).get_target(target_reference_values=reference)
    assert type(value) is float
    assert value == 1.5


@pytest.mark.parametrize("number", [0, -2, 0.5, np.float32(0.5), np.int64(3), torch.tensor([2.0])])
def test_a_number_becomes_a_constant_target(number):
    value = as_target(number, "target").get_target(step=7)
    assert type(value) is float
    assert value == number


@pytest.mark.parametrize("value", ["0.5", None, True, 1j, [1.0], ConstantTarget, np.float32, abs])
def test_other_things_are_not_targets(value):
    with pytest.raises(TypeError, match="`goal` must be a number or a `Target`, but got"):
        as_target(value, "goal")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: as_target(math.inf, "goal"), "`goal` must be finite, but got inf"),
        (lambda: as_target(torch.ones(2), "goal"), r"`goal` .* shape \(2,\)"),
        (lambda: ConstantTarget(math.nan), "`value` must be finite, but got nan"),
        (lambda: RelativeTarget(math.inf), "`ratio` must be finite"),
        (lambda: RelativeTarget(1, of=torch.ones(())), "`of` must be the name of a term"),
        (lambda: RelativeTarget(1).get_target(step=0), "needs `target_reference_values`"),
        (lambda: LinearTrajectoryTarget(math.nan, 1, 5), "`initial` must be finite"),
        (lambda: LinearTrajectoryTarget(0, math.inf, 5), "`final` must be finite"),
        (lambda: LinearTrajectoryTarget(0, 1, 0), "`num_steps` must be above 0, but got 0"),
        (lambda: LinearTrajectoryTarget(0, 1, -3), "`num_steps` must be above 0, but got -3"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize(
    "text",
    ["ConstantTarget(0.5)", "RelativeTarget(2, of='recon')", "LinearTrajectoryTarget(1, 0.1, 50)"],
)
def test_targets_pickle_and_print_as_they_are_written(text):
    assert repr(pickle.loads(pickle.dumps(eval(text)))) == text

import io
import math

import numpy as np
import pytest
import torch

import setpoint as sp


class Counting(sp.Target):
    """Written as for PD-loss-balancing: stateful, and without `state_dict`."""

    def __init__(self):
        self.calls = 0
        self.level = np.float64(1.0)

    def get_target(self, **target_input):
        self.calls += 1
        self.level *= 0.999
        return self.level + 0.001 * self.calls


class RecentMean(sp.Target):
    def __init__(self):
        self.seen = []

    def get_target(self, *, target_reference_values):
        self.seen.append(np.float64(target_reference_values))
        return np.mean(self.seen[-20:])

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def run(weighter, steps):
    return [
        weighter.get_balance_param(1 + 0.5 * math.sin(n), target_reference_values=1 + math.cos(n))
        for n in steps
    ]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("weighter_type", [sp.PDLossWeighter, sp.PLossWeighter])
@pytest.mark.parametrize(
    "make_target",
    [float, sp.RelativeTarget, lambda: sp.LinearTrajectoryTarget(2, 1, 150), Counting, RecentMean],
)
def test_a_resumed_run_equals_an_unbroken_one(weighter_type, make_target):
    unbroken, resumed = (weighter_type(make_target(), error_max=1.5) for _ in range(2))
    run(unbroken, range(100))
    state = unbroken.state_dict()
    expected = run(unbroken, range(100, 200))  # Must not reach into the saved state.

    resumed.load_state_dict(through_a_file(state))
    assert run(resumed, range(100, 200)) == expected
    assert resumed.state_dict() == unbroken.state_dict()


def test_the_fixed_weighter_resumes():
    resumed = sp.FixedLossWeighter()
    resumed.load_state_dict(through_a_file(sp.FixedLossWeighter(0.7).state_dict()))
    assert resumed.get_balance_param(1.0) == (0.7, {})


def test_a_run_can_resume_with_other_settings():
    saved, resumed = sp.PDLossWeighter(1.0), sp.PDLossWeighter(2.0, kp=0.5, len_errors=1)
    run(saved, range(20))
    resumed.load_state_dict(saved.state_dict())
    assert (resumed.alpha, resumed.errors) == (saved.alpha, saved.errors[-2:])
    assert (resumed.kp, resumed.target.get_target()) == (0.5, 2.0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: {**state, "version": 2}, "format version 1, but got 2"),
        (lambda state: {**state, "alpha": math.nan}, "alpha.* must be finite"),
        (lambda state: {**state, "errors": [math.inf]}, "errors.* must be finite"),
        (lambda state: {"weighter": state}, r"must have the keys .* but got \['weighter'\]"),
        (lambda state: sp.FixedLossWeighter().state_dict(), "must have the keys"),
        (lambda state: sp.PDLossWeighter(1.0).state_dict(), "got one for a ConstantTarget"),
        (lambda state: "weighter.pt", "must be a dictionary, but got 'weighter.pt'"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(spoil, message):
    weighter = sp.PDLossWeighter(sp.LinearTrajectoryTarget(2, 1, 50))
    state = spoil(weighter.state_dict())
    run(weighter, range(10))
    before = weighter.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        weighter.load_state_dict(state)
    assert weighter.state_dict() == before

import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import setpoint as sp


@pytest.mark.parametrize("weighter_type", [sp.PDLossWeighter, sp.PLossWeighter])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("spoiled", ["measured_output", "target_reference_values"])
def test_a_nonfinite_batch_is_skipped(weighter_type, bad, spoiled):
    clean, disturbed = (weighter_type(sp.RelativeTarget(0.5)) for _ in range(2))
    for step in range(30):
        inputs = {"measured_output": 1 + math.sin(step), "target_reference_values": 2.0}
        if step == 10:
            alpha, info = disturbed.get_balance_param(**{**inputs, spoiled: bad})
            assert alpha == clean.alpha
            assert math.isnan(info["pd_controller/error"])
        assert disturbed.get_balance_param(**inputs) == clean.get_balance_param(**inputs)


@pytest.mark.parametrize("wrap", [np.float32, int, lambda x: torch.tensor([x], requires_grad=True)])
def test_results_are_python_floats(wrap):
    weighter = sp.PDLossWeighter(sp.RelativeTarget(2), kp=1, kd=0, error_max=1)
    alpha, info = weighter.get_balance_param(wrap(9.0), target_reference_values=wrap(1.0))
    assert {type(value) for value in [alpha, *info.values()]} == {float}
    assert (alpha, info["pd_controller/target"]) == (1, 2)


def test_wandb_is_not_imported():
    program = (
        "import sys, setpoint; setpoint.PDLossWeighter(1.0); assert 'wandb' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("target", "measured", "message"),
    [
        (sp.RelativeTarget(), 1.0, "needs `target_reference_values`"),
        (sp.LinearTrajectoryTarget(1, 2, 9), torch.ones(3), r"`measured_output` .* shape \(3,\)"),
        (sp.LinearTrajectoryTarget(1, 2, 9), None, "`measured_output` must be a number"),
        (sp.LinearTrajectoryTarget(1, 2, 9), -0.01, "arithmetic_error=True"),
        (sp.LinearTrajectoryTarget(-1, -2, 9), 1.0, "arithmetic_error=True"),
        (1.0, -3.0, "`measured_output`=-3 and `target`=1"),
        (-0.005, -0.002, "arithmetic_error=True"),
    ],
)
def test_a_refused_call_changes_nothing(target, measured, message):
    weighter = sp.PLossWeighter(target)
    before = weighter.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        weighter.get_balance_param(measured)
    assert weighter.state_dict() == before


def test_arithmetic_error_steers_negative_values():
    weighter = sp.PDLossWeighter(-2.0, kp=0.05)
    for _ in range(300):
        weighter.get_balance_param(-1 - 4 * weighter.alpha)
    assert weighter.alpha == pytest.approx(0.25)


@pytest.mark.parametrize(
    "options",
    [
        {"target": "1.0"},
        {"target": sp.ConstantTarget},
        {"target": math.nan},
        {"kp": math.nan},
        {"kd": None},
        {"initial_balance": 1.5},
        {"min_alpha": 0.6, "initial_balance": 0.5},
        {"min_alpha": -0.1},
        {"max_alpha": 1.1},
        {"min_alpha": 0.5, "max_alpha": 0.4},
        {"len_errors": -1},
        {"error_max": 0},
        {"derivative_max": -1},
        {"update_max": -1},
        {"update_max": math.nan},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"`{list(options)[-1]}` must .* but got"):
        sp.PDLossWeighter(**{"target": 1.0, **options})


@pytest.mark.parametrize("noise", [0.0, 0.5])
@pytest.mark.parametrize(("level", "bound"), [(3.0, "max_alpha=1"), (0.5, "min_alpha=0")])
def test_alpha_stuck_at_a_bound_warns_once(level, bound, noise):
    weighter, rng = sp.PDLossWeighter(2.0), random.Random(0)
    with pytest.warns(sp.SetpointWarning, match=f"{bound}, .* target of 2") as caught:
        for _ in range(2000):
            weighter.get_balance_param(rng.gauss(level, noise))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "measure",
    [
        lambda step: 9.0 if step < 50 else 1.0,
        lambda step: 1.02,
        lambda step: 1 + math.sin(step / 20),
    ],
    ids=["briefly missed", "met at the bound", "swinging between the bounds"],
)
def test_touching_a_bound_does_not_warn(measure):
    weighter = sp.PDLossWeighter(1.0, kp=0.1, initial_balance=1)
    assert max(weighter.get_balance_param(measure(step))[0] for step in range(600)) == 1

"""The same program, run on setpoint and on the real PD-loss-balancing package."""

import inspect
import math
import random

import PD_loss_balancing as original
import pytest
import torch

import setpoint as sp

pytestmark = pytest.mark.filterwarnings("ignore:alpha is stuck:setpoint.SetpointWarning")

WEIGHTERS = ["PDLossWeighter", "PLossWeighter", "FixedLossWeighter"]
TARGETS = ["ConstantTarget", "RelativeTarget", "LinearTrajectoryTarget"]


def random_target(library, rng, scale):
    """Return a target, and a function from the step to the keywords that it needs."""

    class Counting(library.Target):
        def __init__(self):
            self.calls = 0

        def get_target(self, **target_input):
            self.calls += 1
            return scale * (1 + 0.01 * self.calls)

    class Unrelated:
        def get_target(self, phase):
            return scale * (1.5 + math.sin(phase))

    ramp = library.LinearTrajectoryTarget(
        scale * rng.uniform(0, 2), scale * rng.choice([0, rng.uniform(0, 2)]), rng.randint(1, 120)
    )
    return rng.choice(
        [
            (library.ConstantTarget(scale), lambda step: {}),
            (
                library.RelativeTarget(rng.uniform(0.2, 2)),
                lambda step: {"target_reference_values": scale * rng.uniform(0.5, 2)},
            ),
            (ramp, lambda step: {}),
            (ramp, lambda step: {"step": step}),
            (ramp, lambda step: {"step": rng.choice([None, step])}),
            (Counting(), lambda step: {}),
            (Unrelated(), lambda step: {"phase": step / 7}),
        ]
    )


def random_weighter(library, rng, target):
    low, high = rng.choice([(0, 1), (rng.uniform(0, 0.4), rng.uniform(0.6, 1))])
    options = {
        "kp": rng.choice([1, 1, 1, -1]) * 10 ** rng.uniform(-4, -1),
        "kd": 10 ** rng.uniform(-4, -1),
        "initial_balance": rng.uniform(0.4, 0.6),
        "len_errors": rng.randint(0, 10),
        "min_alpha": low,
        "max_alpha": high,
        "arithmetic_error": rng.random() < 0.5,
        "error_max": rng.choice([None, 10 ** rng.uniform(-1, 1)]),
        "derivative_max": rng.choice([None, 0, 10 ** rng.uniform(-2, 0)]),
        "update_max": rng.choice([None, 0, 10 ** rng.uniform(-3, -1)]),
    }
    weighter_type = getattr(library, rng.choice(["PDLossWeighter"] * 2 + ["PLossWeighter"]))
    accepted = inspect.signature(weighter_type).parameters
    chosen = {key: x for key, x in options.items() if key in accepted and rng.random() < 0.8}
    return weighter_type(target, **chosen)


def random_program(library, seed):
    """Return every number that a closed loop gets from the weighter."""
    rng = random.Random(seed)
    scale = 10 ** rng.uniform(-2, 2)
    target, keywords = random_target(library, rng, scale)
    weighter = random_weighter(library, rng, target)
    wrap = rng.choice([float, float, torch.tensor])
    trace, alpha = [], 0.5
    for step in range(100):
        # Rounding keeps a last-digit difference from being amplified by an unstable loop.
        measured = scale * (2.2 - 2 * round(float(alpha), 4)) * rng.lognormvariate(0, 0.3)
        if rng.random() < 0.03:
            trace += weighter.get_error_and_deriv(wrap(measured), **keywords(step))
        if rng.random() < 0.02:
            setattr(weighter, rng.choice(["alpha", "kp", "kd", "update_max"]), rng.uniform(0, 0.1))
        alpha, info = weighter.get_balance_param(wrap(measured), **keywords(step))
        trace += [alpha, weighter.alpha, *info.values(), *weighter.errors]
        trace.append(weighter.get_combined_loss(measured, 1.0, alpha))
    return trace, list(info)


def test_600_random_programs_agree_at_every_step():
    for seed in range(600):
        trace, keys = random_program(sp, seed)
        expected, expected_keys = random_program(original, seed)
        assert keys == expected_keys
        assert max(abs(a - b) for a, b in zip(trace, expected, strict=True)) <= 1e-9, seed


@pytest.mark.parametrize("name", WEIGHTERS + TARGETS)
def test_arguments_defaults_and_attributes_are_the_same(name):
    def parameters(library):
        signature = inspect.signature(getattr(library, name))
        return [(p.name, p.default, p.kind) for p in signature.parameters.values()]

    expected = parameters(original)
    assert parameters(sp)[: len(expected)] == expected

    required = [3 for _, default, _ in expected if default is inspect.Parameter.empty]
    attributes = vars(getattr(original, name)(*required))
    ours = getattr(sp, name)(*required)
    if name.startswith("P"):
        assert ours.target.target == attributes.pop("target")
    assert {key: getattr(ours, key) for key in attributes} == attributes


@pytest.mark.parametrize("step", [None, 3, 99])
@pytest.mark.parametrize("change", [{"step": 0.5}, {"num_steps": 2}, {"initial": 7}, {"target": 7}])
def test_a_changed_trajectory_behaves_the_same(change, step):
    def values(library):
        target = library.LinearTrajectoryTarget(1.0, 2.0, 5)
        vars(target).update(change)
        return [target.get_target(step=step) for _ in range(8)]

    assert values(sp) == pytest.approx(values(original), abs=1e-12)


@pytest.mark.parametrize(("measured", "target"), [(0, 0), (1, 1), (-0.005, 1), (1, -1e-17), (0, 1)])
def test_geometric_error_is_the_same_at_ties_and_just_below_zero(measured, target):
    def result(library):
        return library.PLossWeighter(library.ConstantTarget(target)).get_balance_param(measured)

    assert result(sp) == result(original)


def test_a_subclass_can_replace_the_error():
    def result(library):
        class Worst(library.PDLossWeighter):
            def get_error_and_deriv(self, measured_output):
                return super().get_error_and_deriv(max(measured_output))

        return Worst(library.ConstantTarget(1.0)).get_balance_param([0.5, 3.0])

    assert result(sp) == result(original)


def test_the_fixed_weighter_and_the_combined_gradient_are_the_same():
    def result(library):
        weighter = library.FixedLossWeighter(0.7)
        x = torch.tensor(2.0, requires_grad=True)
        alpha, info = weighter.get_balance_param(measured_output=x, target_reference_values=1.0)
        weighter.get_combined_loss(x**2, -x, alpha).backward()
        return alpha, info, x.grad.item()

    assert result(sp) == result(original)

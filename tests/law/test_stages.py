"""Each stage of the law by itself, against values worked out by hand."""

import math

import numpy as np
import pytest

from setpoint.objective.law import Constants, Observation
from setpoint.objective.law._constants import LONGEST_SPIKE, RETUNE
from setpoint.objective.law._filter import Filter
from setpoint.objective.law._integrator import Integrator
from setpoint.objective.law._limit import Limit
from setpoint.objective.law._main_loss import MainLoss
from setpoint.objective.law._observer import Observer
from setpoint.objective.law._pace import Pace
from setpoint.objective.law._schedule import Schedule
from setpoint.objective.law._signals import Period
from setpoint.objective.law._yardstick import NO_GRADIENT, STANDSTILL, Yardstick

C = Constants()
YES, NO = np.array([True]), np.array([False])


def one(number):
    return np.array([float(number)])


@pytest.fixture(autouse=True)
def _nan_means_unmeasured():
    with np.errstate(all="ignore"):
        yield


def observed(values, losses):
    """What the observer makes of each step, when one value in five is measured."""
    stage, shown = Observer.fresh(1), np.where(np.arange(len(values)) % 5, math.nan, values)
    return np.concatenate(
        [stage.update(one(x), one(y), C) for x, y in zip(shown, losses, strict=True)]
    )


def test_observer_fills_in_a_value_that_is_linear_in_the_loss():
    losses = np.random.default_rng(0).random(100)
    assert observed(3 * losses - 7, losses)[20:] == pytest.approx(3 * losses[20:] - 7)


@pytest.mark.parametrize("slope", [0, -1], ids=["unrelated", "opposed"])
def test_observer_makes_no_prediction_from_a_loss_that_is_no_guide(slope):
    losses, noise = np.random.default_rng(0).random((2, 1000))
    assert np.isfinite(observed(slope * losses + noise / 10, losses)).sum() == 200


def filtered(gaps, target=1.0):
    """The filter after `gaps`, and its level after each."""
    stage, levels = Filter.filled(1), []
    for step, gap in enumerate(gaps):
        stage.update(one(gap), stage.gains(C))
        levels.append(stage.level.item())
        if step % RETUNE == 0:
            stage.retune(one(gap), one(target), C)
    return stage, np.array(levels)


def test_filter_follows_a_ramp_without_lag():
    gaps = 2 - np.arange(300) / 200
    assert filtered(gaps)[1][100:] == pytest.approx(gaps[100:], abs=1e-6)


def test_filter_finds_the_noise_and_removes_most_of_it():
    stage, levels = filtered(np.random.default_rng(0).normal(0, 0.1, 2000))
    assert stage.noise.item() == pytest.approx(0.1, rel=0.35)
    assert levels[1000:].std() < 0.06


def test_filter_keeps_the_mean_of_rare_large_values():
    gaps = 50.0 * (np.random.default_rng(0).random(20_000) < 0.02) - 1
    assert filtered(gaps)[1][2000:].mean() == pytest.approx(gaps[2000:].mean(), abs=0.02)


def test_filter_drops_a_spike_but_follows_a_lasting_jump():
    calm = [0.0] * 200
    _, spiked = filtered(calm + [1000.0] * LONGEST_SPIKE + calm)
    assert abs(spiked).max() < 0.5 and abs(spiked[-150:]).max() < 0.01
    assert filtered(calm + [1000.0] * 300)[1][-1] == pytest.approx(1000, rel=0.05)


@pytest.mark.parametrize(("target", "scale"), [(2.0, 2.0), (-2.0, 2.0), (0.0, 3.0), (1e3, 40.0)])
def test_scale_is_the_target_unless_that_is_0_or_mostly_an_offset(target, scale):
    assert filtered([3.0] * 50, target)[0].scale.item() == pytest.approx(scale)


def paced(errors):
    """The pace after `errors`, and the integrator's move at each."""
    stage, moves = Pace.filled(1, time_scale=C.first_time_scale, density=1.0), []
    stage.baseline = one(errors[0])
    for step, error in enumerate(map(one, errors), 1):
        gains = stage.gains(one(0), one(0), YES, C)
        moves.append(stage.update(error, one(0), gains, C)[0].item())
        if step % RETUNE == 0:
            stage.retune(Period(one(RETUNE), error, *[one(1)] * 4), YES, gains, C)
    return stage, moves


def test_pace_quickens_while_a_goal_is_missed_and_slows_while_it_is_held():
    assert paced([1.0] * 300)[0].time_scale.item() < C.first_time_scale
    held = paced([0.0] * 500)[0].time_scale.item()
    assert held == pytest.approx(C.first_time_scale + 500 * C.growth)


def test_pace_brakes_before_a_closing_error_arrives():
    _, moves = paced(np.linspace(1, 0.01, 60))
    assert moves[5] > 0 > moves[-1]


@pytest.mark.parametrize("period", [40, 200])
def test_pace_learns_the_period_of_a_swing_and_widens_its_band(period):
    stage, _ = paced(0.5 * np.sin(2 * math.pi * np.arange(3000) / period))
    assert stage.half_period.item() == pytest.approx(period / 2, rel=0.1)
    assert stage.has_crossed() and stage.gains(one(0), one(0), YES, C).band > 0.5


def test_integrator_does_not_wind_up_at_its_bound():
    stage = Integrator.filled(1, unit=0.5)
    bounds = stage.bounds(one(0), one(2))
    for _ in range(1000):
        stage.update(one(0.1), one(0), bounds)
    assert stage.weight == pytest.approx(2)
    stage.update(one(-0.1), one(0), bounds)
    assert stage.weight == pytest.approx(0.5 * math.sinh(math.asinh(4) - 0.1))


def test_integrator_keeps_its_weight_in_a_new_unit():
    stage = Integrator.filled(1, unit=0.5, position=-2.0)
    stage.rebase(stage.integral(), one(30))
    assert stage.integral() == pytest.approx(0.5 * math.sinh(-2))


def descent(losses):
    stage = MainLoss.fresh(1)
    for step in range(0, len(losses), RETUNE):
        stage.update(losses[step], one(step), step, C)
    return stage.descent().item()


@pytest.mark.parametrize("steps", [500, 5000])
def test_steady_fall_of_the_main_loss_is_the_same_descent_at_any_age(steps):
    # On a ramp, a mean whose memory is a share s of the run stands at 1 / (1 + s) of its input.
    recent = 1 / (1 + C.recent_share)
    expected = recent - recent / (1 + C.earlier_share)
    assert descent(7 - 1e-3 * np.arange(steps)) == pytest.approx(expected, rel=0.03)


def test_main_loss_that_has_settled_or_only_recovers_is_not_descending():
    steps = np.arange(2000.0)
    assert descent(np.exp(-steps / 30)) < 0.001
    assert descent(np.minimum(steps, 2000 - steps)) == 0
    assert descent(np.full(100, math.nan)) == 0


def measured(*gradients, value=2.0, weight=0.1, is_missed=NO):
    """The yardstick after each of (term norm, main norm, checksum), under `AtMost(1)`."""
    stage = Yardstick.filled(1, parameter_sum=math.nan)
    for found in gradients:
        seen = Observation(one(value), one(1), one(value), 0.0, *map(one, found))
        stage.read_gradients(seen, one(weight), one(value - 1), one(1), is_missed)
    return stage


def test_yardstick_is_the_geometric_mean_of_the_last_ratios():
    assert measured((2, 8, 0)).ratio == pytest.approx(4)
    assert measured((2, 8, 0), (2, 2, 1)).ratio == pytest.approx(2)


def test_yardstick_expects_a_small_term_to_steepen_unless_it_must_be_pulled_up():
    assert measured((2, 8, 0), value=0.25).ratio == pytest.approx(2)
    assert measured((2, 8, 0), value=0.25, is_missed=YES).ratio == pytest.approx(4)


def test_yardstick_is_raised_only_a_little_by_a_wild_batch():
    assert measured((2, 8, 0), (2, 8e6, 1)).ratio == pytest.approx(12)


def test_yardstick_ignores_the_gradient_of_a_term_that_is_still_at_0():
    assert measured((1e-8, 1, 0), value=1e-9, weight=0.0).evidence == 0


@pytest.mark.parametrize(
    ("second", "obstacle"),
    [((2, 8, 1), 0), ((2, 8, 0), STANDSTILL), ((0, 8, 1), NO_GRADIENT), ((2, 0.2, 0), 0)],
    ids=["moving", "still", "detached", "converged"],
)
def test_yardstick_names_an_obstacle(second, obstacle):
    assert measured((2, 8, 0), second).obstacle == obstacle


def allowance_after(steps, closing=0.0, obstacle=0.0, span=2.0):
    """Of a goal that is at its limit, with an error of 1 that closes by `closing` in a step."""
    limit, term = Limit.filled(1, allowance=1.0), Filter.filled(1, level=1.0, scale=1.0, noise=0.1)
    term.span = one(span)
    pace = Pace.filled(1, time_scale=20.0, density=1.0, baseline=1 + closing * C.baseline_lag * 20)
    yardstick = Yardstick.filled(1, ratio=1.0, evidence=1.0, obstacle=obstacle)
    period = Period(one(RETUNE), *[one(1)] * 5)
    for _ in range(steps // RETUNE):
        limit.follow_progress(period, term, pace, C)
        limit.give_way(period, YES, term, pace, yardstick, one(1), C)
    return limit.allowance.item()


def test_limit_gives_way_only_to_a_stalled_goal_on_a_moving_model():
    assert allowance_after(100) == pytest.approx(math.exp(100 * C.give), rel=0.05)
    assert allowance_after(10_000) == C.most_allowance
    assert allowance_after(1000, closing=0.02) < 1.1
    assert allowance_after(1000, span=1.0) == pytest.approx(C.unproven, rel=0.1)
    assert allowance_after(1000, obstacle=STANDSTILL) <= max(1, C.least_allowance)


def test_limit_backs_off_only_a_weight_that_was_long_at_it():
    limit = Limit.filled(2, ceiling=math.inf, high=9.0)
    limit.at_limit = np.array([200.0, 5.0])
    limit.back_off(np.array([True, True]), np.array([9.0, 9.0]))
    assert limit.high.tolist() == [3, 9]


def test_schedule_asks_about_a_logarithmic_number_of_times():
    def asked(steps):
        stage = Schedule.filled(1)
        return sum(stage.ask(step, one(1), YES, one(0), NO).item() for step in range(5, steps, 5))

    assert asked(1000) <= 12 and asked(64_000) <= asked(1000) + 12


def test_schedule_asks_again_when_the_weight_has_grown_but_not_for_a_slack_bound():
    stage = Schedule.filled(1, asked_at=1000.0, asked_weight=1.0)
    assert not stage.ask(1005, one(2), YES, one(0), NO)
    assert stage.ask(1010, one(4), YES, one(0), NO)
    assert not stage.ask(10**6, one(4), NO, one(0), NO)

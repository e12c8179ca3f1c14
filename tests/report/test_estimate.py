"""The estimate of a term's mean, on 100 seeded runs of each kind of measurement."""

import numpy as np
import pytest

from setpoint.objective.report._estimate import estimate
from setpoint.objective.report._history import RECENT, History, block_length

RUNS = 100
LENGTHS = [100, 301, 1000, 3050, 17_000]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def estimated(values):
    """The estimate after `values`, of shape (steps, runs), have passed through a history."""
    history = History(values.shape[1])
    for row in values[:-1]:
        history.append(row, 0.0, 0.0)
    with np.errstate(all="ignore"):
        return estimate(history.series(np.stack([values[-1]] * 3))[0])


def assert_as_good_as_a_mean(values, standard_error):
    """Nine runs in ten are near 1, as a plain mean over a quarter of the run is, and know it."""
    mean, uncertainty = estimated(values)
    assert np.quantile(abs(mean - 1), 0.9) < 1.65 * standard_error * 2
    assert np.mean(abs(mean - 1) < 3 * uncertainty) >= 0.9


def clock(steps):
    return np.arange(steps)[:, None]


@pytest.mark.parametrize("steps", LENGTHS)
@pytest.mark.parametrize("noise", [0.01, 0.3, 3.0])
def test_independent_noise(rng, steps, noise):
    assert_as_good_as_a_mean(rng.normal(1, noise, (steps, RUNS)), noise / np.sqrt(steps))


@pytest.mark.parametrize("steps", LENGTHS)
@pytest.mark.parametrize("noise", [0.0, 0.05])
def test_term_that_restarts_with_each_rollout(rng, steps, noise):
    period = np.geomspace(2, min(steps / 10, 600), RUNS).astype(int)
    period[:5] = np.minimum([8, 16, 32, 64, 128], period[-1])  # whole numbers of them fill a block
    ramps = (clock(steps) + rng.integers(1000, size=RUNS)) % period / ((period - 1) / 2)
    mean, _ = estimated(ramps + noise * rng.normal(size=ramps.shape))
    # A long period that nearly equals a block shows at neither of the history's resolutions.
    hidden = (period > RECENT) & (abs(period / block_length(steps) - 1) < 0.15)
    assert abs(mean - 1)[~hidden].max() < 0.07


@pytest.mark.parametrize(
    ("steps", "hold"), [(100, 2), (500, 10), (1000, 16), (3050, 5), (3050, 64), (17_000, 300)]
)
def test_measurement_that_is_held(rng, steps, hold):
    draws = rng.normal(1, 0.3, (steps, RUNS))
    held = np.take_along_axis(draws, (clock(steps) + rng.integers(hold, size=RUNS)) // hold, 0)
    assert_as_good_as_a_mean(held, 0.3 / np.sqrt(steps / hold))


@pytest.mark.parametrize(("steps", "every"), [(700, 7), (4000, 100), (10_000, 100), (20_000, 500)])
@pytest.mark.parametrize("regular", [True, False])
def test_measurement_that_is_rare(rng, steps, every, regular):
    turn = clock(steps) + rng.integers(every, size=RUNS if regular else (steps, RUNS))
    values = np.where(turn % every, np.nan, rng.normal(1, 0.3, (steps, RUNS)))
    assert_as_good_as_a_mean(values, 0.3 / np.sqrt(steps / every))


@pytest.mark.parametrize(("steps", "one_in"), [(100, 4), (301, 10), (3050, 50), (17_000, 200)])
def test_term_that_is_0_in_most_batches(rng, steps, one_in):
    values = one_in * (rng.random((steps, RUNS)) < 1 / one_in)
    assert_as_good_as_a_mean(1.0 * values, np.sqrt((one_in - 1) / steps))


@pytest.mark.parametrize("steps", LENGTHS)
def test_log_normal_noise(rng, steps):
    values = rng.lognormal(-(1.3**2) / 2, 1.3, (steps, RUNS))
    assert_as_good_as_a_mean(values, np.sqrt(np.expm1(1.3**2) / steps))


@pytest.mark.parametrize("steps", LENGTHS)
@pytest.mark.parametrize("noise", [0.0, 0.1])
@pytest.mark.parametrize("batches", [1, 8])
def test_wild_batches_that_are_over_leave_no_mark(rng, steps, noise, batches):
    since = steps - np.geomspace(2, steps - batches, RUNS).astype(int) - clock(steps)
    wild = (since >= 0) & (since < batches)
    mean, _ = estimated(rng.normal(1, noise, wild.shape) + 1000 * wild)
    assert abs(mean - 1).max() <= noise


@pytest.mark.parametrize("steps", LENGTHS)
@pytest.mark.parametrize("noise", [0.0, 0.02])
def test_sudden_change_shows_however_long_ago_it_came(rng, steps, noise):
    changed = clock(steps) >= steps - np.geomspace(2, steps / 2, RUNS).astype(int)
    mean, _ = estimated(rng.normal(0.5, noise, changed.shape) + 0.5 * changed)
    assert abs(mean - 1).max() <= 4 * noise


@pytest.mark.parametrize("steps", LENGTHS)
@pytest.mark.parametrize("noise", [0.0, 0.05, 0.3])
def test_term_that_is_still_falling_lags_by_no_more_than_is_admitted(rng, steps, noise):
    curve = 3 * np.exp(-clock(steps) / steps / np.linspace(0.05, 1, RUNS))
    mean, uncertainty = estimated(curve + noise * rng.normal(size=curve.shape))
    assert abs(mean - curve[-1]).max() <= 3 * noise
    assert np.mean(abs(mean - curve[-1]) <= 3 * uncertainty) >= 0.9


@pytest.mark.parametrize("steps", LENGTHS[2:])
@pytest.mark.parametrize("before", [0.6, 1.0])
def test_transient_that_has_passed_leaves_no_mark(rng, steps, before):
    time = (clock(steps) / steps - np.linspace(0.3, 0.8, RUNS)) * 30
    curve = np.where(time < 0, before, 1 + 2 * np.exp(-((time - 1) ** 2)))
    mean, uncertainty = estimated(curve + 0.12 * rng.normal(size=curve.shape))
    assert np.mean(abs(mean - 1) < 0.04) >= 0.98 and (abs(mean - 1) < 0.04 + uncertainty).all()


def test_units_and_an_offset_carry_through(rng):
    values = rng.lognormal(size=(700, RUNS))
    plain, moved = estimated(values), estimated(1000 - 8 * values)
    np.testing.assert_allclose(moved.mean, 1000 - 8 * plain.mean)
    np.testing.assert_allclose(moved.uncertainty, 8 * plain.uncertainty)

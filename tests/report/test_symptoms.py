"""Waves and stalls are told from noise, on 100 seeded runs of each kind."""

import numpy as np
import pytest

from setpoint.objective.report._history import History, block_length
from setpoint.objective.report._symptoms import has_stalled, swing

RUNS = 100


@pytest.fixture
def rng():
    with np.errstate(all="ignore"):
        yield np.random.default_rng(0)


def recorded(gaps, weights=1.0):
    """The series of `gaps` and of `weights`, each of shape (steps, runs)."""
    rows = np.stack(np.broadcast_arrays(gaps, weights, 0.0), axis=1)
    history = History(gaps.shape[1])
    for row in rows[:-1]:
        history.append(*row)
    return history.series(rows[-1])[:2]


def stalled(gaps, steps_at_limit, weights=1.0, before=False):
    block, steps = block_length(len(gaps) - 1), np.full(RUNS, steps_at_limit)
    return has_stalled(*recorded(gaps, weights), block, steps, np.full(RUNS, before))


def clock(steps):
    return np.arange(steps)[:, None]


@pytest.mark.parametrize("steps", [200, 1000, 3000])
@pytest.mark.parametrize("noise", [0.0, 0.05])
def test_wave_of_any_period_has_its_size(rng, steps, noise):
    period = np.geomspace(2, steps / 8, RUNS)
    wave = np.cos(2 * np.pi * clock(steps) / period) + noise * rng.normal(size=(steps, RUNS))
    sizes = swing(recorded(wave)[0])
    assert np.mean((sizes > 0.4) & (sizes < 1.1)) >= 0.95


@pytest.mark.parametrize("steps", [100, 1000, 3000])
@pytest.mark.parametrize("kind", ["independent", "skewed", "held", "restarting", "correlated"])
def test_noise_is_no_wave(rng, steps, kind):
    noise, span = rng.normal(size=(steps, RUNS)), np.geomspace(5, steps / 10, RUNS).astype(int)
    if kind == "skewed":
        noise = np.exp(noise) - np.exp(0.5)
    elif kind == "held":
        noise = np.take_along_axis(noise, clock(steps) // span, 0)
    elif kind == "restarting":
        noise = clock(steps) % span / (span - 1) - 0.5 + 0.02 * noise
    elif kind == "correlated":
        for step in range(1, steps):
            noise[step] += (1 - 1 / span) * noise[step - 1]
    assert np.mean(swing(recorded(noise)[0]) > 0) <= 0.02


@pytest.mark.parametrize("noise", [0.0, 0.1, 0.5])
@pytest.mark.parametrize("steps", [200, 600])
def test_gap_that_is_closing_has_not_stalled_whatever_came_before_the_limit(rng, noise, steps):
    since = clock(2000 + steps) - 2000
    gaps = np.where(since < 0, -0.5, 1 - since / np.linspace(700, 2000, RUNS))
    assert stalled(gaps + noise * rng.normal(size=gaps.shape), steps).mean() <= 0.02


@pytest.mark.parametrize(("noise", "steps"), [(0.0, 300), (0.1, 800), (1.0, 4000)])
def test_gap_that_has_levelled_off_has_stalled(rng, noise, steps):
    gaps = 1 + 3 * np.exp(-clock(steps) / 15) + noise * rng.normal(size=(steps, RUNS))
    assert stalled(gaps, steps).mean() >= 0.9 and stalled(-gaps, steps).mean() >= 0.9


def test_gap_that_had_stalled_needs_sure_progress_to_be_on_its_way_again(rng):
    wandering = 1 + 0.3 * np.sin(clock(600) / 25 + rng.uniform(0, 7, RUNS))
    assert stalled(wandering, 600).mean() < 0.5 < 0.9 < stalled(wandering, 600, before=True).mean()
    closing = 1 - clock(600) / 1000 + 0.05 * rng.normal(size=(600, RUNS))
    assert not stalled(closing, 600, before=True).any()


def test_limit_that_is_giving_way_is_no_stall(rng):
    assert not stalled(np.ones((600, RUNS)), 600, weights=1e-6 * 1.002 ** clock(600)).any()


def test_gap_that_keeps_bursting_has_stalled_in_the_end(rng):
    gaps = 0.5 + 300 * (rng.random((2500, RUNS)) < 0.004)
    assert stalled(gaps, 2200).mean() >= 0.9

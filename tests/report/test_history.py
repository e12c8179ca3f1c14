"""The history keeps exact block means and the last steps, whatever interrupts it."""

import itertools
import sys

import numpy as np
import pytest

from setpoint.objective.report._history import BLOCKS, RECENT, History


def random_rows(steps):
    rng = np.random.default_rng(steps)
    return np.where(rng.random((steps, 3, 2)) < 0.3, np.nan, rng.normal(size=(steps, 3, 2)))


def filled(rows, history=None):
    history = history or History(2)
    for row in rows:
        history.append(*row)
    return history


@pytest.mark.parametrize(
    ("steps", "length"),
    [(1, 1), (128, 1), (256, 1), (257, 2), (1000, 4), (1025, 8), (33_000, 256)],
)
def test_blocks_hold_the_sums_and_counts_of_their_steps(steps, length):
    rows = random_rows(steps)
    history = filled(rows)
    blocks = [rows[i * length : (i + 1) * length] for i in range(BLOCKS)]
    np.testing.assert_allclose(history.tally[0], [np.nansum(x, 0) for x in blocks], atol=1e-12)
    np.testing.assert_array_equal(history.tally[1], [np.isfinite(x).sum(0) for x in blocks])
    np.testing.assert_array_equal(history.latest[-steps:], rows[-RECENT:])


@pytest.mark.parametrize("at", [0, 5, 128, 256, 257, 1021, 2100])
def test_resumed_history_equals_an_unbroken_one(at):
    rows = random_rows(2200)
    saved, resumed = filled(rows[:at]), History(2)
    resumed.restore(saved.steps, saved.tally, saved.latest)
    resumed, unbroken = filled(rows[at:], resumed), filled(rows)
    np.testing.assert_array_equal(resumed.tally, unbroken.tally)
    np.testing.assert_array_equal(resumed.latest, unbroken.latest)


def append_interrupted(history, row, line):
    """Press Ctrl-C before the history's `line`-th line. Returns whether it ran that many."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename.endswith("_history.py"):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with np.errstate():
            history.append(*row)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("at", [127, 128, 256, 384])
def test_ctrl_c_on_any_line_leaves_it_whole(at):
    rows = random_rows(600)
    expected = filled(rows).tally
    for line in itertools.count():
        history = filled(rows[:at])
        if not append_interrupted(history, rows[at], line):
            break
        np.testing.assert_array_equal(filled(rows[at:], history).tally, expected)
    assert line > 3

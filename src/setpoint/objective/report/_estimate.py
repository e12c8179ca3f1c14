"""Where each term's mean is now, and how sure that is, by the method of batch means.

A stretch of measurements is cut into equal parts. The scatter of the parts' means gives the
uncertainty of their mean, whether the noise is independent, held, periodic or skewed.
"""

from typing import NamedTuple

import numpy as np

from setpoint.objective.report._history import Array, Mask, Series

PARTS = 8
WINDOWS = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128)  # the lengths of stretch that are tried
WILD = 5.0  # times the largest departure at any other time
MEDIAN_OF = 32  # last points, for the level that a spike departs from
SURE = 3.0  # standard deviations


class Estimate(NamedTuple):
    mean: Array
    uncertainty: Array  # its standard error


def estimate(series: Series) -> Estimate:
    """The mean of the longest steady stretch that ends now, or else the last measurement."""
    steps, blocks, count = settled(series)
    last = np.where(np.isnan(steps[-1]), blocks[-1], steps[-1])
    short, length, _ = _longest_steady(steps)
    short = np.where(length > 0, short, [last, np.nan_to_num(abs(last - steps[-2]))])
    long, length_in_blocks, spread = _longest_steady(blocks)
    per_block = count / np.isfinite(series.blocks).sum(0).clip(1)

    # The blocks are slow to show a change, so the last steps can overrule them.
    recent, measured = np.nan_to_num(steps - long[0]), np.isfinite(steps).sum(0)
    usual = (SURE + 1) * spread * np.sqrt(np.fmax(per_block / measured, 1))
    change = abs(short[0] - long[0])
    moved = abs(recent.sum(0) / measured) > usual + change / PARTS
    moved &= change > usual + SURE * short[1]
    moved |= _has_departed(recent, spread, per_block)
    return Estimate(*np.where((length_in_blocks * per_block > length) & ~moved, long, short))


def settled(series: Series) -> Series:
    """The measurements alone, without the run's first quarter or a lone wild episode."""
    steps = _closed_up(series.steps, series.measured)
    blocks = _closed_up(series.blocks, np.isfinite(series.blocks).sum(0))
    rounding = 1e-9 * np.fmax.reduce(abs(steps))  # equal blocks may be summed in another order
    blocks = np.where(abs(blocks - blocks[-1]) < rounding, blocks[-1], blocks)
    return Series(_without_spike(steps), _without_spike(blocks), series.measured)


def trend(parts: Array) -> Estimate:
    """The slope of the line through `PARTS` means, as its rise from their middle to their end."""
    time = (np.arange(PARTS)[:, None] + 0.5) / (PARTS / 2) - 1
    rise = (time * parts).sum(0) / np.square(time).sum()
    scatter = (parts - time * rise).var(0, ddof=2)
    return Estimate(rise, np.sqrt(scatter / np.square(time).sum()))


def _longest_steady(points: Array) -> tuple[Array, Array, Array]:
    """Its mean and uncertainty, its length (0 if there is none), and its points' spread."""
    found = np.zeros((4, points.shape[1]))
    for length in reversed([length for length in WINDOWS if length <= len(points)]):
        (todo,) = np.nonzero((found[2] == 0) & np.isfinite(points[-length]))
        if not len(todo):
            continue
        stretch = (
            points[-length:].take(todo, 1) - points[-1, todo]
        )  # so that a constant stays exact
        parts = _batch_means(stretch)
        mean, spread = parts.mean(0), stretch.std(0)
        steady = np.isfinite(spread) & ~_drifts(parts, spread, length)
        steady[steady] = ~_has_departed((stretch - mean).compress(steady, 1))
        error = np.sqrt(parts.var(0) / (PARTS - 1) + trend(parts).mean ** 2)  # scatter and lag
        result = np.broadcast_arrays(mean + points[-1, todo], error, length, spread)
        found[:, todo] = np.where(steady, result, 0.0)
    return found[:2], found[2], found[3]


def _drifts(parts: Array, spread: Array, length: int) -> Mask:
    """Whether the `parts` of `length` points, with that `spread`, show a slope, curve or bump."""
    variance, rise = parts.var(0), trend(parts)
    slope = abs(rise.mean) > 2 * rise.uncertainty
    # Von Neumann's ratio is near 2 for independent parts, and 1.31 if an end part stands out.
    moves = np.square(np.diff(parts, axis=0))
    curve = moves.mean(0) < 1.35 * variance
    bump = np.median(moves, axis=0) < 0.25 * variance  # level, but for one episode
    bump |= parts[-3:].var(0) < 0.03 * variance  # level since an episode
    # Far less than chance is a period beating with the parts, and about as much is skewed noise.
    share, chance = variance / spread**2, PARTS / length
    return ((slope | curve) & (share > chance / 2)) | (bump & (share > min(2 * chance, 0.6)))


def _batch_means(points: Array, parts: int = PARTS) -> Array:
    return points.reshape(parts, len(points) // parts, points.shape[1]).mean(1)


def _has_departed(deviations: Array, spread: Array | float = 0, span: Array | float = 1) -> Mask:
    """Whether, at some resolution, the last two means lie well beyond all that came before.

    `spread` is what is known from elsewhere of how the means of `span` points vary.
    """
    departed = np.zeros(deviations.shape[1], bool)
    while len(deviations) >= 8:
        earlier, (first, second) = deviations[:-4], deviations[-2:]
        variance = np.fmax(np.square(earlier).mean(0), np.square(spread) * np.fmax(span, 1))
        usual = np.maximum(abs(earlier).max(0), SURE * np.sqrt(variance))
        departed |= (np.minimum(abs(first), abs(second)) > usual) & (first * second > 0)
        deviations = _batch_means(deviations[len(deviations) % 2 :], len(deviations) // 2)
        span = span / 2
    return departed


def _closed_up(points: Array, count: Array) -> Array:
    """The last three quarters of `count` measurements, moved up to the end."""
    size = min(max(len(points), MEDIAN_OF), WINDOWS[-1])
    points = np.concatenate([np.full((size, points.shape[1]), np.nan), points])
    known = np.isfinite(points)
    holed = (known[:-1] > known[1:]).any(0)
    order = np.argsort(known[:, holed], axis=0, kind="stable")
    points[:, holed] = np.take_along_axis(points[:, holed], order, 0)
    age = np.arange(size)[::-1, None]
    return np.where(age < 0.75 * count, points[-size:], np.nan)


def _without_spike(points: Array) -> Array:
    """Put the recent median in place of a lone wild episode. If it goes on, drop what preceded."""
    measured = np.isfinite(points).sum(0)
    middle = (np.minimum(measured, MEDIAN_OF) - [[1], [0]]) // 2
    median = np.take_along_axis(np.sort(points[-MEDIAN_OF:], 0), middle, 0).mean(0)
    size = np.nan_to_num(abs(points - median))
    time = np.arange(len(points))[:, None]
    usual = (size * (abs(time - size.argmax(0)) > measured // PARTS)).max(0)
    wild = (size > usual) & (size.max(0) > WILD * usual) & (measured >= PARTS)
    goes_on = wild[-1] & wild[-2]
    return np.select([goes_on & (time < wild.argmax(0)), wild & ~goes_on], [np.nan, median], points)

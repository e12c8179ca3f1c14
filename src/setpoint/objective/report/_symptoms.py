"""What the course of a gap, a term's value minus its target, shows. Each works on all terms."""

import numpy as np

from setpoint.objective.report._estimate import PARTS, SURE, settled, trend
from setpoint.objective.report._history import Array, Mask, Series

TOLERANCE = 0.05  # of the target
TOLERANCE_AT_ZERO = 0.01  # of the term's largest size
WILD_STEPS = 16  # an excursion this short may be a few bad batches
LONG_RUN = 20_000  # a gap that is sure to close within so many steps is on its way
LONG_AT_LIMIT = 500  # steps, over which a pace is well known
SHORT_RUN = 2000  # for this long, so is one whose noise could hide that it closes within these


def tolerance(target: Array, gap: Series, block_length: int) -> Array:
    """How far from its target a term may be, and count as met."""
    sizes = np.nan_to_num(abs(np.concatenate([gap.blocks, gap.steps[-1:]])))
    sizes = -np.sort(-sizes, axis=0)
    lasting = sizes[min(WILD_STEPS // block_length + 2, len(sizes) // 2)]
    largest = np.minimum(sizes[0], 20 * lasting)
    return np.where(target == 0, TOLERANCE_AT_ZERO * largest, TOLERANCE * abs(target))


def swing(gap: Series) -> Array:
    """The size of a lasting wave about the target, or 0. Noise and restarts are not waves."""
    steps, blocks, _ = settled(gap)
    return np.maximum(_wave(steps), _wave(blocks) * ~_jumps(blocks)) * ~_jumps(steps)


def has_stalled(
    gap: Series, weight: Series, block_length: int, steps: Array, had_stalled: Mask
) -> Mask:
    """Whether, in the later half of its `steps`, a gap has not narrowed nor its weight grown.

    A gap that `had_stalled` before gets no benefit of the doubt: between goals in conflict, gaps
    and weights wander.
    """
    stalled, blocks = np.zeros(len(steps), bool), np.minimum(steps / block_length, len(gap.blocks))
    judged = blocks >= PARTS
    span = np.maximum(blocks[judged] / 2, PARTS)
    parts = _last_parts(gap.blocks[:, judged], span)
    parts *= np.sign(parts[-1])
    widening, doubt = np.stack(trend(parts)) / (span * block_length / 2)  # in each step
    horizon = max(LONG_RUN, 5 * len(gap.blocks) * block_length)
    closes = parts[-1] + (widening + 2 * doubt) * horizon < 0
    sure = SURE * np.sqrt(1 + np.log(len(steps)))  # among many, chance makes some look stalled
    may_close = parts[-1] + (widening - sure * doubt) * SHORT_RUN < 0
    may_close &= steps[judged] < SHORT_RUN
    sizes = abs(_last_parts(weight.blocks[:, judged], span))
    growth = trend(sizes / sizes.mean(0))
    gives_way = growth.mean - 2 * growth.uncertainty > TOLERANCE
    gives_way |= sizes[-1] > 1.5 * sizes[-2]  # after a fall, which the trend still shows
    stalled[judged] = (
        (parts > 0).all(0) & ~closes & (had_stalled[judged] | ~(may_close | gives_way))
    )
    return stalled


def silence(values: Series, block_length: int, steps: int) -> Array:
    """The steps since each term was measured, if that is ten times its usual pause, and else 0."""
    ages = np.concatenate(
        [
            steps - block_length * np.arange(1, len(values.blocks) + 1),
            np.arange(len(values.steps))[::-1],
        ]
    )
    known = np.isfinite(np.concatenate([values.blocks, values.steps]))
    age = np.where(known, ages[:, None], steps).min(0)
    return age * (age > 10 * (steps - age) / values.measured + 10)


def futile_growth(gap: Series, weight: Series, steps_at_limit: Array) -> Array:
    """The factor by which the weight grew without changing the gap's pace, or 0."""
    gaps, sizes = gap.blocks, abs(weight.blocks)
    if len(gaps) < 2 * PARTS:
        return np.zeros(gaps.shape[1])
    pushing = np.logical_and.accumulate((gaps * weight.blocks > 0)[::-1])[::-1]
    peak, narrowing = np.where(pushing, sizes, 0).max(0), -np.gradient(abs(gaps), axis=0)

    def futile(low_share: float, high_share: float, leeway: float, unmoved: float) -> Array:
        high = np.logical_or.accumulate(pushing & (sizes > high_share * peak))
        low = pushing & ~high & (sizes < low_share * peak)
        pace_low, pace_high = _mean_where(narrowing, low), _mean_where(narrowing, high)
        is_same = (pace_low / leeway < pace_high) & (pace_high < leeway * pace_low)
        is_same |= abs(_mean_where(gaps, low) / _mean_where(gaps, high) - 1) < unmoved
        is_same &= (low.sum(0) >= 2) & (high.sum(0) >= 2 * PARTS)
        return np.where(is_same, peak / _mean_where(sizes, low), 0.0)

    # A limit may keep the weight from growing tenfold. Less growth needs a closer match of paces.
    tenfold = futile(0.1, 1 / 3, leeway=4, unmoved=TOLERANCE)
    twofold = futile(0.5, 0.75, leeway=1.5, unmoved=0) * (steps_at_limit >= LONG_AT_LIMIT)
    return np.where(tenfold > 0, tenfold, twofold)


def _wave(points: Array) -> Array:
    """A wave is the opposite of itself half a period later, and goes well to both sides."""
    measured = np.isfinite(points).sum(0)
    centred = np.nan_to_num(points - _mean_where(points, np.isfinite(points)))
    lags = np.arange(len(points))[:, None]
    covariance = np.fft.irfft(abs(np.fft.rfft(centred, 2 * len(points), 0)) ** 2, axis=0)
    covariance = covariance[: len(points)] / (measured - lags)
    repeats = ((covariance < -0.7 * covariance[0]) & (lags <= measured / 6)).any(0)
    lately = lags >= len(points) - measured / 2
    above, below = (_mean_where((side * points).clip(0) ** 2, lately) for side in (1, -1))
    return np.where(repeats & (measured >= 24), np.sqrt(2 * np.minimum(above, below)), 0.0)


def _jumps(points: Array) -> Mask:
    """Whether a few changes dwarf the rest. Their kurtosis is 1.5 for a wave, and 3 for noise."""
    squares = np.nan_to_num(np.diff(points, axis=0)) ** 2
    return np.isfinite(points).sum(0) * (squares**2).sum(0) > 5 * squares.sum(0) ** 2


def _last_parts(points: Array, length: Array) -> Array:
    """The means of `PARTS` equal parts of each term's last `length` points."""
    known = np.isfinite(points[::-1])
    totals = np.stack([np.where(known, points[::-1], 0.0), known]).cumsum(1)
    ends = np.rint(np.arange(1, PARTS + 1)[:, None] / PARTS * length).astype(int) - 1
    sums, counts = np.diff(np.take_along_axis(totals, ends[None], 1), axis=1, prepend=0)
    return (sums / counts)[::-1]


def _mean_where(points: Array, chosen: Mask) -> Array:
    return np.where(chosen, points, 0.0).sum(0) / chosen.sum(0)

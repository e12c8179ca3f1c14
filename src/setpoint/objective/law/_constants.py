"""The law's constants. docs/control-law.md has the equations that they stand in.

None has a unit other than steps. `python -m benchmarks.simulator fit` fits them, and `ablate`
shows what each mechanism is worth.
"""

import math
from dataclasses import dataclass, replace

TINY = 1e-150  # keeps 0 / 0 out, and its square is still a float64
NEGLIGIBLE = 1e-4  # of a target: a value this near 0 says nothing of the gradient at the target
ROUNDING = 1e-6  # what float32 leaves of a loss that should be 0
LEAST_SHARED_ALLOWANCE = 2.0  # however many goals there are, each may outweigh the main loss


@dataclass(frozen=True)
class Constants:
    """Those of an `Objective`. "Noise" is a term's noise over its size, and "T" its time scale."""

    # The filter.
    lag: float = 15.0  # it averages over lag × noise steps, so a clean term is not delayed
    memory: float = 50.0  # measurements behind a slow mean; the lag is at most count / memory
    noise_memory: float = 200.0  # it must span several rare values, or they bias the filter
    first_noise: float = 0.3  # assumed at first, since one value cannot show its noise
    outlier: float = 0.3  # a surprise above outlier + outlier_noise × noise is clipped,
    outlier_noise: float = 30.0  # which is wide enough to keep the mean of skewed noise
    longest_spike: float = 12.0  # outliers for more steps than this are a real change
    span_scale: float = 10.0  # a target above this many widest gaps is mostly an offset

    # The pace.
    quickest: float = 20.0  # the least T: a model needs about this long to answer a weight
    slowest: float = 2000.0  # the largest T, so that a long run can still follow a change
    growth: float = 0.57  # T grows by this in a step, which averages noise out as 1 / steps
    shrinkage: float = 0.3  # T - quickest falls by up to this share in a step of a lasting miss
    persistent: float = 20.0  # a miss of this many bands counts as half lasting
    delay: float = 2.0  # T counts as longer by this × the steps between two measurements
    band: float = 0.00022  # errors below band × T move the weight in proportion, and not at full
    swing_band: float = 7.4  # the band widens by this × the error's swing, which ends ringing
    swing_memory: float = 2.1  # in T: about one period of such a swing
    baseline_lag: float = 0.155  # in T: how far back the error's trend is taken
    horizon: float = 2.45  # urgency = 1 + horizon × the error's relative trend, against windup
    brake: float = 0.25  # urgency >= -brake: a gap that closes fast takes a little weight back
    haste: float = 1.7  # urgency <= haste, which bounds the weight's rate at haste / T
    proportional: float = 0.76  # the most e-folds that the error adds at once, which damps
    noise_damping: float = 12.0  # that part fades with this × noise, to keep noise out of weights
    settled: float = 130.0  # and with (T / settled)², or a model with momentum would keep ringing
    unit: float = 0.32  # below this × the ratio, a weight moves linearly and so can reach 0

    # The limit. An allowance is a number of gradient ratios.
    first_batch: float = 2.0  # a missed bound's allowance in the first batch, which it must win
    first_allowance: float = 0.5  # its weight after that: at 1, some models never learn their task
    least_allowance: float = 0.32  # enough while a gap closes, and the main loss still leads
    most_allowance: float = 5.0  # beyond this the main loss has no say
    first_ascent: float = 0.14  # of the ceiling: raising a loss that has no maximum can run away
    give: float = 0.016  # a limit gives way by this share in each step that it stalls a goal
    patience: float = 220.0  # a gap that closes e-fold within this many steps is not stalled
    near: float = 0.25  # a smaller error counts as this large, or noise would pass for progress
    alarm: float = 3.0  # a widening gap counts as up to this many stalls
    pressed: float = 0.8  # above this share of a limit, a weight counts as being at it
    budget: float = 3.0  # weight × gap <= budget × peak ratio × widest gap
    leap: float = 0.05  # a rise by this share of its size, along with the main loss, is instability
    reach: float = 5.0  # a weight may always be this many times an initial_weight

    # The yardstick.
    converged: float = 0.03  # the main gradient counts as at least this share of its peak
    variation: float = 0.4  # without gradients, ratio = this × the main loss's range / term's size
    response: float = 10.0  # a term has responded once its gap has closed by this × noise

    def shared_by(self, goals: int) -> "Constants":
        """Goals that pull against one another raise each other's weights, so they share a limit."""
        shared = self.most_allowance / math.sqrt(max(goals, 1))
        return replace(self, most_allowance=max(shared, LEAST_SHARED_ALLOWANCE))


# A controller has few measurements, and must mend a poor initial weight within about a hundred.
CONTROLLER = Constants(
    unit=0.13,  # it may have to go far below its initial weight
    quickest=14.0,
    shrinkage=17.0,
    proportional=8.4,  # a policy integrates its coefficient, and needs this damping
    # Its value may answer at once, so these four keep the gains low near the target.
    band=0.0077,
    settled=7.1,
    span_scale=50.0,
    first_noise=4.7,
)

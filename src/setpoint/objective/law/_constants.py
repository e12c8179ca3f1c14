"""The law's constants, each with its reason. None has a unit other than steps."""

import math
from dataclasses import dataclass, replace

TINY = 1e-150  # keeps 0 / 0 out, and its square is still a float64
HUGE = 1e100  # a larger gap is no measurement: dividing it by TINY would overflow

RETUNE = 5  # steps between two updates of the gains, which cost more than a step of the loop
DELAY = 2  # steps from asking for gradients to reading them
SETTLING = 8  # measurements that may be wild with nothing yet to tell so
LONGEST_SPIKE = 12  # more outliers in a row than this are a real change
LASTING = 25  # steps at the limit, after which that is no passing touch
LONGEST_BLOCKED = 50  # steps between measurements, so that the end of a freeze is soon noticed
BACK_OFF = 3.0  # the factor by which a weight is cut when training becomes unstable
STEADY = 0.1  # with less noise than this, unstable steps stand out
SUDDEN = 30.0  # outlier thresholds: a wild batch gets that far at once, and unstable steps do not
SIGNIFICANT = 3.0  # a weight or a gradient that changes by this factor is looked at again
LEAST_SHARED_ALLOWANCE = 2.0  # ratios: above 1, the ratio rises with the weight of a missed goal
RESIDUE = 30.0  # a pull this many times the rounding residue moves a converged model
QUIET = 1e-4  # less than this share of a term's size is next to nothing


@dataclass(frozen=True)
class Constants:
    """The constants that `python -m benchmarks.simulator` can fit or switch off."""

    # The observer.
    unexplained: float = 0.2  # the most of a term's changes that its loss may fail to predict
    pair_memory: float = 8.0  # measurements, since that relation changes as the model trains

    # The filter. Noise is relative to the term's size.
    lag: float = 6.49  # steps, times the root of the noise, as in a steady-state Kalman filter
    skew_lag: float = 4.0  # times the noise squared: rare large values are averaged before asinh
    lag_share: float = 0.0228  # the most lag, as a share of the run: early change is not noise
    trend_gain: float = 0.2  # follows a ramp without falling behind
    noise_memory: float = 50.0  # measurements
    outlier: float = 0.3  # a larger surprise, in sizes, is clipped
    outlier_noise: float = 30.0  # plus this many noises, so that skewed noise keeps its mean
    wild: float = 1.0  # outlier thresholds, beyond which the weight is cut at once
    span_scale: float = 10.0  # a target beyond this many spans is mostly an offset, not a scale

    # The pace.
    first_time_scale: float = 30.0  # steps in which a missed goal's weight changes e-fold
    quickest: float = 21.0  # the shortest time scale
    slowest: float = 2000.0  # the longest: a long run must still follow a drift
    growth: float = 0.67  # of the time scale in a step, so the gain falls as 1 / time
    shrinkage: float = 0.3  # its fall in a step, while the error stays on one side
    persistent: float = 19.0  # the error, in bands, at which it falls half as fast
    band: float = 0.000153  # times the time scale: ends the last ringing of a weakly damped model
    noise_band: float = 0.0007  # times the time scale and the noise: averages for longer
    swing_band: float = 7.64  # times the swing: an oscillation lowers its own gain
    swing_memory: float = 7.0  # half periods
    baseline_lag: float = 0.197  # time scales
    horizon: float = 3.5  # baseline lags: the integrator rests if the error closes within these
    brake: float = 0.7  # the integrator's greatest speed backwards, while the error closes
    haste: float = 2.09  # and forwards, while it widens
    proportional: float = 0.55  # the most that the proportional part adds to the position
    lead: float = 22.0  # steps that it looks ahead, against the optimizer's momentum
    noise_damping: float = 23.1  # it fades with the noise
    held_damping: float = 4.43e-05  # and with the time scale squared
    first_damping: float = 0.0  # over the measurements so far, which have yet to show the noise
    longest_gap: float = 12.0  # the most steps that one rare measurement counts for

    # The main loss. The memories of its two means, as shares of the run so far.
    recent_share: float = 0.1
    earlier_share: float = 0.3
    steep: float = 0.1  # a steeper descent marks the start of a run, and noise seldom gets there

    # The integrator's unit, and the limit. "Ratios" are multiples of the gradient ratio.
    first_unit: float = 0.4  # ratios: most tasks end between a tenth of a ratio and one
    unit_share: float = 2.5  # usual weights, so that the loop is linear about its working point
    unit_memory: float = 10.6  # time scales
    least_allowance: float = 0.38  # ratios: with more, the term would set the optimizer's steps
    most_allowance: float = 5.0  # ratios: a term with a noisy gradient needs more than one
    least_presence: float = 0.02  # a rarer term is allowed no more weight for its rarity
    unproven: float = 1.3  # ratios: the most for a term that has not yet responded
    rescue: float = 2.0  # ratios: the least for a term that is collapsing, and so cannot respond
    quiet: float = 0.005  # less noise than this means full batches
    give: float = 0.014  # the allowance's growth in a step, while the gap does not close
    alarm: float = 4.0  # the most that a widening gap multiplies that growth by
    patience: float = 227.0  # steps: a gap that closes e-fold within these earns no more
    progress_memory: float = 22.2  # measurements over which that pace is averaged
    restraint: float = 25.0  # times the descent beyond steep, so up to about five times
    modest: float = 0.7  # ratios: restraint spares this much, which a short run needs at once
    young: float = 70.0  # measurements, within which a run still descends however quick it is
    closing_worth: float = 6.0  # a gap's closing counts as this many times as much descent
    near: float = 0.249  # added to the error there, so that the gap must close in finite time
    unharmed: float = 0.15  # a main loss within this share of its range of its best is doing well
    leeway_give: float = 0.004  # the leeway's growth in a step, while that lasts
    most_leeway: float = 100.0  # so that even a harmless weight stays bounded
    pull: float = 0.14  # a held term's first pull upwards, since most rise by themselves
    budget: float = 1.5  # peak ratios for a gap of one span, when the term's gradient vanishes
    budget_noise: float = 30.0  # more for each unit of noise, which inflates the term's peak
    slew: float = 0.2  # the most that a limit rises in a retuning while the weight is at it
    recovery: float = 0.0007  # the rise of a stability ceiling in a step
    variation: float = 0.4  # with no gradient, the main loss's range times this is its size
    secant: float = 1.5  # a quadratic's weight is twice its rise over the gap that was closed
    response: float = 10.0  # noises by which a gap must then close, to show that the term responds

    # A given `initial_weight`.
    given_unit: float = 1.0  # the first unit, in such weights
    given_floor: float = 0.0  # a bound's least size: at 0, a trainer may stop measuring the term
    given_reach: float = 5.0  # the least limit, in such weights
    given_ratio: float = 0.0  # the gradient ratio, in such weights, where none will ever be seen

    def shared_by(self, goals: int) -> "Constants":
        """Goals that pull against one another raise each other's weights, so they share a limit."""
        goals = max(goals, 1)
        allowance = max(self.most_allowance / math.sqrt(goals), LEAST_SHARED_ALLOWANCE)
        return replace(self, most_allowance=allowance, most_leeway=self.most_leeway ** (1 / goals))


# For a `Controller`. It gets few measurements, and nothing but its first weight gives a scale.
STANDALONE = Constants(
    given_ratio=100.0,
    given_floor=1e-9,
    most_allowance=50.0,
    give=0.03,
    pull=1.0,
    wild=math.inf,  # a leap in a cost is no reason to drop its penalty
    # A small unit makes the coefficient move by factors, from far above as from far below.
    given_unit=0.05,
    unit_share=0.2,
    unit_memory=3.0,
    # Just quick enough to mend a start that is 30 times off within 100 measurements.
    first_time_scale=12.0,
    quickest=10.0,
    baseline_lag=0.1,
    haste=1.6,
    brake=1.1,
    # A policy keeps wandering, so the gain stays up while there is any error.
    slowest=60.0,
    shrinkage=5.0,
    swing_band=4.5,
    band=0.007,  # a slow learner needs small moves for small errors
    # A cost integrates its penalty's error, which takes a strong, prompt proportional part to damp.
    proportional=1.05,
    lag=3.7,
    lead=5.5,
    noise_damping=2.5,
    held_damping=0.0003,
    # A value that answers at once would ring with that part, and its answer would pass for a spike.
    first_damping=25.0,
    outlier=1.0,
)

"""What the law remembers about one goal. The order of the fields is the checkpoint's layout."""

from dataclasses import dataclass, fields
from operator import attrgetter

from setpoint.objective.rules._rule import State

RETUNE = 5  # steps between two updates of the gains
UNLIMITED = 1e300  # finite, so that a sound checkpoint holds only finite numbers


@dataclass(slots=True)
class Variables:
    """A state with its elements named. The "error" is `asinh(level / scale)`."""

    # Updated at every step.
    weight: float = 0.0
    age: float = 0.0  # measurements so far
    level: float = 0.0  # the filtered gap, value - target
    trend: float = 0.0  # its change in one step
    surprises: float = 0.0  # the filter's summed squared residuals, in sizes, since retuning
    baseline: float = 0.0  # the error a short while ago
    position: float = 0.0  # the integrator: its weight is `unit * sinh(position)`

    # Gains, read at every step.
    scale: float = 0.0  # the gap that makes an error of about 1
    size: float = 0.0  # the larger of the scale and the term
    smoothing: float = 0.0  # the filter's gain
    forgetting: float = 0.0  # 1 / the baseline's lag
    rate: float = 0.0  # the integrator's speed
    band: float = 0.0  # the error at which the integrator runs at half speed
    damping: float = 0.0  # the error at which the proportional part is at half strength
    unit: float = 0.0  # below this the weight moves linearly, above it geometrically
    budget: float = 0.0  # the limit on weight × gap
    ceiling: float = UNLIMITED  # the limit on the weight that keeps training stable
    outlier: float = 0.0  # the most that a surprise counts for, in sizes
    jolt: float = 0.0  # the surprise, in sizes, at which the weight backs off

    # The term.
    target: float = 0.0
    highest: float = 0.0
    lowest: float = 0.0
    scouted: float = 0.0
    noise: float = 0.0  # in sizes
    mean_loss: float = 0.0
    mean_value: float = 0.0

    # The main loss and the limit.
    main: float = 0.0
    first_main: float = 0.0
    earlier_main: float = 0.0
    worst_main: float = 0.0
    granted: float = 0.0  # the size of `initial_weight`, which the budget always allows
    reach: float = 1.0  # the limit, as a multiple of its usual value
    has_landed: float = 0.0  # 1 once the weight has brought the term across its target
    unmoved: float = 0.0  # 1 while the term has hardly moved, compared with its gap
    inert: float = 0.0  # 1 while even a weight beyond the usual limit has not moved the term
    heavy: float = 0.0  # the weight's size while it costs a good part of the main loss, else 0
    shaken: float = 0.0  # steps until the main loss is trusted again after a jolt
    at_limit: float = 0.0  # about how many steps the weight has spent at its limit
    strain: float = 0.0  # the recent mean of weight × gap, in usual budgets, up to 1

    # The pace.
    time_scale: float = 0.0
    old_error: float = 0.0  # its mean over a longer time than the baseline's
    above: float = 0.0  # the recent mean of the error's positive part
    below: float = 0.0  # and of its negative part
    half_period: float = 0.0  # the usual number of steps between crossings of the target
    ringing: float = 0.0  # the number of recent crossings with a swing to them
    since_crossing: float = 0.0
    last_side: float = 0.0
    widest_scale: float = 0.0
    usual_weight: float = 0.0


_NAMES = [field.name for field in fields(Variables)]
GAINS, MEMORY = _NAMES.index("scale"), _NAMES.index("target")  # where these sections begin
as_state = attrgetter(*_NAMES)


def initial_state(weight: float) -> State:
    return as_state(Variables(weight, granted=abs(weight)))

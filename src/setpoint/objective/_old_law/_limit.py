"""Limits the weight by what its goal costs the main loss, and by what the optimizer can bear.

In a convex problem, closing a gap costs the main loss at least weight × gap (weak duality). Once
that exceeds the whole main loss, more weight would only wreck the model.
"""

from math import asinh

from setpoint.objective._old_law._variables import RETUNE, UNLIMITED, Variables

BUDGET = 2.0  # the usual limit on weight × gap, in worst main losses
NEAR = 0.01  # in scales: added to the gap, so that the limit stays finite on target
FARTHEST = 1000.0  # the most that `reach` multiplies it by
HEAVY = 0.15  # the share of the usual budget from which a weight counts as heavy
STRAIN_MEMORY = 200.0  # steps
JOLT, JOLT_NOISE = 0.3, 8.0  # a surprise that means instability: in sizes, plus in noises
BACK_OFF, RETURN = 3.0, 1.003  # how the ceiling falls at a jolt, and rises at each retuning
SHAKEN = 100.0  # steps after a jolt, for which neither the main loss nor a new jolt is trusted


def watch_main(v: Variables, main: float) -> None:
    """Follow the main loss's size."""
    if not v.age and not v.worst_main:
        v.first_main = main
    if not v.worst_main:
        v.main = v.earlier_main = main
    elif main > 10 * v.worst_main:
        main = 10 * v.worst_main  # one wild batch must not set the scale for good
    v.earlier_main += (v.main - v.earlier_main) / 4
    v.main += (main - v.main) / 5
    if v.main > v.worst_main and not v.shaken:
        if v.ceiling < UNLIMITED and v.worst_main:
            v.ceiling *= v.main / v.worst_main  # the weight is then no heavier than it was
        v.worst_main = v.main


def tune_limit(v: Variables, exchange: float, max_weight: float) -> None:
    """Set `budget`, `ceiling` and `jolt`."""
    worst = v.worst_main or 1.0  # without a main loss, only the ratios of the weights matter
    distance, weight = abs(v.level), abs(v.weight)
    spent = weight * exchange * (distance + NEAR * v.scale) / (BUDGET * worst)
    pushing = v.weight * v.level > 0
    if weight and not pushing and v.strain > 0 and not v.shaken:
        v.has_landed = 1.0

    # The main loss's size is no guide while the term has not begun to move. Until the goal has
    # been reached once, it is none while it rises, and a poor one far below its worst.
    moved = v.highest - v.lowest - 4 * v.noise * v.size
    v.unmoved = float(moved < 0.1 * distance)
    v.inert = float(moved < 0.02 * distance and spent > 1)
    allowed = max(0.95 * v.reach, 1.0)
    rising = v.main > 1.15 * v.earlier_main and not v.shaken
    if v.inert and (rising or 100 * v.first_main < v.worst_main):
        allowed = FARTHEST**3  # the main loss began near 0, and grows with the square of the weight
    elif v.unmoved:
        allowed = FARTHEST
    elif not v.has_landed:
        allowed = FARTHEST if rising or 32 * v.main < worst else max(allowed, (worst / v.main) ** 2)
    v.reach = min(allowed, max(2 * spent, 1.0))
    v.budget = max(BUDGET * worst * v.reach / exchange, v.granted * (distance + NEAR * v.scale))

    v.heavy = weight if pushing and spent > HEAVY else 0.0
    # Once there is a ceiling, a weight well below it is not to blame for a jolt.
    suspect = v.heavy and not v.shaken and (v.ceiling == UNLIMITED or weight > 0.3 * v.ceiling)
    v.jolt = JOLT + JOLT_NOISE * v.noise if suspect else UNLIMITED
    if v.shaken:
        v.shaken -= RETUNE
    if v.ceiling < UNLIMITED:
        v.ceiling = min(v.ceiling * RETURN, UNLIMITED)

    held = pushing and (spent > 0.3 * allowed or weight > 0.7 * min(v.ceiling, max_weight))
    v.at_limit = v.at_limit + RETUNE if held else 0.9 * v.at_limit
    v.strain += (min(spent, 1.0) * (1 if pushing else -1) - v.strain) * RETUNE / STRAIN_MEMORY


def back_off(v: Variables) -> None:
    """The term leapt under a heavy weight: the optimizer's steps have become unstable."""
    if abs(v.weight) > 0.7 * v.heavy:  # or else it is the rebound from a weight that just fell
        v.ceiling = abs(v.weight) / BACK_OFF
        v.position = asinh(v.weight / BACK_OFF / v.unit)
        v.shaken, v.jolt = SHAKEN, UNLIMITED

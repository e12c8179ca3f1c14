"""Limits the weight by what its goal costs the main loss.

In a convex problem, closing a gap costs the main loss at least weight × gap (weak duality). Once
that exceeds the whole main loss, more weight would only wreck the model.
"""

from math import asinh, copysign

from setpoint.objective._law._variables import RETUNE, Variables

BUDGET = 2.0  # the usual limit on weight × gap, in worst main losses
NEAR = 0.01  # in scales: added to the gap, so that the limit stays finite on target
FARTHEST, NEAREST = 1000.0, 0.05  # the range of `reach`
TERM_SHARE, MAIN_FLOOR = 1.4, 0.15
HEAVY = 0.15  # the share of the usual budget from which a weight counts as heavy
STRAIN_MEMORY = 200.0  # steps
JOLT, JOLT_NOISE = 0.3, 8.0  # a surprise that means instability: in sizes, plus in noises
NO_JOLT = 1e30
SHAKEN = 100.0  # steps for which the main loss is not trusted after a jolt
BACK_OFF, RETURN = 3.0, 1.001  # how `safe_reach` falls at a jolt, and rises at each retuning


def watch_main(v: Variables, main: float) -> None:
    """Follow the main loss's size."""
    if not v.worst_main:
        v.main = v.earlier_main = main
    elif main > 10 * v.worst_main:
        main = 10 * v.worst_main  # one wild batch must not set the scale for good
    v.earlier_main += (v.main - v.earlier_main) / 4
    v.main += (main - v.main) / 5
    if v.main > v.worst_main and not v.shaken:
        v.worst_main = v.main


def tune_limit(v: Variables, exchange: float, max_weight: float) -> float:
    """Set `budget` and `jolt`. Returns how large the weighted term is beside the main loss."""
    worst = v.worst_main or 1.0  # without a main loss, only the ratios of the weights matter
    distance, force = abs(v.level), abs(v.weight) * exchange
    spent = force * (distance + NEAR * v.scale) / (BUDGET * worst)
    pushing = v.weight * v.level > 0
    if not v.age:
        v.safe_reach = FARTHEST
    elif v.weight and not pushing and v.strain > 0 and not v.shaken:
        v.has_landed, v.safe_reach = 1.0, FARTHEST

    # The main loss's size is no guide while the term has not begun to move. Until the goal has
    # been reached once, it is none while it rises, and a poor one far below its worst.
    moved = v.highest - v.lowest - 4 * v.noise * v.size
    allowed = max(0.95 * v.reach, 1.0)
    if moved < 0.1 * distance:
        allowed = FARTHEST
    elif not v.has_landed:
        rising = v.main > 1.15 * v.earlier_main and not v.shaken
        allowed = FARTHEST if rising or 32 * v.main < worst else max(allowed, (worst / v.main) ** 2)
    allowed = min(allowed, v.safe_reach)
    v.reach = min(allowed, max(2 * spent, 1.0))
    v.budget = BUDGET * worst * v.reach / exchange
    v.inert = float(moved < 0.02 * distance and spent > 1)

    v.heavy = float(pushing and spent > HEAVY)
    v.jolt = JOLT + JOLT_NOISE * v.noise if v.heavy and v.shaken < SHAKEN - 20 else NO_JOLT
    v.shaken = max(v.shaken - RETUNE, 0.0)
    v.safe_reach = min(v.safe_reach * RETURN, FARTHEST)
    held = pushing and (spent > 0.3 * allowed or abs(v.weight) > 0.7 * max_weight)
    v.at_limit = v.at_limit + RETUNE if held else 0.9 * v.at_limit
    v.strain += ((spent if pushing else -spent) - v.strain) * RETUNE / STRAIN_MEMORY
    return force * (distance + TERM_SHARE * v.scale) / (v.main + MAIN_FLOOR * worst)


def back_off(v: Variables) -> None:
    """The term leapt under a heavy weight: the optimizer's steps have become unstable."""
    spent = v.reach * abs(v.weight) * (abs(v.level) + NEAR * v.scale) / v.budget
    v.safe_reach = max(min(v.safe_reach, spent / BACK_OFF), NEAREST)
    v.budget *= v.safe_reach / v.reach
    v.reach, v.shaken, v.jolt = v.safe_reach, SHAKEN, NO_JOLT
    v.position = copysign(asinh(abs(v.weight) / BACK_OFF / v.unit), v.weight)

"""How a checkpoint holds the targets that `set_target` gave.

Such a target outlasts a resume, unless the rule has since been built with another: the later of
the user's two decisions wins.
"""

import math

import numpy as np

from setpoint.objective._steering import Steering
from setpoint.objective.rules._rule import Array
from setpoint.objective.targets._evaluator import is_constant
from setpoint.objective.targets._target import (
    LinearTrajectoryTarget,
    RelativeTarget,
    Target,
    as_followed,
)

BUILT, FINAL, INITIAL, LENGTH = range(4)
CONSTANT, CODE = 0, -1  # in place of a line's length. Of code, only the last value can be saved.


def to_array(steering: Steering) -> Array:
    """Shape (4, columns), with NaN for a term whose target is its rule's."""
    layout = steering.layout
    array = np.full((4, layout.columns), np.nan)
    for slot, target in steering.evaluator.changed.items():
        span = layout.spans[slot]
        array[BUILT, np.r_[span]] = _value(layout.followed[slot])
        if type(target) is LinearTrajectoryTarget:
            array[FINAL, span], array[INITIAL, span] = target.final, target.initial
            array[LENGTH, span] = target.num_steps
        else:
            array[FINAL, span] = steering.final_targets[span]
            array[LENGTH, span] = CONSTANT if is_constant(target) else CODE
    return array


def from_array(steering: Steering, array: Array) -> tuple[dict[int, Target], list[str]]:
    """The changed targets to go on with, by slot, and a warning for each that is lost."""
    layout, own = steering.layout, steering.evaluator.changed
    # A target that was set before the first step is part of how the objective was built.
    changed, messages = {} if steering.steps else dict(own), []
    for slot, name in enumerate(layout.names):
        built, final, initial, length = array[:, layout.spans[slot]].reshape(4, -1)
        as_built = np.broadcast_to(_value(layout.followed[slot]), built.shape)
        if np.isnan(length[0]) or not np.array_equal(built, as_built, equal_nan=True):
            continue
        if length[0] > 0:
            changed[slot] = LinearTrajectoryTarget(initial[0], final[0], length[0])
        elif length[0] == CODE and slot in own and not is_constant(own[slot]):
            changed[slot] = own[slot]
        else:
            if np.isfinite(final).all():
                shape = layout.shapes[slot]
                changed[slot] = as_followed(final.reshape(shape), "target", shape)
            if length[0] == CODE:
                messages.append(
                    f"set_target gave {name!r} a moving target, which a checkpoint cannot hold, so "
                    "it stays at its last value. Call set_target again, before loading."
                )
    return changed, messages


def _value(target: Target | None) -> Array:
    """Where a target ends, to tell whether it has been changed. NaN for code."""
    if type(target) is LinearTrajectoryTarget:
        return np.ravel(target.final)
    if type(target) is RelativeTarget:
        return np.ravel(target.ratio)
    return np.ravel(target.get_target() if target and is_constant(target) else math.nan)

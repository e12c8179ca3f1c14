"""What a checkpoint holds of the targets: what `set_target` gave, and the targets' own states.

A target from `set_target` outlasts a resume, unless the rule has since been built with another:
the later of the user's two decisions wins.
"""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from setpoint._messages import SetpointWarning
from setpoint.objective._layout import Layout
from setpoint.objective.rules._rule import Array
from setpoint.objective.targets._evaluator import Evaluator, is_constant
from setpoint.objective.targets._target import (
    LinearTrajectoryTarget,
    RelativeTarget,
    Target,
    as_followed,
)

CONSTANT, CODE = 0, -1  # in place of a line's length. Of code, only the last value can be saved.


class Change(NamedTuple):
    """A call of `set_target`. Every field is NaN for a term that has had none."""

    built: float = math.nan  # the fingerprint of the rule's own target at the time
    final: float = math.nan  # these three are a straight line's
    initial: float = math.nan
    length: float = math.nan

    @classmethod
    def of(cls, layout: Layout, slot: int, target: Target | None) -> "Change":
        built = fingerprint(_end(layout.followed[slot]), layout.sizes[slot])
        if type(target) is LinearTrajectoryTarget:
            return cls(built, target.final, target.initial, target.num_steps)
        return cls(built, length=CONSTANT if is_constant(target) else CODE) if target else cls()

    def target(self, last_value: Array, set_again: Target | None) -> Target | None:
        """The target to go on with. Code comes back only if the user has set it again."""
        if self.length > 0:
            return LinearTrajectoryTarget(self.initial, self.final, self.length)  # type: ignore[arg-type]
        if self.length == CODE and set_again is not None and not is_constant(set_again):
            return set_again
        is_known = np.isfinite(last_value).all()
        return as_followed(last_value.copy(), "target", last_value.shape) if is_known else None


def fingerprint(values: Array | float, size: int) -> float:
    """One number that tells whether any of `size` values has changed. For one, it is the value."""
    return math.fsum(np.ravel(values) * np.arange(1, size + 1))


def resumed(
    present: Evaluator, is_new: bool, terms: Sequence[Mapping[str, Array]]
) -> tuple[Evaluator, list[Target | None]]:
    """The targets to go on with, and by slot the one that a saved state belongs to.

    A target that was set while the objective `is_new` counts as part of how it was built.
    """
    layout, changed, owners = present.layout, dict(present.changed) if is_new else {}, []
    for slot, term in enumerate(terms):
        change, set_again = Change(*term["changed_target"].tolist()), present.changed.get(slot)
        owner = layout.followed[slot] if math.isnan(change.length) else None
        built = fingerprint(_end(layout.followed[slot]), layout.sizes[slot])
        if not math.isnan(change.length) and np.array_equal(change.built, built, equal_nan=True):
            if target := change.target(term["last_target"], set_again):
                changed[slot] = target
            if target and target is set_again:
                owner = target
            elif change.length == CODE:
                warnings.warn(
                    f"set_target gave {layout.names[slot]!r} a moving target, which a checkpoint "
                    "cannot hold, so it stays at its last value. Call set_target again, before "
                    "loading.",
                    SetpointWarning,
                    stacklevel=2,
                )
        owners.append(owner if owner is changed.get(slot, owner) else None)
    return Evaluator(layout, changed), owners


def load_states(pairs: Sequence[tuple[Target, Mapping[str, Any]]]) -> None:
    """Give each target its state. If one refuses, they all get their own back."""
    before = [copy.deepcopy(target.state_dict()) for target, _ in pairs]
    try:
        for target, state in pairs:
            target.load_state_dict(state)
    except Exception:
        for (target, _), state in zip(pairs, before, strict=True):
            target.load_state_dict(state)
        raise


def _end(target: Target | None) -> Array | float:
    """Where a target ends. NaN for code."""
    if type(target) is LinearTrajectoryTarget:
        return target.final
    if type(target) is RelativeTarget:
        return target.ratio
    return target.get_target() if target and is_constant(target) else math.nan

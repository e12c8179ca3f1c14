"""Decides when to measure gradients: seldom, and again before the weight goes much further."""

from dataclasses import dataclass

from numpy import minimum, where

from setpoint.objective.law._constants import LONGEST_BLOCKED, SIGNIFICANT
from setpoint.objective.law._signals import Array, Mask
from setpoint.objective.law._stage import Stage


@dataclass(slots=True)
class Schedule(Stage):
    """Every wait grows with the run, so the measurements number about its logarithm."""

    asked_at: Array
    asked_weight: Array

    def ask(
        self, step: int, weight: Array, is_needed: Mask, at_limit: Array, is_blocked: Mask
    ) -> Mask:
        """The goals to measure now. `weight` is a size."""
        is_held = at_limit > 0
        wait = where(is_held, 8 + 0.4 * at_limit, step / 2)
        wait = where(is_blocked, minimum(wait, LONGEST_BLOCKED), wait)
        has_risen = weight > where(is_held, 1.3, SIGNIFICANT) * self.asked_weight
        has_fallen = SIGNIFICANT * weight < self.asked_weight
        due = is_needed & (has_risen | has_fallen | (step - self.asked_at > wait))
        self.asked_at = where(due, step, self.asked_at)
        self.asked_weight = where(due, weight, self.asked_weight)
        return due

    def repeat(self, chosen: Mask) -> None:
        """Ask for these goals again at the next chance."""
        self.asked_weight = self.asked_weight * ~chosen

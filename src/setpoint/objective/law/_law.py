"""Runs the stages in order, and turns their moves into a weight."""

from dataclasses import fields

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import NEGLIGIBLE, ROUNDING, TINY, Constants
from setpoint.objective.law._filter import Filter
from setpoint.objective.law._limit import Limit
from setpoint.objective.law._pace import Move, Pace
from setpoint.objective.law._signals import Array, Filtered, Mask, Observation
from setpoint.objective.law._yardstick import NO_GRADIENT, STANDSTILL, Yardstick

VERSION = 4  # raise it when a field comes, goes or changes its meaning


class Law:
    """Steers an array of goals, each by its own measurements. A field is replaced, never written.

    Args:
        side: The sign that each weight may take, or 0 for either.
        initial_weight: A size for a bound, signed otherwise, and 0 to start from the gradients.
        min_weight: A floor on the size of a bound's weight.
        max_weight: A size, or infinity.
        constants: Each may be an array, which lets a search try many laws at once.
        has_loss: False for a `Controller`, which has only its initial weight as a yardstick.
    """

    def __init__(
        self,
        side: Array,
        initial_weight: Array,
        min_weight: Array,
        max_weight: Array,
        constants: Constants,
        has_loss: bool = True,
    ) -> None:
        # NumPy is quicker with an array of no dimensions than with a Python float.
        self._c = c = Constants(**{k: np.asarray(x) for k, x in vars(constants).items()})  # type: ignore[arg-type]
        self._side, self._given, self._has_loss = side, abs(initial_weight), has_loss
        self._min_weight, self._max_weight = min_weight, max_weight
        if not has_loss:  # at 0, a trainer may stop measuring the term
            self._min_weight = maximum(min_weight, ROUNDING**2 * self._given * abs(side))
        zero = np.zeros(len(side))
        self.weight = self.integral = self._within_options(initial_weight)
        self.filter = Filter(
            level=zero,
            variance=zero + c.first_noise**2,
            span=zero,
            count=zero,
            idle=zero,
            outlying=zero,
        )
        self.pace = Pace(time_scale=zero + c.quickest, baseline=zero, above=zero, below=zero)
        self.yardstick = Yardstick(
            ratio=zero,
            main_peak=zero,
            term_peak=zero,
            parameter_sum=zero + np.nan,
            obstacle=zero,
            presence=zero + 1,
            main_high=zero + np.nan,
            main_low=zero + np.nan,
            loss_size=zero,
        )
        self.limit = Limit(
            ceiling=zero,
            floor=self._given * abs(side) * has_loss,
            allowance=zero,
            ascent=where((side == 0) & (initial_weight == 0), c.first_ascent, 1.0),
            stable=zero + np.inf,
            recovery=zero + c.memory,
            trail=zero,
        )

    @np.errstate(all="ignore")
    def first_weight(self, seen: Observation) -> Array:
        """For the batch of `seen` itself, before any update: a bound that it misses must win it.

        Otherwise the main loss alone would set the direction of the optimizer's first step, and a
        parameter that this takes out of its clamp, for example, never comes back.
        """
        if seen.term_norm is None or seen.main_norm is None:
            return self.weight
        size = self._c.first_batch * seen.main_norm / seen.term_norm
        is_missed = (self._side * (seen.value - seen.target) > 0) & (self._given == 0)
        return where(is_missed & (size < np.inf), self._within_options(size), self.weight)

    @np.errstate(all="ignore")  # what is not measured is NaN, and each stage leaves it out
    def update(self, observation: Observation) -> None:
        """Take in one step's measurements, and move the weights of the goals that have one."""
        c = self._c
        seen = self.filter.update(observation.value, observation.target, c)
        move = self.pace.update(seen, abs(self.weight) > self._min_weight, c)
        unit, back_off = c.unit * self._given, np.ones(())
        if self._has_loss:
            back_off = self._limit(observation, seen, move)
            unit = where(self._given > 0, unit, c.unit * self.yardstick.mean_ratio() + TINY)

        top = maximum(self._ceiling(), self._min_weight)
        floor = self.limit.floor * (self.limit.floor > c.unit * unit)
        floor = minimum(maximum(floor, self._min_weight), top)
        low, high = (
            where(self._side > 0, floor, -top * self.limit.ascent),
            where(self._side < 0, 0 - floor, top),
        )
        # The weight is unit * sinh(position): linear near 0, where it can rest or change sign, and
        # geometric beyond. The integral stops where the weight does, so it cannot wind up.
        integral = unit * np.sinh(np.arcsinh(self.integral / unit) + move.integral)
        integral = minimum(maximum(integral, low), high)
        weight = unit * np.sinh(np.arcsinh(integral / unit) + move.proportional)
        # The unit and the proportional gain drift, which must not cost a stuck goal its weight.
        is_falling = (self.weight * seen.error > 0) & (abs(weight) < abs(self.weight))
        weight = where(is_falling & move.is_stuck, self.weight, weight)
        weight = minimum(maximum(minimum(maximum(weight, low), high) / back_off, low), high)
        self.integral = where(seen.steps > 0, integral, self.integral)
        self.weight = where(seen.steps > 0, weight, self.weight)

    def _limit(self, observation: Observation, seen: Filtered, move: Move) -> Array:
        """Update the yardstick and the limit. Returns a divisor for this step's weight alone."""
        c, term, yardstick, size = self._c, self.filter, self.yardstick, abs(self.weight)
        had_gradients = self.has_gradients()
        if observation.term_norm is not None:
            yardstick.read_gradients(observation, term, self._side, size, c)
        has_main_leapt = yardstick.follow_losses(observation, term, seen.noise, c)
        if not yardstick.term_peak.all():
            yardstick.read_values(observation, term, seen.noise, size, c)

        # A weight trades one loss for the other. If both leap, it has made the steps unstable.
        leap = seen.surprise * np.sign(self.weight)
        is_unstable = has_main_leapt & (leap > c.leap + seen.noise)
        self.limit.update(self.weight, seen, move, term, yardstick, is_unstable, c)
        if observation.term_norm is not None:
            # A bound that is missed when its ratio first becomes known does not wait for a weight.
            is_waiting = self.has_gradients() & ~had_gradients & (self.integral == 0)
            is_waiting &= self._side * seen.error > 0
            first = c.first_allowance * yardstick.mean_ratio()
            self.limit.ceiling = where(is_waiting, first, self.limit.ceiling)
            self.integral = where(is_waiting, self._side * first, self.integral)
        return 1 + leap * is_unstable

    def causes(self) -> np.ndarray:
        """What holds each weight back, or an empty string."""
        ceiling, obstacle = self._ceiling(), self.yardstick.obstacle
        causes = {
            "idle": (abs(self.weight) <= self._min_weight) & (self._side * self.filter.level < 0),
            "no gradient": obstacle == NO_GRADIENT,
            "standstill": self.is_blocked(),
            "": maximum(abs(self.weight), abs(self.integral)) < self._c.pressed * ceiling,
            "max_weight": ceiling == self._max_weight,
            "stability": ceiling == self.limit.stable,
        }
        return np.select(list(causes.values()), list(causes), "gradient")

    def is_blocked(self) -> Mask:
        """Whether each term has no gradient, or its parameters stand still."""
        # Goals that pull against one another come to a standstill too, at the most allowance.
        is_paused = self.limit.allowance < self._c.most_allowance
        return where(self.yardstick.obstacle == STANDSTILL, is_paused, self.yardstick.obstacle > 0)

    def has_gradients(self) -> Mask:
        """Whether each ratio comes from gradients."""
        return self.yardstick.term_peak > 0

    def state(self) -> tuple[Array, Array, Array]:
        """The core that any version can go on from, as weight and span, and then the detail."""
        detail = [getattr(stage, name) for stage, name in self._detail()]
        return self.weight, self.filter.span, np.stack(detail)

    def load(self, steps: int, is_exact: Mask, weight: Array, span: Array, detail: Array) -> None:
        """Restore `state`, within the options. A goal that is not exact starts from its core."""
        c, self.weight, self.filter.span = self._c, self._within_options(weight), span
        # The weight is taken for one ratio until gradients are measured, and moves slowly at first.
        self.integral, self.limit.floor = self.weight, np.zeros(len(weight))
        self.yardstick.ratio = self.limit.ceiling = abs(weight)
        self.limit.allowance = (weight != 0) * c.most_allowance
        self.limit.ascent = where(weight < 0, 1.0, self.limit.ascent)
        self.pace.time_scale = np.clip((weight != 0) * c.growth * steps, c.quickest, c.slowest)
        for (stage, name), saved in zip(self._detail(), detail, strict=True):
            setattr(stage, name, where(is_exact, saved, getattr(stage, name)))

    def _detail(self) -> list[tuple[object, str]]:
        stages = self.filter, self.pace, self.yardstick, self.limit
        names = [(stage, field.name) for stage in stages for field in fields(stage)]
        return [(self, "integral"), *(pair for pair in names if pair[1] != "span")]

    def _ceiling(self) -> Array:
        reach = self._c.reach if self._has_loss else 1 / NEGLIGIBLE  # then the only ceiling
        return minimum(maximum(self.limit.ceiling, reach * self._given), self._max_weight)

    def _within_options(self, weight: Array) -> Array:
        size = minimum(maximum(abs(weight), self._min_weight), self._max_weight)
        return where(self._side == 0, np.sign(weight), self._side) * size + 0.0

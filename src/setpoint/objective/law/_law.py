"""Runs the stages in order: a short loop at each measurement, and a retuning every few steps."""

from collections.abc import Mapping

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import (
    BACK_OFF,
    DELAY,
    HUGE,
    RETUNE,
    SETTLING,
    STEADY,
    SUDDEN,
    Constants,
)
from setpoint.objective.law._filter import Filter
from setpoint.objective.law._integrator import Bounds, Integrator
from setpoint.objective.law._limit import Limit
from setpoint.objective.law._main_loss import MainLoss
from setpoint.objective.law._observer import Observer
from setpoint.objective.law._pace import Pace
from setpoint.objective.law._schedule import Schedule
from setpoint.objective.law._signals import Array, Condition, Mask, Observation, Period
from setpoint.objective.law._yardstick import NO_GRADIENT, STANDSTILL, Yardstick


class Law:
    """Steers an array of goals, each by its own measurements.

    Args:
        side: The sign that each weight may take, or 0 for either.
        initial_weight: Signed, or 0 to start from the gradients.
        max_weight: A size, or infinity.
        constants: Each may be an array, which lets a search try many laws at once.
        min_weight: A floor on the size of a bound's weight.

    Attributes:
        wants_gradients: The goals whose gradients should be measured in the coming step.
    """

    _bounds: Bounds

    def __init__(
        self,
        side: Array,
        initial_weight: Array,
        max_weight: Array,
        constants: Constants | None = None,
        *,
        min_weight: Array | float = 0.0,
    ) -> None:
        goals, given = len(side), constants or Constants()
        # NumPy is quicker with an array of no dimensions than with a Python float.
        arrays = {name: np.asarray(x, float) for name, x in vars(given).items()}
        self._c = Constants(**arrays)  # type: ignore[arg-type]
        self._side, self._granted, self._max_weight = side, abs(initial_weight), max_weight
        self._min_weight = maximum(min_weight, self._c.given_floor * self._granted * abs(side))
        self._steps = 0
        self._none = np.zeros(goals, bool)
        self.observer = Observer.fresh(goals)
        self.filter = Filter.filled(goals)
        self.pace = Pace.filled(goals, time_scale=given.first_time_scale, density=1.0)
        self.integrator = Integrator.filled(goals)
        self.main_loss = MainLoss.fresh(goals)
        self.yardstick = Yardstick.filled(goals)
        self.yardstick.ratio = self._c.given_ratio * self._granted
        self.yardstick.evidence = np.sign(self.yardstick.ratio)
        self.limit = Limit.filled(
            goals, allowance=given.least_allowance, leeway=1.0, ceiling=np.inf
        )
        self.schedule = Schedule.filled(goals)
        self._stages = (
            *(self.observer, self.filter, self.pace, self.integrator),
            *(self.main_loss, self.yardstick, self.limit, self.schedule),
        )
        self.wants_gradients = ~self._none
        self._start_from(self._within_options(initial_weight))

    @property
    def weight(self) -> Array:
        return self.integrator.weight

    def update(self, seen: Observation) -> None:
        """Take in one step's measurements, and move the weights."""
        gap = seen.value - seen.target
        is_measured = abs(gap) < HUGE
        measured = np.count_nonzero(is_measured)
        if measured < len(gap) or np.count_nonzero(self.observer.is_waiting):
            gap = self.observer.update(seen.value, seen.loss, self._c) - seen.target
            is_measured = abs(gap) < HUGE
            measured = np.count_nonzero(is_measured)
        if measured == len(gap):
            self._steer(gap)
        elif measured:
            before = self._fields()
            self._steer(where(is_measured, gap, self.filter.level + self.filter.trend))
            after = self._fields()
            changed = (name for name in after if after[name] is not before[name])
            self._set({name: where(is_measured, after[name], before[name]) for name in changed})
        self._steps += 1
        phase = self._steps % RETUNE
        if seen.term_norm is not None:
            self._read_gradients(seen)
        if phase == DELAY:
            self._retune(seen, gap)
        self.wants_gradients = self._none if phase else self._ask()

    def conditions(self) -> list[Condition]:
        """What holds each weight back."""
        limit, obstacle = self.limit, self.yardstick.obstacle
        size = maximum(limit.high, -limit.low)
        causes = {
            "standstill": obstacle == STANDSTILL,
            "no gradient": obstacle == NO_GRADIENT,
            "max_weight": size >= self._max_weight,
            "stability": size >= limit.ceiling,
        }
        names = np.select(list(causes.values()), list(causes), "gradient").tolist()
        steps = limit.at_limit.tolist()
        return [Condition(name if n else None, n) for name, n in zip(names, steps, strict=True)]

    def state_dict(self) -> dict[str, Array]:
        return self._fields() | {"steps": np.full(len(self._side), float(self._steps))}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Restore what `state_dict` gave, within this law's own bounds on the weight."""
        self._set(state)
        self._steps = int(state["steps"].max(initial=0))
        self._set_range(-self.limit.low, self.limit.high)
        self.integrator.weight = self._within_options(self.weight)
        self.wants_gradients = self.schedule.asked_at == self._steps
        self._derive_gains()

    @staticmethod
    def from_format_2(fields: Mapping[str, Array]) -> dict[str, Array]:
        """Today's state from the one that checkpoints of format 2 hold."""
        state = dict(fields)
        state["squares"] = minimum(state.pop("surprises"), HUGE) ** 2
        goals = len(state["squares"])
        return Observer.fresh(goals).state() | MainLoss.fresh(goals).state() | state

    def resume(self, weight: Array, measurements: Array, scale: Array) -> None:
        """Go on from the weights that another law had reached, with its scale for the errors."""
        c, was_acting = self._c, weight != 0
        self.filter.count, self.filter.span = was_acting * (SETTLING + 1.0), was_acting * scale
        self.pace.time_scale = np.clip(was_acting * measurements / 2, c.first_time_scale, c.slowest)
        self.pace.half_period = was_acting * (RETUNE + c.baseline_lag * self.pace.time_scale)
        self.yardstick.ratio = abs(weight)
        self.limit.allowance = where(was_acting, c.most_allowance, c.least_allowance)
        self._start_from(weight)

    def _start_from(self, weight: Array) -> None:
        self.integrator.weight = weight
        self.integrator.rebase(weight, self._c.given_unit * abs(weight))
        self._set_range(abs(weight), abs(weight))
        self._derive_gains()

    def _steer(self, gap: Array) -> None:
        error, slope, leap = self.filter.update(gap, self._filter_gains)
        move, proportional = self.pace.update(error, slope, self._pace_gains, self._c)
        self.integrator.update(move, proportional, self._bounds)
        if leap is not None:
            self._cut_for_outlier(leap * np.sign(self.weight))

    def _cut_for_outlier(self, against: Array) -> None:
        """Cut a weight that pushes against an outlier: it may be the cause, and cannot wait."""
        is_wild = against > self._c.wild
        # A quiet term that erupts by degrees has unstable steps. A wild batch comes at once.
        erupts = is_wild & (against < SUDDEN) & (self.filter.outliers == 1)
        self.limit.back_off(erupts & (self.filter.noise < STEADY), self.weight)
        self._set_range(-self.limit.low, self.limit.high)
        self._bounds = self.integrator.bounds(self.limit.low, self.limit.high)
        cut = where(is_wild, BACK_OFF * against, 1.0)
        self.integrator.weight = self._within_options(self.weight / cut)

    @np.errstate(all="ignore")  # the unmeasured are NaN, and each stage leaves them out
    def _read_gradients(self, seen: Observation) -> None:
        obstacle = self.yardstick.obstacle
        term = self.filter
        was_empty = self.yardstick.read_gradients(
            seen, abs(self.weight), term.level, term.scale, self._side * term.level > 0
        )
        self.yardstick.discount_residue(seen, term)
        self.schedule.repeat(was_empty & (self.limit.at_limit > 0))
        self.limit.at_limit = self.limit.at_limit * (self.yardstick.obstacle == obstacle)

    @np.errstate(all="ignore")
    def _retune(self, seen: Observation, gap: Array) -> None:
        c, term, yardstick = self._c, self.filter, self.yardstick
        measurements, squares, noise = term.pending, term.squares, term.noise
        term.retune(gap, seen.target, c)
        period = self._close_period(seen, measurements)
        self.pace.retune(period, self.limit.is_free(), self._pace_gains, c)
        if np.count_nonzero(yardstick.evidence) < len(gap):
            jitter = where(measurements == RETUNE, np.sqrt(squares / RETUNE), term.noise)
            yardstick.read_values(seen, abs(self.weight), self.main_loss, term, jitter, c)
        budget = self._retune_limit(period, noise)
        integral = period.integral
        if np.count_nonzero(period.is_collapsing):
            integral = self._rescue(period.is_collapsing, integral)
        self.integrator.rebase(integral, self._unit(period, budget))
        self._derive_gains()

    def _close_period(self, seen: Observation, measurements: Array) -> Period:
        c, term, pace = self._c, self.filter, self.pace
        standing = self.main_loss.update(seen.main, term.count, self._steps, c)
        error, descent = term.error(), self.main_loss.descent()
        # The main loss runs away with the model, as a penalty does that kills every unit.
        is_collapsing = (descent > c.steep) & self.yardstick.has_faded()
        if np.count_nonzero(is_collapsing):
            is_stuck = self._side * error > maximum(0.95 * self._side * pace.baseline, 0)
            is_collapsing &= is_stuck & ~term.has_moved() & ~pace.has_crossed()
        age = self._steps / pace.spacing(c)
        return Period(
            measurements=measurements,
            error=error,
            target=seen.target,
            standing=standing,
            weight=self.weight,
            integral=self.integrator.integral(),
            presence=maximum(maximum(pace.density, c.least_presence), self.observer.has_waited()),
            restraint=self.limit.restraint(descent * ~is_collapsing, age, c),
            is_collapsing=is_collapsing,
            min_weight=self._min_weight,
        )

    def _rescue(self, chosen: Mask | bool, integral: Array) -> Array:
        """Raise these weights to the ratio, without waiting for a measurement."""
        needed = np.clip(self._side * self.yardstick.ratio, self.limit.low, self.limit.high)
        least = abs(needed) * chosen
        self.integrator.weight = where(abs(self.weight) < least, needed, self.weight)
        return where(abs(integral) < least, needed, integral)

    def _retune_limit(self, period: Period, last_noise: Array) -> Array:
        """Set the range of the weights. Returns the budget."""
        c, term, pace, limit = self._c, self.filter, self.pace, self.limit
        # A term that most batches lack needs more weight for the same mean pull.
        yardstick, pressed = self.yardstick, limit.is_pressed(period)
        cut = minimum(period.restraint, maximum(limit.allowance / c.modest, 1))
        ratio = yardstick.ratio / (period.presence * cut)
        is_first_pull = (self._side == 0) & ~pace.has_crossed()
        share = where(is_first_pull, c.pull, 1)
        limit.follow_progress(period, term, pace, c)
        limit.give_way(period, pressed, term, pace, yardstick, share, c)
        limit.watch_noise(period, last_noise, term.noise, ratio, c)
        limit.count_steps(period.measurements * pace.spacing(c), pressed, yardstick.obstacle > 0)

        budget = limit.budget(period, term, yardstick, c) / period.presence
        size, granted = limit.size(pressed, ratio, budget, c), c.given_reach * self._granted
        pull = where(is_first_pull, minimum(size, c.pull * limit.allowance * ratio), size)
        self._set_range(maximum(pull, granted), maximum(size, granted))
        return budget

    def _set_range(self, upwards: Array, downwards: Array) -> None:
        """From the most weight that may pull the term up, and that may push it down."""
        top = minimum(self.limit.ceiling, self._max_weight)
        floor = self._min_weight
        self.limit.low = where(self._side > 0, floor, -maximum(minimum(upwards, top), floor))
        self.limit.high = where(self._side < 0, 0 - floor, maximum(minimum(downwards, top), floor))

    def _within_options(self, weight: Array) -> Array:
        size = minimum(maximum(abs(weight), self._min_weight), self._max_weight)
        return where(self._side == 0, np.sign(weight), self._side) * size + 0.0

    def _unit(self, period: Period, budget: Array) -> Array:
        """A share of the gradient ratio until the target is reached, then the usual weight."""
        c, ratio, unit = self._c, self.yardstick.ratio / period.presence, self.integrator.unit
        # A rare measurement moves the position further, and a model has time to follow all of it.
        first = c.first_unit * np.fmin(ratio, budget) / self.pace.spacing(c)
        acting = period.measurements * (period.is_acting() & self.limit.is_free())
        share = acting / (c.unit_memory * self.pace.time_scale)
        usual = unit + share * (c.unit_share * abs(period.integral) - unit)
        usual = minimum(usual, c.unit_share * (2 * ratio * self.limit.leeway + self._granted))
        is_first = (self._granted == 0) & ~self.pace.has_crossed() & (period.measurements > 0)
        return minimum(where(is_first, first, usual), self._max_weight)

    def _ask(self) -> Mask:
        integrator, is_acting = self.integrator, self.weight != 0
        # The proportional part flickers, and a weight far below its unit has no effect.
        flicker = maximum(abs(self.weight), integrator.unit * is_acting)
        weight = maximum(abs(integrator.integral()), flicker / 3)
        is_needed = is_acting | (self.filter.level * self._side >= 0)
        is_needed |= self.yardstick.evidence == 0  # a slack bound must be ready to bind
        is_blocked = self.yardstick.obstacle > 0
        return self.schedule.ask(self._steps, weight, is_needed, self.limit.at_limit, is_blocked)

    def _derive_gains(self) -> None:
        """They depend only on what a retuning sets, so a checkpoint need not hold them."""
        term = self.filter
        self._filter_gains = term.gains(self._c, self.pace.spacing(self._c))
        self._pace_gains = self.pace.gains(term.noise, term.count, term.scale > 0, self._c)
        self._bounds = self.integrator.bounds(self.limit.low, self.limit.high)

    def _fields(self) -> dict[str, Array]:
        return {name: x for stage in self._stages for name, x in stage.state().items()}

    def _set(self, state: Mapping[str, Array]) -> None:
        for stage in self._stages:
            for name in stage.state().keys() & state.keys():
                setattr(stage, name, state[name])

"""The law's stages, in order."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy import maximum, minimum, where

from setpoint.objective.law._constants import Constants
from setpoint.objective.law._filter import Filter
from setpoint.objective.law._limit import Limit
from setpoint.objective.law._pace import Pace
from setpoint.objective.law._signals import TINY, Array, Condition, Observation
from setpoint.objective.law._stage import Stage


@dataclass(slots=True)
class Integrator(Stage):
    weight: Array
    integral: Array
    unit: Array
    waited: Array


class Law:
    """Steers an array of goals."""

    def __init__(
        self,
        side: Array,
        initial_weight: Array,
        max_weight: Array,
        constants: Constants = Constants(),
    ) -> None:
        n = len(side)
        self.constants = constants
        self.side, self.max_weight, self.granted = side, max_weight, abs(initial_weight)
        self.low, self.high = where(side > 0, 0.0, -np.inf), where(side < 0, 0.0, np.inf)
        self.filter, self.pace = Filter.zeros(n), Pace.zeros(n)
        self.integrator, self.limit = Integrator.zeros(n), Limit.zeros(n)
        self.stages = self.filter, self.pace, self.integrator, self.limit
        self.pace.time_scale = self.pace.time_scale + constants.first_time_scale
        self.integrator.weight = self.integrator.integral = initial_weight + 0.0
        self.integrator.unit = self.granted

    @property
    def weight(self) -> Array:
        return self.integrator.weight

    @property
    def wants_gradients(self):
        return self.limit.since_asked == 0

    def update(self, seen: Observation) -> None:
        c, f, i, l = self.constants, self.filter, self.integrator, self.limit
        with np.errstate(all="ignore"):
            gap = seen.value - seen.target
            i.waited = i.waited + 1
            absent = gap != gap
            before = self.state_dict() if absent.any() else None
            if before is None or not absent.all():
                self._steer(seen, gap)
            if before is not None:
                after = self.state_dict()
                self._load({k: where(absent, before[k], after[k]) for k in before})
            if seen.term_norm is not None:
                l.read_gradients(seen, abs(i.weight), f.level, f.scale, f.count, c)
            size = abs(i.integral) + 0.3 * abs(i.weight)
            since = l.since_asked + 1
            wanted = (i.weight != 0) | (f.level * self.side >= 0)
            due = (since > 3) & (
                (size > 3 * l.asked_weight)
                | (
                    since
                    > where(
                        l.at_limit > 0, 3 + 0.25 * l.at_limit, 4 + f.count * i.waited.clip(1) * 0.7
                    )
                )
                & wanted
            )
            l.since_asked = since * ~due
            l.asked_weight = where(due, size, l.asked_weight)

    def _steer(self, seen: Observation, gap: Array) -> None:
        c, f, p, i, l = self.constants, self.filter, self.pace, self.integrator, self.limit
        f.update(gap, seen.target, 0.2 * p.time_scale, c)
        if not l.distance.all():
            l.read_values(seen, f.level, f.scale, f.count, c)
        if seen.term_norm is not None and False:
            pass
        steps = minimum(i.waited, c.longest_gap)
        steps = where(f.count == 1, 1, steps)
        i.waited = i.waited * 0
        error = np.arcsinh((f.level + f.trim) / f.scale)
        p.baseline = where(f.count == 1, error, p.baseline)
        active = i.weight != 0
        approach = (
            c.approach * minimum(f.count, 2000) * ((p.half_period == 0) & (error * self.side < 0))
        )
        drive, swing = p.update(error, active, l.at_limit < 26, approach, steps, c)

        holding = active & (abs(p.since_crossing) < 3 * p.half_period) & (l.at_limit < 26)
        most = c.most_trim * f.noise * f.scale * minimum(f.noise, 2)
        size = f.scale + abs(f.level)
        widest = (c.outlier + c.outlier_noise * f.noise) * size
        f.trim = np.clip(
            f.trim + holding * c.trim * np.clip(gap, -widest, widest) / (p.time_scale + 100),
            -most,
            most,
        )

        floor = c.first_unit * where(self.granted > 0, self.granted, l.ratio)
        i.unit = i.unit + active * (c.unit_share * abs(i.integral) - i.unit) / (
            c.unit_memory * p.time_scale
        )
        unit = minimum(maximum(i.unit, floor), self.max_weight) + TINY
        position = np.arcsinh(i.integral / unit) + drive
        position = minimum(maximum(position, self.low), self.high)
        ahead = error + c.lead / steps * f.trend / size
        damping = (
            c.noise_damping * f.noise + c.held_damping * (p.time_scale / 100) ** 2
        ) + c.swing_damping * swing
        weight = unit * np.sinh(position + c.proportional * ahead / (damping + abs(ahead)))
        weight = minimum(maximum(weight, self.low), self.high)

        distance = maximum(f.level * np.sign(weight), 0) + TINY
        distance = where(abs(gap) > widest, abs(gap), distance)
        limit = minimum(c.headroom * l.ratio, l.budget / distance)
        limit = maximum(limit, 4 * self.granted)
        limit = minimum(where(l.frozen > 0, minimum(limit, l.asked_weight), limit), self.max_weight)
        clipped = abs(weight) > limit
        position = position - clipped * np.sign(weight) * (abs(drive) + 0.02)
        position = minimum(maximum(position, self.low), self.high)
        i.weight = minimum(maximum(weight, -limit), limit) * (unit > 10 * TINY)
        i.integral = unit * np.sinh(position) * (unit > 10 * TINY)
        held = (abs(weight) > 0.8 * limit) & (weight * f.level > 0) & (limit > 0)
        l.at_limit = where(held, l.at_limit + steps, np.floor(0.95 * l.at_limit))

    def conditions(self) -> list[Condition]:
        l = self.limit
        cause = where(
            l.frozen == 2,
            "standstill",
            where(
                l.frozen == 1,
                "no gradient",
                where(abs(self.weight) > 0.8 * self.max_weight, "max_weight", "gradient"),
            ),
        )
        return [Condition(k if n else None, n) for k, n in zip(cause.tolist(), l.at_limit.tolist())]

    def state_dict(self) -> dict[str, Array]:
        return {k: v for stage in self.stages for k, v in stage.state().items()}

    def _load(self, fields: Mapping[str, Array]) -> None:
        for stage in self.stages:
            for name in stage.state():
                setattr(stage, name, fields[name])

    def load_state_dict(self, fields: Mapping[str, Array]) -> None:
        self._load(fields)
        i = self.integrator
        low, high = maximum(self.low, -self.max_weight), minimum(self.high, self.max_weight)
        i.weight = np.clip(i.weight, low, high)

    def resume(self, weight: Array, steps: Array) -> None:
        i = self.integrator
        low, high = maximum(self.low, -self.max_weight), minimum(self.high, self.max_weight)
        i.weight = i.integral = np.clip(weight, low, high)
        i.unit = self.granted = abs(i.weight)
        self.pace.time_scale = np.clip(steps / 2, self.constants.first_time_scale, 2000)

"""The host's side of an objective or a controller: all state that outlasts a step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from setpoint.objective._history import History
from setpoint.objective._layout import Layout
from setpoint.objective._means import FINITE, GRADIENTS, LOSS, VALUE, Means, cell_count
from setpoint.objective._record import LONGEST_MEAN, TOLERANCE, TOLERANCE_AT_ZERO, Aim, Record
from setpoint.objective._requests import Requests
from setpoint.objective.law import CONTROLLER, Constants, Law, Observation, is_measuring_step
from setpoint.objective.law._constants import NEGLIGIBLE
from setpoint.objective.rules._goals import Goal
from setpoint.objective.rules._rule import Array, Reading, latest
from setpoint.objective.rules._state import Method, first_state
from setpoint.objective.targets._evaluator import SET_WEIGHT, TARGET, Evaluator
from setpoint.objective.targets._ramp import Ramp
from setpoint.objective.targets._target import Target, TargetLike, as_followed

Scale = Literal["gradients", "values", "initial_weight"]
MOST_DRAWN = 32  # elements of a vector goal that have a history
LARGE = 256  # a vector goal with more elements remembers less of each, and in float32


@dataclass
class Course:
    """What is remembered of the scalar terms, or of one vector goal."""

    slots: range
    columns: slice
    history: History
    record: Record

    @classmethod
    def empty(cls, slots: range, columns: slice) -> "Course":
        size = columns.stop - columns.start
        is_large = size > max(LARGE, len(slots))
        blocks, window, dtype = (32, 8, np.float32) if is_large else (256, LONGEST_MEAN, float)
        count = max(len(slots), min(size, MOST_DRAWN))
        drawn = np.linspace(columns.start, columns.stop - 1, count).round().astype(int)
        return cls(slots, columns, History(drawn, blocks, dtype), Record.empty(size, window, dtype))


class Steering:
    """Runs the rules one step behind the model, on every device alike. Arrays are by column.

    Attributes:
        law: Runs all the goals, in the order of `layout.goal_columns`.
        states: The state of each rule in `layout.stateful`, by its slots.
        newest: The last step's measurements, which the rules have yet to read.
        last: The last that was measured before those, of the channels `LOSS`, `VALUE` and `FINITE`.
        weights: What the next call applies. `scheduled` holds those that no feedback moves.
        applied: What was applied to the `newest` measurements.
        targets: Those in force for these measurements. They are `final_targets`, but for `over=`.
        unlogged: The sums, and the counts, of the losses and values that no log has averaged yet.
        warned: By slot, whether the goal has had its warning.
    """

    def __init__(self, layout: Layout, changed_targets: Mapping[int, Target]) -> None:
        """It asks no target, since one may keep state. Call `begin` or `load` next."""
        self.layout, self.steps = layout, 0
        self.evaluator = Evaluator(layout, changed_targets)
        self.ramp, self.requests = Ramp(layout), Requests()
        side, initial, least, most = (
            layout.option(name, 0)[layout.goal_columns]
            for name in ("side", "initial_weight", "min_weight", "max_weight")
        )
        constants = (CONTROLLER if layout.is_controller else Constants()).shared_by(len(side))
        self.law = Law(side, initial, least, most, constants, not layout.is_controller)
        self.states = {
            slots: first_state(rule, layout.names_of(slots)) for rule, slots in layout.stateful
        }
        self.courses = [
            Course.empty(range(x, x + 1), layout.columns_of(x)) for x in layout.vector_slots
        ]
        if layout.scalars:
            self.courses.insert(0, Course.empty(range(layout.scalars), slice(0, layout.scalars)))
        self.newest = Means(np.full(cell_count(layout), np.nan), layout.columns)
        self.last = np.full((GRADIENTS, layout.columns), np.nan)
        self.unlogged = np.zeros((2, FINITE, layout.columns))
        self.warned = np.zeros(len(layout.names), bool)
        self._goals, self._starts = layout.goal_columns, layout.by_column(layout.starts)
        self._sides = layout.by_column(rule.side for rule in layout.rules)
        self._tolerances = layout.option("tolerance", np.nan)
        self.elements = layout.by_column(layout.sizes)
        self.final_targets = self.targets = np.full(layout.columns, np.nan)
        self._gather_weights(self.targets)
        self.applied = self.weights
        # The main gradient's peak is wanted from before a goal's start, too.
        self.requests.ask(layout.goal_slots.tolist())

    def begin(self) -> "Steering":
        """Ask the targets and schedules for the first step."""
        self.final_targets, scheduled = self.evaluator.ask(-1, self.last[VALUE])
        self._gather_weights(scheduled)
        self.targets, self.applied = self.final_targets, self.weights
        return self

    def state(self) -> dict[str, Array]:
        """What a checkpoint needs of every column, beside the rules' states and the courses."""
        return {
            "last_loss": self.last[LOSS],
            "last_value": self.last[VALUE],
            "last_finite": self.last[FINITE],
            "last_target": self.final_targets,
            "applied_weight": self.applied,
            "ramp": self.ramp.state,
        }

    def load(self, steps: int, state: Mapping[str, Array], scheduled: Array) -> None:
        """Go on from a `state`, under the targets and schedules as they are built now."""
        self.steps, self.applied, saved = steps, state["applied_weight"], state["last_target"]
        self.last = np.stack([state["last_loss"], state["last_value"], state["last_finite"]])
        answers = self.evaluator.ask(steps - 1, self.last[VALUE], np.stack([saved, scheduled]))
        self.final_targets = answers[TARGET]
        self.ramp.restore(state["ramp"])
        is_new = self.evaluator.is_constant & (abs(self.final_targets - saved) > 0)
        self.ramp.begin_again(is_new, steps - 1, self.ramp.targets(steps - 1, saved))
        self.targets = self.ramp.targets(steps - 1, self.final_targets)
        self._gather_weights(answers[SET_WEIGHT])

    def set_target(self, slot: int, given: TargetLike) -> None:
        """Follow `given` from the newest measurements on. If it fails, nothing moves."""
        target = as_followed(given, "target", self.layout.shapes[slot])
        evaluator = Evaluator(self.layout, self.evaluator.changed | {slot: target})
        step, final = max(self.steps - 1, 0), self.final_targets.copy()
        evaluator.answer(step, [slot], self.last[VALUE], final)
        if not np.array_equal(final, self.final_targets, equal_nan=True):
            self.ramp.begin_again(self.layout.spans[slot], step, self.targets)
            self.warned[slot] = False
        self.evaluator, self.final_targets = evaluator, final
        self.targets = self.ramp.targets(step, final)

    def shown(self, weights: Array) -> Array:
        """`weights` as the user knows them: a `Controller` gives a bound's size."""
        return abs(weights) if self.layout.is_controller and self.layout.rules[0].side else weights

    def aim(self, course: Course, targets: Array) -> Aim:
        """The course's `targets`, with how far off a term may be and count as met."""
        own, size = course.columns, abs(targets)
        widest = latest(self._by_column(self.law.filter.widest(), np.nan)[own], size)
        # A term that has followed a moving target closely was once this far from where that is now.
        widest = np.fmax(widest, abs(course.record.first_target - targets))
        is_zero = size <= NEGLIGIBLE**2 * widest  # as the law takes it
        usual = np.where(is_zero, TOLERANCE_AT_ZERO * widest, TOLERANCE * np.fmin(size, widest))
        return Aim(targets, self._sides[own], latest(self._tolerances[own], usual))

    def records(self) -> list[Record]:
        """Each course's record, with the newest measurements."""
        values, is_on, records = self.newest.channels()[VALUE], self.steps > self._starts, []
        can_move = self._by_column(~self.law.is_blocked(), True)
        for course in self.courses:
            own, aim = course.columns, self.aim(course, self.targets[course.columns])
            flags = is_on[own], can_move[own]
            records.append(course.record.after(values[own], aim, self.applied[own], *flags))
        return records

    def causes(self) -> np.ndarray:
        """What holds each goal's weight where it is, in the law's words."""
        return self._by_column(self.law.causes(), "")

    def has_gradients(self, slot: int) -> bool:
        """Whether the term's weight has been scaled by a measurement of gradients."""
        for _, slots in self.layout.gradient_entries:
            if slot in slots:
                measured_at = self.states[slots].get("measured_at", np.zeros(len(slots)))
                return not np.isnan(measured_at[slot - slots.start])
        return bool(self._by_column(self.law.has_gradients(), False)[self.layout.spans[slot]].any())

    def scale(self, slot: int) -> Scale | None:
        """Where the scale of the term's weight came from."""
        rule = self.layout.rules[slot]
        is_given = np.any(getattr(rule, "initial_weight", 0))
        if self.has_gradients(slot) and not (is_given and isinstance(rule, Goal)):
            return "gradients"
        if is_given and (isinstance(rule, Goal) or rule.needs_gradients):
            return "initial_weight"
        is_measured = not np.isnan(self.last[VALUE, self.layout.spans[slot]]).all()
        is_steered = isinstance(rule, Goal) and self.steps > rule.start + 1
        return "values" if is_steered and is_measured else None

    def reading(self, means: Means, last: Array, weights: Array, targets: Array) -> Reading:
        """`means` as the rules see them. A main term that they lack counts with its `last` loss."""
        main = math.nan
        for slot in self.layout.main_slots:
            weight, loss = weights.item(slot), last.item(LOSS, slot)
            if weight and loss == loss:
                main = main + weight * loss if main == main else weight * loss
        losses, values, finite = means.channels()[:GRADIENTS]
        norms = means.gradients(self.layout.validated_slots, weights)
        return Reading(self.steps - 1, main, losses, values, finite, weights, targets, *norms)

    def step(self, send: Callable[[], Means]) -> Reading:
        """Move the weights by the newest means, which it returns, and hold those that `send` gives.

        If a target, a rule or `send` fails, nothing moves.
        """
        last = latest(self.newest.channels()[:GRADIENTS], self.last)
        answers = self.evaluator.ask(self.steps, last[VALUE])
        reading = self.reading(self.newest, last, self.applied, answers[TARGET])
        states = self.states.copy()
        for rule, slots in self.layout.stateful:
            if reading.step >= rule.start:
                update = Method(rule, "update", self.layout.names_of(slots))
                states[slots] = update.change(states[slots], reading.select(slots))
        means, applied = send(), self.weights
        self.last, self.states = last, states
        # The law reads `means` at once where there is no device to wait for, and at the first
        # step, since a model can be lost within a few. The second step then has no news for it.
        if self.layout.is_controller or not self.steps:
            applied = self.first_weights(means)
            now = self.reading(means, means.channels(), self.weights, reading.target)
            targets = self._steer(now._replace(step=self.steps))
        elif self.steps == 1:
            targets = self.ramp.targets(self.steps, reading.target)
        else:
            targets = self._steer(reading)
        if self.steps:
            self._remember(reading, self.targets if self.layout.is_controller else targets)
        self.final_targets, self.targets = reading.target, targets
        self.newest, self.applied = means, applied
        self.steps += 1
        goals, starts = self.layout.goal_slots.tolist(), self.layout.starts
        self.requests.ask(x for x in goals if is_measuring_step(self.steps - starts[x]))
        self._gather_weights(answers[SET_WEIGHT])
        return reading

    def first_weights(self, means: Means) -> Array:
        """The weights, where the run's first batch gives one to each bound that it misses."""
        if self.steps or not self.layout.goals:
            return self.weights
        targets = np.where(self.layout.option("over", 0) > 0, np.nan, self.targets)
        seen = self.reading(means, means.channels(), self.weights, targets)._replace(step=0)
        weights = self.weights.copy()
        weights[self._goals] = self.law.first_weight(self._observation(seen, targets))
        return np.where(self._starts == 0, weights, 0.0)

    def _by_column(self, by_goal: np.ndarray, otherwise: object) -> np.ndarray:
        array = np.full(self.layout.columns, otherwise, by_goal.dtype)
        array[self._goals] = by_goal
        return array

    def _steer(self, reading: Reading) -> Array:
        """Show `reading` to the law. Returns the targets in force."""
        self.ramp.notice(reading.step, reading.value)
        targets = self.ramp.targets(self.steps, reading.target)
        if self.layout.goals:
            self.law.update(self._observation(reading, targets))
        return targets

    def _observation(self, reading: Reading, targets: Array) -> Observation:
        value = np.where(reading.step < self._starts, np.nan, reading.value)
        main = reading.main / self.elements  # without gradients, elements share it as their scale
        arrays = [value, targets, reading.loss, main]
        if not np.isnan(reading.term_norm).all():
            arrays += [reading.term_norm, reading.main_norm, reading.parameter_sum]
        return Observation(*[array[self._goals] for array in arrays])

    @np.errstate(over="ignore", invalid="ignore")  # a run may diverge
    def _remember(self, reading: Reading, targets: Array) -> None:
        """Enter the newest measurements in the courses, with the `targets` that they had."""
        self.targets, rows = targets, np.array([reading.value, reading.weight, targets])
        for course, record in zip(self.courses, self.records(), strict=True):
            course.history.add(reading.step, rows)
            course.record = record
        self.unlogged = self.unlogged + sums_and_counts(self.newest)

    def _gather_weights(self, scheduled: Array) -> None:
        # A list, since compiled code branches on it.
        self.switched_on = [self.steps >= start for start in self.layout.starts]
        self.scheduled, weights = scheduled, scheduled.copy()
        weights[self._goals] = self.law.weight
        for slots, state in self.states.items():
            weights[slots.start : slots.stop] = state["weight"]
        self.weights = np.where(self.steps >= self._starts, weights, 0.0)


def sums_and_counts(means: Means) -> Array:
    """What one step adds to `Steering.unlogged`."""
    measured = means.channels()[:FINITE]
    is_known = measured == measured
    return np.array([np.where(is_known, measured, 0.0), is_known])

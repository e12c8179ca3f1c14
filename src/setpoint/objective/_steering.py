"""The host's side of an objective: all state that outlasts a step, in NumPy arrays."""

import math
from typing import Any, NamedTuple

import numpy as np

from setpoint.objective._layout import Layout
from setpoint.objective.law import STANDALONE, Constants, Law, Observation
from setpoint.objective.measure._accumulator import (
    CHANNELS,
    FINITE,
    GRADIENTS,
    LOSS,
    VALUE,
    Transfer,
    gradient_norms,
)
from setpoint.objective.measure._requests import Requests
from setpoint.objective.report._history import History, new_history
from setpoint.objective.rules._rule import Array, Reading, State, latest
from setpoint.objective.rules._state import first_state, next_state
from setpoint.objective.targets._evaluator import SET_WEIGHT, TARGET, Evaluator
from setpoint.objective.targets._ramp import Ramp
from setpoint.objective.targets._target import Target


class Plan(NamedTuple):
    """What a step will change, as far as it depends on the user's targets and rules."""

    reading: Reading
    last: Array
    set_weights: Array
    states: dict[range, State]


class Steering:
    """Runs the rules one step behind the model, on every device alike.

    Arrays are by column. A step replaces them, and never writes into them.

    Attributes:
        law: Runs all the goals, in the order of `layout.goal_columns`.
        states: The state of each rule in `layout.stateful`, by its slots.
        last: The last that was measured of the channels `LOSS`, `VALUE` and `FINITE`.
        weights: What the next call applies.
        applied: What was applied to the measurements `in_flight`.
        targets: Those in force for these measurements. They are `final_targets`, but for `over=`.
        histories: One for the scalars and one for each vector goal, with its columns.
        warned: By slot, whether the goal has been called unreachable.
    """

    def __init__(self, layout: Layout) -> None:
        size = layout.columns
        self.layout = layout
        self.evaluator = Evaluator(layout, {})
        self.ramp = Ramp(layout)
        self.steps = 0
        self.law = new_law(layout)
        self.requests = Requests()
        self.states = {
            slots: first_state(rule, layout.names_of(slots)) for rule, slots in layout.stateful
        }
        self.in_flight = Transfer.empty(layout)
        vectors = [span for span in layout.spans if isinstance(span, slice)]
        self.histories = [(span, new_history(span.stop - span.start)) for span in vectors]
        if layout.scalars:
            self.histories.insert(0, (slice(0, layout.scalars), History(layout.scalars)))
        self.last = np.full((GRADIENTS, size), np.nan)
        self.warned = np.zeros(len(layout.names), bool)
        self._unmeasured = np.full(size, np.nan)
        # Most steps measure every term and no gradient. Bytes are the quickest to compare.
        self._usual_gaps = np.repeat(np.arange(CHANNELS) >= GRADIENTS, size).tobytes()
        self._goals = _as_index(layout.goal_columns)
        self._goal_starts = layout.by_column(layout.starts)[layout.goal_columns]
        slot_of_row = layout.by_column(range(len(layout.names)))[layout.goal_columns]
        self._first_rows = np.searchsorted(slot_of_row, layout.goal_slots)
        self._elements = layout.by_column(map(math.prod, layout.shapes))[layout.goal_columns]
        self._last_start = max((start for start in layout.starts if start < math.inf), default=0)
        self.final_targets, set_weights = self.evaluator.ask(-1, self.values)
        self.targets = self.final_targets
        self.refresh(set_weights)
        self.applied = self.weights
        self._ask_for_gradients()

    @property
    def values(self) -> Array:
        return self.last[VALUE]

    def refresh(self, set_weights: Array) -> None:
        """Derive which terms are switched on, and the weights."""
        # A list, since compiled code branches on it.
        self.switched_on = [self.steps >= start for start in self.layout.starts]
        self._waiting = np.flatnonzero(self.layout.by_column(self.switched_on) == 0)
        self._gather_weights(set_weights)

    def set_target(self, slot: int, target: Target) -> None:
        """Follow `target` from the measurements in flight on. If it fails, nothing moves."""
        evaluator = Evaluator(self.layout, self.evaluator.changed | {slot: target})
        step = max(self.steps - 1, 0)
        final = evaluator.ask_one(slot, step, self.values, self.final_targets)
        if not np.array_equal(final, self.final_targets, equal_nan=True):
            self.ramp.begin_again(self.layout.spans[slot], step, self.targets)
            self.warned[slot] = False
        self.evaluator, self.final_targets = evaluator, final
        self.targets = self.ramp.targets(step, final)

    def shown(self, weights: Array) -> Array:
        """`weights` as the user knows them: a `Controller` gives a bound's size."""
        return abs(weights) if self.layout.is_standalone and self.layout.rules[0].side else weights

    def reading(self, means: Array, sketches: Array, weights: Array) -> Reading:
        """An accumulator's `means` and `sketches` as the rules see them."""
        norms = gradient_norms(means[GRADIENTS:], sketches)
        return self._reading(means, means, weights, self.targets, norms)

    def _reading(
        self, means: Array, last: Array, weights: Array, targets: Array, norms: tuple | None
    ) -> Reading:
        main = math.nan
        for slot in self.layout.main_slots:
            weight, loss = weights.item(slot), last.item(LOSS, slot)
            if weight and loss == loss:
                main = main + weight * loss if main == main else weight * loss
        gradients = norms or (self._unmeasured,) * 3
        terms = means[LOSS], means[VALUE], means[FINITE]
        return Reading(self.steps - 1, main, *terms, weights, targets, *gradients)

    def plan(self) -> Plan:
        """Read the means in flight, and ask the targets and rules. If one fails, nothing moves."""
        means = self.in_flight.array()
        last, norms = means[:GRADIENTS], None
        if np.isnan(means).tobytes() != self._usual_gaps:
            last = latest(last, self.last)
            norms = gradient_norms(means[GRADIENTS:], self.in_flight.sketches())
        answers = self.evaluator.ask(self.steps, last[VALUE])
        reading = self._reading(means, last, self.applied, answers[TARGET], norms)
        states = self.states.copy()
        for rule, slots in self.layout.stateful:
            if reading.step >= rule.start:
                names = self.layout.names_of(slots)
                states[slots] = next_state(rule, names, states[slots], reading.select(slots))
        return Plan(reading, last, answers[SET_WEIGHT], states)

    def advance(self, plan: Plan, transfer: Transfer) -> None:
        """Carry out `plan`, move the goals' weights, and hold `transfer` until the next step."""
        reading, self.last, set_weights, self.states = plan
        seen = reading
        if self.layout.is_standalone:  # there is no device to wait for
            newest = transfer.array()[VALUE]
            seen = reading._replace(step=self.steps, value=newest, loss=newest)
        self.ramp.notice(seen.step, seen.value)
        targets = self.ramp.targets(self.steps, reading.target)
        if self.layout.goals:
            self.law.update(self._observation(seen, targets))
        if self.steps:
            then = self.targets if self.layout.is_standalone else targets
            for span, history in self.histories:
                history.append(reading.value[span], reading.weight[span], then[span])
        self.final_targets, self.targets = reading.target, targets
        self.in_flight, self.applied = transfer, self.weights
        self.steps += 1
        self._ask_for_gradients()
        if self.steps <= self._last_start:
            self.refresh(set_weights)
        else:
            self._gather_weights(set_weights)

    def _observation(self, reading: Reading, targets: Array) -> Observation:
        goals = self._goals
        value, target, loss = reading.value[goals], targets[goals], reading.loss[goals]
        if reading.step < self._last_start:
            value = np.where(reading.step < self._goal_starts, np.nan, value)
        main: Any = reading.main
        if self.layout.vector_slots:  # without gradients, the main loss is their common yardstick
            main = main / self._elements
        if reading.term_norm is self._unmeasured:
            return Observation(value, target, loss, main, None, None, None)
        gradients = reading.term_norm[goals], reading.main_norm[goals], reading.parameter_sum[goals]
        return Observation(value, target, loss, main, *gradients)

    def _ask_for_gradients(self) -> None:
        layout, wanted = self.layout, self.law.wants_gradients
        if np.count_nonzero(wanted):
            slots = layout.goal_slots[wanted[self._first_rows]].tolist()
            self.requests.ask(slot for slot in slots if slot < layout.scalars)
        if self.steps <= self._last_start:
            self.requests.ask(
                x for x in layout.goal_slots.tolist() if layout.starts[x] == self.steps
            )
        # Among many elements one is always asking, so a vector goal goes by the step alone.
        ages = ((slot, self.steps - layout.starts[slot]) for slot in layout.vector_slots)
        self.requests.ask(slot for slot, age in ages if age > 0 and _turn(age) > _turn(age - 1))

    def has_gradient_scale(self) -> Array:
        """By column, whether the weight has been scaled by a measurement of gradients."""
        measured = np.zeros(self.layout.columns)
        measured[self._goals] = self.law.yardstick.main_peak > 0
        for _, slots in self.layout.gradient_entries:
            measured[slots] = ~np.isnan(self.states[slots].get("measured_at", 0.0))
        return measured

    def _gather_weights(self, set_weights: Array) -> None:
        """Join the weights that are set with those that are steered."""
        self.set_weights = set_weights
        weights = set_weights.copy()
        weights[self._goals] = self.law.weight
        for slots, state in self.states.items():
            weights[slots.start : slots.stop] = state["weight"]
        if len(self._waiting):
            weights[self._waiting] = 0.0
        self.weights = weights


def _turn(age: float) -> int:
    """Rises by 1 after eight steps, and later each time that `age` has grown by about 15%."""
    return int(math.log(1 + age / 50, 1.15))


def _as_index(columns: np.ndarray) -> slice | np.ndarray:
    """A slice where one will do, since it copies nothing."""
    is_run = len(columns) and columns[-1] - columns[0] == len(columns) - 1
    return slice(int(columns[0]), int(columns[-1]) + 1) if is_run else columns


def new_law(layout: Layout, constants: Constants | None = None) -> Law:
    """A law for `layout`'s goals that has seen nothing."""
    side, initial, least, most = (
        layout.option(name, 0)[layout.goal_columns]
        for name in ("side", "initial_weight", "min_weight", "max_weight")
    )
    initial = np.where(side < 0, -initial, initial) + 0.0
    usual = STANDALONE if layout.is_standalone else Constants()
    return Law(side, initial, most, (constants or usual).shared_by(len(side)), min_weight=least)

"""The host's side of an objective: all state that outlasts a step, in NumPy arrays."""

import math
from typing import NamedTuple

import numpy as np

from setpoint.objective._questions import SET_WEIGHT, TARGET, Questions
from setpoint.objective._roster import Roster
from setpoint.objective.law import Constants, Law, Observation
from setpoint.objective.measure._channels import gradient_norms
from setpoint.objective.measure._meter import FINITE, GRADIENTS, LOSS, VALUE, Parcel
from setpoint.objective.measure._requests import Requests
from setpoint.objective.report._history import History
from setpoint.objective.rules._rule import Array, Reading, State, latest
from setpoint.objective.rules._state import first_state, next_state


class Plan(NamedTuple):
    """What a step will change, as far as it depends on the user's targets and rules."""

    reading: Reading
    last: Array
    set_weights: Array
    states: dict[range, State]


class Steering:
    """Runs the rules one step behind the model, on every device alike.

    Arrays are by slot. A step replaces them, and never writes into them.

    Attributes:
        law: Runs all the goals, in the order of `roster.goal_slots`.
        states: The state of each rule in `roster.stateful`, by its slots.
        last: The last that was measured of the channels `LOSS`, `VALUE` and `FINITE`.
        weights: What the next call applies.
        applied: What was applied to the measurements `in_flight`.
    """

    def __init__(self, roster: Roster, channels: int) -> None:
        size = len(roster.names)
        self.roster = roster
        self.questions = Questions(roster)
        self.steps = 0
        self.law = new_law(roster)
        self.requests = Requests()
        self.requests.ask(roster.goal_slots[self.law.wants_gradients])
        self.states = {
            slots: first_state(rule, roster.names_of(slots)) for rule, slots in roster.stateful
        }
        self.in_flight = Parcel.empty(channels, size)
        self.history = History(size)
        self.last = np.full((GRADIENTS, size), np.nan)
        self.warned = np.zeros(size, bool)
        self._unmeasured = np.full(size, np.nan)
        # Most steps measure every term and no gradient. Bytes are the quickest to compare.
        self._usual_gaps = np.repeat(np.arange(channels) >= GRADIENTS, size).tobytes()
        self._goal_starts = np.array(roster.starts)[roster.goal_slots]
        self._last_start = max((start for start in roster.starts if start < math.inf), default=0)
        self.targets, set_weights = self.questions.ask(-1, self.values)
        self.refresh(set_weights)
        self.applied = self.weights

    @property
    def losses(self) -> Array:
        return self.last[LOSS]

    @property
    def values(self) -> Array:
        return self.last[VALUE]

    def refresh(self, set_weights: Array) -> None:
        """Derive which terms are switched on, and the weights."""
        # A list, since compiled code branches on it.
        self.switched_on = [self.steps >= start for start in self.roster.starts]
        self._waiting = np.flatnonzero(np.logical_not(self.switched_on))
        self._gather_weights(set_weights)

    def reading(self, means: Array, last: Array, weights: Array, targets: Array) -> Reading:
        """A meter's `means` as the rules see them. `last` stands in for an absent main term."""
        return self._reading(means, last, weights, targets, gradient_norms(means[GRADIENTS:]))

    def _reading(
        self, means: Array, last: Array, weights: Array, targets: Array, norms: tuple | None
    ) -> Reading:
        main = math.nan
        for slot in self.roster.main_slots:
            weight, loss = weights.item(slot), last.item(LOSS, slot)
            if weight and loss == loss:
                main = main + weight * loss if main == main else weight * loss
        gradients = norms or (self._unmeasured,) * 3
        terms = means[LOSS], means[VALUE], means[FINITE]
        return Reading(self.steps - 1, main, *terms, weights, targets, *gradients)

    def plan(self) -> Plan:
        """Open the parcel in flight, and ask the targets and rules. If one fails, nothing moves."""
        means = self.in_flight.array()
        last, norms = means[:GRADIENTS], None
        if np.isnan(means).tobytes() != self._usual_gaps:
            last, norms = latest(last, self.last), gradient_norms(means[GRADIENTS:])
        answers = self.questions.ask(self.steps, last[VALUE])
        reading = self._reading(means, last, self.applied, answers[TARGET], norms)
        states = self.states.copy()
        for rule, slots in self.roster.stateful:
            if reading.step >= rule.start:
                names = self.roster.names_of(slots)
                states[slots] = next_state(rule, names, states[slots], reading.select(slots))
        return Plan(reading, last, answers[SET_WEIGHT], states)

    def advance(self, plan: Plan, parcel: Parcel) -> None:
        """Carry out `plan`, move the goals' weights, and hold `parcel` until the next step."""
        reading, self.last, set_weights, self.states = plan
        if len(self.roster.goal_slots):
            self.law.update(self._observation(reading))
            self.requests.ask(self.roster.goal_slots[self.law.wants_gradients])
        if self.steps:
            self.history.append(reading.value, reading.weight, reading.target)
        self.targets, self.in_flight, self.applied = reading.target, parcel, self.weights
        self.steps += 1
        if self.steps <= self._last_start:
            self.refresh(set_weights)
        else:
            self._gather_weights(set_weights)

    def _observation(self, reading: Reading) -> Observation:
        goals = self.roster.goal_slots
        value, target, loss = reading.value[goals], reading.target[goals], reading.loss[goals]
        if reading.step < self._last_start:
            value[reading.step < self._goal_starts] = np.nan
        if reading.term_norm is self._unmeasured:
            return Observation(value, target, loss, reading.main, None, None, None)
        gradients = reading.term_norm[goals], reading.main_norm[goals], reading.parameter_sum[goals]
        return Observation(value, target, loss, reading.main, *gradients)

    def _gather_weights(self, set_weights: Array) -> None:
        """Join the weights that are set with those that are steered."""
        self.set_weights = set_weights
        weights = set_weights.copy()
        weights[self.roster.goal_slots] = self.law.weight
        for slots, state in self.states.items():
            weights[slots.start : slots.stop] = state["weight"]
        if len(self._waiting):
            weights[self._waiting] = 0.0
        self.weights = weights


def new_law(roster: Roster, constants: Constants | None = None) -> Law:
    """A law for `roster`'s goals that has seen nothing."""
    goals = roster.goals
    return Law(
        np.array([goal.side for goal in goals], float),
        np.array([(goal.side or 1) * goal.initial_weight + 0.0 for goal in goals], float),
        np.array([goal.max_weight for goal in goals], float),
        constants,
    )

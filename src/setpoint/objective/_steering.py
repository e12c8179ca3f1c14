"""The host's side of an objective: all state that outlasts a step, in Python floats."""

import math

from torch import Tensor

from setpoint.objective._roster import Roster
from setpoint.objective._targets import as_finite
from setpoint.objective.measure._meter import GRADIENTS, LOSS, VALUE, Parcel
from setpoint.objective.measure._sketch import pooled_squares
from setpoint.objective.report._history import History
from setpoint.objective.rules._rule import Reading, State


class Steering:
    """Runs the rules one step behind the model, on every device alike. Lists are by slot."""

    def __init__(self, roster: Roster, channels: int) -> None:
        size = len(roster.names)
        self.roster = roster
        self.steps = 0
        self.states: list[State] = [
            state for rule, slots in roster.entries for state in rule.initial_states(len(slots))
        ]
        self.in_flight = Parcel.empty(channels, size)
        self.history = History(size)
        self.losses = [math.nan] * size  # the last that were measured, as are `values`
        self.values = [math.nan] * size
        self.targets = roster.constant_targets()
        self.warned = [False] * size
        self.refresh()
        self.applied = self.weights  # to the measurements in flight

    def refresh(self) -> None:
        """Derive the weights, and which terms are switched on, from the states."""
        self.switched_on = [self.steps >= start for start in self.roster.starts]
        self.waiting = [slot for slot, on in enumerate(self.switched_on) if not on]
        self._derive_weights()

    def _derive_weights(self) -> None:
        self.weights = [state[0] for state in self.states]
        for slot in self.waiting:
            self.weights[slot] = 0.0

    def read(self) -> Reading:
        """Open the parcel in flight and ask the targets. A failing target changes nothing here."""
        losses, values, gradients = split_means(self.in_flight.tensor())
        main = 0.0
        for slot in self.roster.main_slots:
            if (loss := latest(losses[slot], self.losses[slot])) == loss:
                main += abs(self.applied[slot] * loss)
        return Reading(self.steps - 1, losses, values, self._ask_targets(values), gradients, main)

    def advance(self, reading: Reading, parcel: Parcel) -> None:
        """Move the weights on `reading`, and hold `parcel` until the next step."""
        for rule, slots in self.roster.entries:
            rule.advance(self.states, slots, reading)
        if self.steps:
            self.history.append(reading.values, self.applied, reading.targets)
        self.losses = all_latest(reading.losses, self.losses)
        self.values = all_latest(reading.values, self.values)
        self.targets = reading.targets
        self.in_flight, self.applied = parcel, self.weights
        self.steps += 1
        if self.waiting:
            self.refresh()
        else:
            self._derive_weights()

    def _ask_targets(self, values: list[float]) -> list[float]:
        targets = self.roster.constant_targets()
        for target, lookahead, slots in self.roster.questions:
            step, of = self.steps + lookahead, self.roster.references[slots[0]]
            if of is None:
                answer = target.get_target(step=step)
            elif (reference := latest(values[of], self.values[of])) == reference:
                answer = target.get_target(step=step, target_reference_values=reference)
            else:
                continue
            if type(answer) is not float or not math.isfinite(answer):
                answer = as_finite(answer, f"rules[{self.roster.names[slots[0]]!r}].target")
            for slot in slots:
                targets[slot] = answer
        return targets


def split_means(means: Tensor) -> tuple[list[float], list[float], list[list[float]]]:
    """A meter's means as the losses, values and gradients of a `Reading`."""
    gradients = []
    if means.shape[0] > GRADIENTS:
        means, gradients = means[:GRADIENTS], pooled_squares(means[GRADIENTS:])
    rows = means.tolist()
    return rows[LOSS], rows[VALUE], gradients


def latest(new: float, old: float) -> float:
    return new if new == new else old


def all_latest(new: list[float], old: list[float]) -> list[float]:
    return list(map(latest, new, old)) if math.isnan(sum(new)) else new

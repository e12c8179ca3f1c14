"""Constant weights and setpoint behind the `Method` protocol."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from torch import Tensor

import setpoint as sp
from setpoint.objective._steering import new_law
from setpoint.objective.law import Constants

from .task import Goal, Method, Proxy, Score, Task, Terms, differentiable, train


class Fixed:
    """Constant weights. A positive one pushes its term towards the allowed side of a bound."""

    def __init__(self, goals: dict[str, Goal], weights: dict[str, float]) -> None:
        self.weights = {name: goal.sign * weights[name] for name, goal in goals.items()}

    def combine(self, terms: Terms) -> Tensor:
        return terms["main"] + sum(w * differentiable(terms[n]) for n, w in self.weights.items())

    def step(self) -> None:
        pass


class Setpoint:
    """`sp.Objective`, told the targets and nothing else. `constants` are for trying other laws."""

    def __init__(self, goals: dict[str, Goal], constants: Constants | None = None) -> None:
        self.objective = sp.Objective({"main": 1.0} | {n: _rule(g) for n, g in goals.items()})
        if constants:
            steering = self.objective._steering
            steering.law = new_law(steering.layout, constants)

    def combine(self, terms: Terms) -> Tensor:
        return self.objective(
            {
                name: sp.Term(term.loss, measured=term.measured)
                if isinstance(term, Proxy)
                else term
                for name, term in terms.items()
            }
        )

    def step(self) -> None:
        self.objective.step()


def watched_run(
    task: Task, make: Callable[..., Method], *, seed: int = 0, unit: float = 1.0
) -> tuple[Score, bool]:
    """Train once, and also say whether setpoint warned that a goal is unreachable."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sp.SetpointWarning)
        score = train(task, make, seed=seed, unit=unit)
    return score, any("unreachable" in str(warning.message) for warning in caught)


def _rule(goal: Goal) -> sp.AtMost | sp.AtLeast | sp.Hold:
    rule = {"at_most": sp.AtMost, "at_least": sp.AtLeast, "hold": sp.Hold}[goal.kind]
    if goal.relative_to:
        return rule(sp.RelativeTarget(goal.value, of=goal.relative_to))
    if goal.initial is not None:
        return rule(sp.LinearTrajectoryTarget(goal.initial, goal.value, goal.ramp_steps))
    return rule(goal.value)

"""Constant weights and setpoint behind the `Method` protocol."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

import setpoint as sp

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
    """`sp.Objective`, told the targets and nothing else."""

    def __init__(self, goals: dict[str, Goal]) -> None:
        self.objective = sp.Objective({"main": 1.0} | {n: _rule(g) for n, g in goals.items()})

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


class Watched(NamedTuple):
    """How a run ended, and what setpoint said of it."""

    score: Score
    warned: bool  # that a goal is unreachable
    met: bool | None  # the last report calls every goal met or slack; None without a report


def watched_run(
    task: Task, make: Callable[..., Method], *, seed: int = 0, unit: float = 1.0
) -> Watched:
    """Train once."""
    made = []

    def remembered(goals: dict[str, Goal]) -> Method:
        made.append(make(goals))
        return made[-1]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sp.SetpointWarning)
        score = train(task, remembered, seed=seed, unit=unit)
    warned, met = any("unreachable" in str(warning.message) for warning in caught), None
    if isinstance(made[-1], Setpoint):
        report = made[-1].objective.report()
        met = all(report[name].status in ("met", "slack") for name in task.goals)
    return Watched(score, warned, met)


def _rule(goal: Goal) -> sp.AtMost | sp.AtLeast | sp.Hold:
    rule = {"at_most": sp.AtMost, "at_least": sp.AtLeast, "hold": sp.Hold}[goal.kind]
    if goal.relative_to:
        return rule(sp.RelativeTarget(goal.value, of=goal.relative_to))
    if goal.initial is not None:
        return rule(sp.LinearTrajectoryTarget(goal.initial, goal.value, goal.ramp_steps))
    return rule(goal.value)

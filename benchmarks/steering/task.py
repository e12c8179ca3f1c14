"""What a target-tracking task is, and how one training run on it is scored."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from statistics import mean
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor


class Proxy(NamedTuple):
    """A term whose target refers to `measured`, which has no gradient; `loss` stands in for it."""

    loss: Tensor
    measured: Tensor | None  # None on a step that has no new measurement


Terms = Mapping[str, Tensor | Proxy]


def differentiable(term: Tensor | Proxy) -> Tensor:
    """The part of a term that a weight multiplies."""
    return term.loss if isinstance(term, Proxy) else term


def measurement(term: Tensor | Proxy) -> Tensor:
    """The part of a term that a target refers to, detached."""
    return (term.measured if isinstance(term, Proxy) else term).detach()


def scaled(term: Tensor | Proxy, factor: float) -> Tensor | Proxy:
    """A term in other units."""
    if isinstance(term, Proxy):
        return Proxy(term.loss * factor, None if term.measured is None else term.measured * factor)
    return term * factor


@dataclass(frozen=True)
class Goal:
    """`term <kind> value`, or `term <kind> value * relative_to` when that is set.

    Attributes:
        scale: What a miss is a fraction of; by default the target's size. Only the judge uses it.
        initial: Where a moving target starts. It reaches `value` linearly in `ramp_steps` steps.
    """

    kind: Literal["at_most", "at_least", "hold"]
    value: float
    relative_to: str | None = None
    scale: float | None = None
    initial: float | None = None
    ramp_steps: int = 0

    def __post_init__(self) -> None:
        if self.value == 0 and not self.scale:
            raise ValueError("A target of 0 needs a `scale` to judge a miss by.")
        if (self.initial is None) != (self.ramp_steps == 0):
            raise ValueError("A moving target needs both `initial` and `ramp_steps`.")
        if self.initial is not None and self.relative_to:
            raise ValueError("A target can move or be relative, but not both.")

    @property
    def sign(self) -> float:
        """The direction in which a positive weight pushes the term: 1 is down."""
        return -1.0 if self.kind == "at_least" else 1.0

    def target(self, values: Mapping[str, float], step: float = math.inf) -> float:
        """The target at `step`, by default the final one, given the terms' values."""
        if self.relative_to:
            return self.value * values[self.relative_to]
        if self.initial is not None and step < self.ramp_steps:
            return self.initial + (self.value - self.initial) * step / self.ramp_steps
        return self.value

    def error(self, name: str, values: Mapping[str, float]) -> float:
        """How far the term is above its final target, as a fraction of the scale."""
        target = self.target(values)
        return (values[name] - target) / (self.scale or abs(target))


@dataclass
class Run:
    """One freshly initialised model. Both callables return "main" and every goal's term."""

    optimizer: torch.optim.Optimizer
    batch_terms: Callable[[], Terms]
    full_terms: Callable[[], Terms]
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None


@dataclass(frozen=True)
class Task:
    """Minimise "main" subject to `goals`. Every goal binds: it is missed with its weight at 0.

    Attributes:
        steps: How often the method and the scheduler step.
        updates_per_step: Optimizer steps for each of those, as on one rollout in PPO.
        inserted: Further steps that make up for an event. The scheduler waits during them.
    """

    name: str
    steps: int
    goals: dict[str, Goal]
    start: Callable[[], Run]
    updates_per_step: int = 1
    inserted: range = range(0)

    def __post_init__(self) -> None:
        if any(goal.ramp_steps > 0.9 * self.steps for goal in self.goals.values()):
            raise ValueError(f"{self.name}: a moving target must stop before the last tenth.")


class Method(Protocol):
    """A way of weighting terms, built anew for each run from the goals."""

    def combine(self, terms: Terms) -> Tensor: ...

    def step(self) -> None: ...


@dataclass(frozen=True)
class Score:
    """Where a run ended: means over ten checkpoints in its last tenth, each on all the data."""

    miss: float  # the worst goal's |reached - target| / scale
    main: float
    reached: dict[str, float]  # each term's measurement
    proxies: dict[str, float] = field(default_factory=dict)  # the loss of each `Proxy`


DIVERGED = Score(math.inf, math.inf, {})


def train(
    task: Task, make: Callable[[dict[str, Goal]], Method], *, seed: int = 0, unit: float = 1.0
) -> Score:
    """Train once. The method sees each goal's term, and its target, multiplied by `unit`."""
    torch.manual_seed(seed)
    run = task.start()
    method = make(_goals_in(unit, task.goals))
    steps = task.steps + len(task.inserted)
    checkpoints = {steps - 1 - i * (task.steps // 100) for i in range(10)}
    reached, proxies = [], []

    def differentiate() -> Tensor:
        terms = run.batch_terms().items()
        loss = method.combine({n: scaled(v, unit) if n in task.goals else v for n, v in terms})
        run.optimizer.zero_grad()
        loss.backward()
        return loss

    for step in range(steps):
        for _ in range(task.updates_per_step):
            if isinstance(run.optimizer, torch.optim.LBFGS):
                loss = run.optimizer.step(differentiate)
            else:  # a hook that clips the gradients needs them before the step
                loss = differentiate()
                run.optimizer.step()
            if not loss.isfinite():
                return DIVERGED
        method.step()
        if run.scheduler is not None and step not in task.inserted:
            run.scheduler.step()
        if step in checkpoints:
            terms = run.full_terms().items()
            reached.append({n: measurement(v).item() for n, v in terms})
            proxies.append({n: v.loss.item() for n, v in terms if isinstance(v, Proxy)})
    values = _means(reached)
    if not all(map(math.isfinite, values.values())):
        return DIVERGED
    miss = max(abs(goal.error(name, values)) for name, goal in task.goals.items())
    return Score(miss, values["main"], values, _means(proxies))


def _means(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: mean(row[name] for row in rows) for name in rows[0]}


def _goals_in(unit: float, goals: dict[str, Goal]) -> dict[str, Goal]:
    return {
        name: replace(
            goal,
            # A ratio between two goals' terms has no unit, since both are scaled.
            value=goal.value * (1.0 if goal.relative_to in goals else unit),
            scale=goal.scale and goal.scale * unit,
            initial=goal.initial and goal.initial * unit,
        )
        for name, goal in goals.items()
    }

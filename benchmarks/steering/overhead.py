"""Time what setpoint and Cooper's nuPI each add to a plain weighted sum."""

from __future__ import annotations

import math
import platform
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from unittest.mock import patch

import cooper
import torch
from cooper.optim import SimultaneousOptimizer, nuPI
from torch import Tensor

import setpoint as sp
from benchmarks.pages import write_block

from .swept import RESULTS
from .tables import PAGE, markdown

GOAL_COUNTS = (1, 4, 32)
ELEMENT_COUNTS = (32, 1024, 10_000)
ROUNDS = 21
STEPS = 200
VECTOR = "elements"
BRIEF = 0, 3, 4, 6  # the columns that the manual shows
METHOD = f"""
CPU time of one step in µs, on one thread: the median of {ROUNDS} interleaved rounds of {STEPS}
steps (torch {torch.__version__}, {platform.machine()}). The terms are leaf tensors that
scatter about their targets, so no model is timed. Every step includes `backward()`. In the rows of
elements, all goals are one tensor and one vector goal.

- The plain sum is written both as `main + sum(w * term)` and as one stacked product. Added time
  is counted from the faster of the two.
- setpoint is `objective(terms)` and `objective.step()`, with one `AtMost` for each goal. Its
  measurements of gradients are switched off, since their cost is that of a model's backward pass.
  The last column has them on, as by default, on these leaves.
- Cooper is used as its README shows: `SimultaneousOptimizer.roll()` with `nuPI` as the dual
  optimizer, at the default `Kp=0`. All goals share one vector constraint, and the primal
  optimizer does nothing.
- Bare nuPI leaves out the rest of Cooper: a hand-written stacked Lagrangian on one tensor of
  multipliers, then `step()`, `zero_grad()` and a clamp at 0.
"""

Step = Callable[[dict[str, Tensor]], object]
Shapes = dict[str, tuple[int, ...]]  # of the goals' terms


def _joined(terms: dict[str, Tensor], shapes: Shapes) -> Tensor:
    """The goals' terms as one vector."""
    return terms[VECTOR] if VECTOR in shapes else torch.stack([terms[name] for name in shapes])


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _looped_sum(shapes: Shapes) -> Step:
    if VECTOR in shapes:
        return lambda terms: (terms["main"] + (0.5 * terms[VECTOR]).sum()).backward()
    return lambda terms: (terms["main"] + sum(0.5 * terms[name] for name in shapes)).backward()


def _stacked_sum(shapes: Shapes) -> Step:
    weights = torch.full((_size(shapes) + (VECTOR not in shapes),), 0.5)
    if VECTOR in shapes:
        return lambda terms: (terms["main"] + weights @ terms[VECTOR]).backward()
    return lambda terms: (weights @ torch.stack(list(terms.values()))).backward()


def _setpoint(shapes: Shapes) -> Step:
    goals = {name: sp.AtMost(1.0, shape=shape) for name, shape in shapes.items()}
    objective = sp.Objective({"main": 1.0} | goals)

    def step(terms: dict[str, Tensor]) -> None:
        objective(terms).backward()
        objective.step()

    return step


class _Problem(cooper.ConstrainedMinimizationProblem):
    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.shapes, self.targets = shapes, torch.ones(_size(shapes))
        self.budgets = cooper.Constraint(
            cooper.ConstraintType.INEQUALITY,
            multiplier=cooper.multipliers.DenseMultiplier(_size(shapes)),
        )

    def compute_cmp_state(self, terms: dict[str, Tensor]) -> cooper.CMPState:
        violations = _joined(terms, self.shapes) - self.targets
        observed = {self.budgets: cooper.ConstraintState(violations)}
        return cooper.CMPState(terms["main"], observed)


class _NoOptimizer:
    def zero_grad(self, set_to_none: bool) -> None:
        pass

    def step(self) -> None:
        pass


def _cooper(shapes: Shapes) -> Step:
    problem = _Problem(shapes)
    dual = nuPI(problem.dual_parameters(), lr=0.01, maximize=True)
    optimizer = SimultaneousOptimizer(problem, [_NoOptimizer()], dual)
    return lambda terms: optimizer.roll({"terms": terms})


def _bare_nupi(shapes: Shapes) -> Step:
    multipliers, targets = torch.zeros(_size(shapes), requires_grad=True), torch.ones(_size(shapes))
    dual = nuPI([multipliers], lr=0.01, maximize=True)

    def step(terms: dict[str, Tensor]) -> None:
        violations = _joined(terms, shapes) - targets
        (terms["main"] + multipliers @ violations).backward()
        dual.step()
        dual.zero_grad()
        multipliers.data.clamp_(min=0)

    return step


def _microseconds(step: Step, batches: list[dict[str, Tensor]]) -> float:
    start = time.process_time()
    for terms in batches:
        step(terms)
    return (time.process_time() - start) / len(batches) * 1e6


def _without_gradients(timer: Callable[[], float]) -> float:
    with patch("setpoint.objective._objective.record_gradients", lambda *_: None):
        return timer()


def _row(label: str, shapes: Shapes) -> list[object]:
    all_shapes: Shapes = {"main": (), **shapes}
    batches = [
        {name: (1 + 0.1 * torch.randn(x)).requires_grad_() for name, x in all_shapes.items()}
        for _ in range(STEPS)
    ]
    makers = _looped_sum, _stacked_sum, _setpoint, _cooper, _bare_nupi, _setpoint
    timers = [partial(_microseconds, make(shapes), batches) for make in makers]
    timers[2] = partial(_without_gradients, timers[2])
    _warm_up, *rounds = ([timer() for timer in timers] for _ in range(ROUNDS + 1))
    looped, stacked, *totals = map(median, zip(*rounds, strict=True))
    ours, *peers, measuring = (total - min(looped, stacked) for total in totals)
    ratios = [f"{ours / peer:.2f}" for peer in peers]
    return [label, *map(round, (looped, stacked, ours, *peers)), *ratios, round(measuring)]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    header = ["Goals", "Looped sum", "Stacked sum", "setpoint adds", "Cooper adds"]
    header += ["Bare nuPI adds", "setpoint / Cooper", "setpoint / bare nuPI"]
    header += ["setpoint with gradients adds"]
    rows = [_row(str(n), {f"term_{i}": () for i in range(n)}) for n in GOAL_COUNTS]
    rows += [_row(f"{n:,} elements", {VECTOR: (n,)}) for n in ELEMENT_COUNTS]
    text = markdown(header, rows) + METHOD
    (RESULTS / "overhead.md").write_text(text)
    brief = [[row[i] for i in BRIEF] for row in (header, *rows)]
    write_block(PAGE, "overhead", markdown(brief[0], brief[1:]))
    print(text)


if __name__ == "__main__":
    main()

"""Time `Tune` against constant weights: python -m benchmarks.tuning.cost"""

import time
from collections.abc import Callable
from itertools import islice
from statistics import fmean

import torch

import setpoint as sp

from . import development, judging, results
from .task import Task, steps

TURN = 50  # steps. The runs take turns, so that other work on the machine slows them all alike.


class PlainSum:
    """Stands for a loop that has no objective."""

    def __init__(self, weights: dict[str, float]) -> None:
        self.weights = weights

    def __call__(self, terms: dict, **_: object) -> torch.Tensor:
        return sum(self.weights[name] * term for name, term in terms.items())

    def step(self) -> None:
        pass


def step_times(build: Callable[[int], Task]) -> list[float]:
    """A step's mean CPU seconds under a plain sum, constant weights in an objective, and `Tune`."""
    task = build(0)
    constant = {"main": 1.0} | {name: 10.0**centre for name, centre in task.centre.items()}
    tuned = {"main": 1.0} | {name: sp.Tune() for name in task.centre}
    objectives = PlainSum(constant), sp.Objective(constant), sp.Objective(tuned)
    runs, seconds = [steps(build(0), objective) for objective in objectives], [0.0] * 3
    for _ in range(0, task.steps, TURN):
        for i, run in enumerate(runs):
            started = time.process_time()
            list(islice(run, TURN))
            seconds[i] += time.process_time() - started
    return [x / task.steps for x in seconds]


def main() -> None:
    torch.set_num_threads(1)
    step_times(development.TASKS[0])  # torch imports much at its first optimizer step
    lines = [
        "# The cost of Tune\n",
        "| Task | A plain step, in ms | Time over constant weights | Time over a plain sum |",
        "| --- | ---: | ---: | ---: |",
    ]
    ratios = []
    for task in development.TASKS + judging.TASKS:
        plain, constant, tuned = step_times(task)
        ratios.append((tuned / constant, tuned / plain))
        cells = (f"{x:.2f}" for x in (1000 * plain, *ratios[-1]))
        lines.append(f"| {task.__name__} | {' | '.join(cells)} |")
    means = (f"{fmean(column):.2f}" for column in zip(*ratios, strict=True))
    lines.append(f"| **Mean** | | {' | '.join(means)} |")
    results.FILE.with_name("cost.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

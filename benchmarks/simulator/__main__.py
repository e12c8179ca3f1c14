"""Fit the control law's constants, or measure what each of its mechanisms is worth."""

from __future__ import annotations

import argparse
from dataclasses import asdict, replace
from multiprocessing.pool import Pool

import cma
import numpy as np
import torch

from benchmarks.pages import write_block
from benchmarks.steering.tables import markdown
from setpoint.objective.law import CONTROLLER, Constants

from . import scores

POPULATION = 16
PLANTS = [(100, 100), (160, 400)]  # how many, and their measurements
FIRST_SEED = 3  # the benchmark judges on the seeds below it
ABLATION_SEEDS = {"calm": 1, "validation": 1}  # for each of these events
PRIOR = 0.004  # the cost of moving a constant e-fold, which holds the idle ones still
ABLATIONS: dict[str, dict[str, float]] = {
    "Nothing": {},
    "The filter's averaging": {"lag": 0},
    "The time scale's shrinking": {"shrinkage": 0},
    "The band that follows the swing": {"swing_band": 0},
    "Urgency": {"horizon": 0},
    "The proportional part": {"proportional": 0},
    "A missed bound's first weight": {"first_batch": 0, "first_allowance": 0},
    "The gentle first ascent": {"first_ascent": 1},
    "Patience with a closing gap": {"patience": 0},
    "The allowance's giving way": {"give": 0},
    "The whole limit": {"least_allowance": 1e9, "most_allowance": 1e9, "budget": 1e9},
}


def fit(workers: Pool, args: argparse.Namespace) -> None:
    """CMA-ES on the logarithms. Each generation meets other problems, and all of it the same."""
    present = CONTROLLER if args.controller else Constants()
    names = args.constants or [name for name, x in asdict(present).items() if x]
    first = np.log([getattr(present, name) for name in names])

    def constants(logs: np.ndarray) -> Constants:
        return replace(present, **dict(zip(names, np.exp(logs).tolist(), strict=True)))

    options = {"popsize": POPULATION, "seed": 1, "verbose": -9, "CMA_diagonal": True}
    search = cma.CMAEvolutionStrategy(first, args.sigma, options)
    rng, means = np.random.default_rng(0), []
    for generation in range(args.generations):
        logs = search.ask()
        candidates = [constants(x) for x in logs]
        if args.controller:
            short, long = (scores.standalone(candidates, *size, generation) for size in PLANTS)
            cost = _soft(short) + 3 * _soft(long) + _soft(scores.bandits(candidates, generation))
            exact = scores.exact(candidates)
            cost += 4 * _soft(exact) + 0.3 * np.log(exact.max(0).clip(1))
            cost += _soft(scores.policies(candidates, generation))
        else:
            tasks = rng.choice(args.tasks, args.runs, replace=False).tolist()
            runs = [(name, int(rng.integers(FIRST_SEED, 1000)), "calm") for name in tasks]
            closed, real = _shortfalls(workers, candidates, runs)
            cost = 0.5 * _soft(closed) + (_soft(real) if runs else 0)
        search.tell(logs, (cost + PRIOR * ((logs - first) ** 2).sum(1)).tolist())
        means.append(search.mean.copy())
        best = asdict(constants(np.mean(means[-4:], 0)))
        found = " ".join(f"{name}={best[name]:.3g}" for name in names)
        print(f"{generation}: cost {cost.mean():.3f}, {found}", flush=True)


def ablate(workers: Pool, args: argparse.Namespace) -> None:
    candidates = [replace(Constants(), **change) for change in ABLATIONS.values()]
    runs = [
        (name, FIRST_SEED + seed, event)
        for event, seeds in ABLATION_SEEDS.items()
        for name in args.tasks
        for seed in range(seeds)
    ]
    closed, real = _shortfalls(workers, candidates, runs)
    columns = {f"Closed forms ({len(closed)})": (closed <= 1).sum(0)}
    for event in ABLATION_SEEDS:
        chosen = real[[run[2] == event for run in runs]]
        columns[f"Real, `{event}` ({len(chosen)})"] = (chosen <= 1).sum(0)
    table = markdown(["Left out", *columns], zip(ABLATIONS, *columns.values(), strict=True))
    write_block("control-law.md", "ablation", table)
    print(table)


def _shortfalls(
    workers: Pool, candidates: list[Constants], runs: list[tuple[str, int, str]]
) -> tuple[np.ndarray, np.ndarray]:
    closed = workers.apply_async(scores.closed_form, (candidates,))
    real = workers.starmap(scores.real, [(candidates, *run) for run in runs], 1)
    return closed.get(), np.reshape(real, (len(runs), len(candidates)))


def _soft(shortfalls: np.ndarray) -> np.ndarray:
    """A smooth share of the runs that miss, with a little more for those that miss by far."""
    misses = shortfalls**2.5 / (shortfalls**2.5 + 1)
    return (misses + 0.3 * shortfalls / (shortfalls + 10)).mean(0)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.simulator", description=__doc__)
    parser.add_argument("command", choices=["fit", "ablate"])
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    short = [name for name, task in scores.TASKS.items() if task.steps <= 1500]
    parser.add_argument("--tasks", nargs="+", default=short, help="development tasks")
    parser.add_argument("--runs", type=int, default=14, help="real runs for each candidate")
    parser.add_argument("--constants", nargs="+", help="by default all")
    parser.add_argument("--controller", action="store_true", help="fit a Controller's constants")
    parser.add_argument("--generations", type=int, default=20)
    parser.add_argument("--sigma", type=float, default=0.3, help="the first step, in e-folds")
    args = parser.parse_args()
    with Pool(args.jobs, torch.set_num_threads, (1,)) as workers:
        {"fit": fit, "ablate": ablate}[args.command](workers, args)


if __name__ == "__main__":
    main()

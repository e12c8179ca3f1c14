"""The stored runs, and the figures that come of them."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, median

from . import development, judging
from .methods import METHODS, SWEEP, TUNE, ZERO, best

FILE = Path(__file__).parent / "results" / "runs.jsonl"
SUMMARY = FILE.with_name("summary.md")
TEN, SIX = ([task.__name__ for task in x.TASKS] for x in (development, judging))
SEEDS = (0, 1, 2)
HEADLINE = (SWEEP, TUNE, "Two-run sweep", "Share(0.3)")
Runs = dict[tuple[str, str, int], list[dict]]  # by task, method and seed


def load() -> Runs:
    lines = FILE.read_text().splitlines() if FILE.exists() else []
    return {tuple(key): runs for *key, runs in map(json.loads, lines)}


def save(runs: Runs) -> None:
    FILE.write_text("".join(json.dumps([*key, runs[key]]) + "\n" for key in sorted(runs)))


def test_losses(runs: Runs, task: str, method: str) -> list[float]:
    """For each seed, the test loss of the run that the method would keep."""
    return [best(runs[task, method, seed])["test"] for seed in SEEDS]


def gain(runs: Runs, task: str, method: str) -> float:
    """How far the mean test loss falls from that at weight 0, as a share of the sweep's fall."""
    zero, swept, own = (fmean(test_losses(runs, task, x)) for x in (ZERO, SWEEP, method))
    return (zero - own) / (zero - swept)


def worst(runs: Runs, task: str, method: str) -> float:
    """The highest test loss of any seed, as a multiple of that seed's at weight 0."""
    pairs = zip(test_losses(runs, task, method), test_losses(runs, task, ZERO), strict=True)
    return max(own / zero for own, zero in pairs)


def cost(runs: Runs, task: str, method: str) -> float:
    """CPU time, in runs with constant weights. It is the median over the seeds."""
    own, plain = (
        median(sum(run["seconds"] for run in runs[task, x, seed]) for seed in SEEDS)
        for x in (method, "Equal weights")
    )
    return own / plain


def by_method(runs: Runs, methods: Iterable[str]) -> str:
    lines = [
        "| Method | Gain, ten tasks | Gain, six tasks | Worst run | Cost, in runs |",
        "| --- | ---: | ---: | ---: | ---: |",
    ]
    for method in methods:
        ten, six = (fmean(gain(runs, task, method) for task in tasks) for tasks in (TEN, SIX))
        highest = max(worst(runs, task, method) for task in TEN + SIX)
        time = fmean(cost(runs, task, method) for task in TEN + SIX)
        lines.append(f"| {method} | {ten:.0%} | {six:.0%} | {highest:.2f} | {time:.1f} |")
    return "\n".join(lines)


def by_task(runs: Runs) -> str:
    lines = [
        "| Task | Weight 0 | Sweep | Tune | Tune's gain | Worst run | Cost, in runs |",
        "| --- | ---: | ---: | ---: | ---: | ---: | ---: |",
    ]
    for task in TEN + SIX:
        cells = [f"{fmean(test_losses(runs, task, x)):.4g}" for x in (ZERO, SWEEP, TUNE)]
        cells += [f"{gain(runs, task, TUNE):.0%}"]
        cells += [f"{figure(runs, task, TUNE):.2f}" for figure in (worst, cost)]
        lines.append(f"| {task} | {' | '.join(cells)} |")
    return "\n".join(lines)


def summary(runs: Runs) -> str:
    methods = by_method(runs, list(METHODS)[1:])
    return f"# Results\n\n{methods}\n\nMean test losses:\n\n{by_task(runs)}\n"

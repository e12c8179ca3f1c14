"""The stored runs, and the figures that come of them."""

import json
from itertools import product
from pathlib import Path
from statistics import fmean

from . import development, judging
from .methods import METHODS, SWEEP, TUNE, ZERO, best

FILE = Path(__file__).parent / "results" / "runs.jsonl"
SUMMARY = FILE.with_name("summary.md")
TEN, SIX = ([task.__name__ for task in x.TASKS] for x in (development, judging))
SEEDS = (0, 1, 2)  # those that `Tune` was designed and changed on
FRESH_SEEDS = (3, 4, 5)  # first run once the rule was final, on the six tasks
HEADLINE = (SWEEP, TUNE, "Two-run sweep", "Share(0.3)")  # the methods that have fresh seeds
Seeds = tuple[int, ...]
Runs = dict[tuple[str, str, int], list[dict]]  # by task, method and seed


def wanted() -> list[tuple[str, str, int]]:
    return [*product(TEN + SIX, METHODS, SEEDS), *product(SIX, (ZERO, *HEADLINE), FRESH_SEEDS)]


def load() -> Runs:
    lines = FILE.read_text().splitlines() if FILE.exists() else []
    return {tuple(key): runs for *key, runs in map(json.loads, lines)}


def save(runs: Runs) -> None:
    FILE.write_text("".join(json.dumps([*key, runs[key]]) + "\n" for key in sorted(runs)))


def test_losses(runs: Runs, task: str, method: str, seeds: Seeds) -> list[float]:
    """For each seed, the test loss of the run that the method would keep."""
    return [best(runs[task, method, seed])["test"] for seed in seeds]


def gain(runs: Runs, task: str, method: str, seeds: Seeds) -> float:
    """How far the mean test loss falls from that at weight 0, as a share of the sweep's fall."""
    zero, swept, own = (fmean(test_losses(runs, task, x, seeds)) for x in (ZERO, SWEEP, method))
    return (zero - own) / (zero - swept)


def worst(runs: Runs, task: str, method: str, seeds: Seeds) -> float:
    """The highest test loss of any seed, as a multiple of that seed's at weight 0."""
    own, zero = (test_losses(runs, task, x, seeds) for x in (method, ZERO))
    return max(x / y for x, y in zip(own, zero, strict=True))


def by_method(runs: Runs, methods: list[str], groups: dict[str, tuple[list[str], Seeds]]) -> str:
    """A column of gains for each group of tasks and seeds."""
    lines = [
        f"| Method | {' | '.join(groups)} | Worst run | Runs |",
        "| --- |" + " ---: |" * (len(groups) + 2),
    ]
    for method in methods:
        cells, highest, counts = [], 0.0, []
        for tasks, seeds in groups.values():
            cells.append(f"{fmean(gain(runs, task, method, seeds) for task in tasks):.0%}")
            highest = max(highest, *(worst(runs, task, method, seeds) for task in tasks))
            counts += [len(runs[task, method, seeds[0]]) for task in tasks]
        count = " to ".join(map(str, sorted({min(counts), max(counts)})))
        lines.append(f"| {method} | {' | '.join(cells)} | {highest:.2f} | {count} |")
    return "\n".join(lines)


def by_task(runs: Runs, tasks: list[str], seeds: Seeds) -> str:
    lines = [
        "| Task | Weight 0 | Sweep | Tune | Tune's gain | Worst run |",
        "| --- | ---: | ---: | ---: | ---: | ---: |",
    ]
    for task in tasks:
        cells = [f"{fmean(test_losses(runs, task, x, seeds)):.4g}" for x in (ZERO, SWEEP, TUNE)]
        cells += [f"{gain(runs, task, TUNE, seeds):.0%}", f"{worst(runs, task, TUNE, seeds):.2f}"]
        lines.append(f"| {task} | {' | '.join(cells)} |")
    return "\n".join(lines)


def headline(runs: Runs) -> str:
    groups = {"Gain, six tasks, fresh seeds": (SIX, FRESH_SEEDS), "Gain, ten tasks": (TEN, SEEDS)}
    return by_method(runs, list(HEADLINE), groups)


def summary(runs: Runs) -> str:
    groups = {"Gain, ten tasks": (TEN, SEEDS), "Gain, six tasks": (SIX, SEEDS)}
    parts = [
        "# Results",
        f"## Mean test losses on the fresh seeds, {FRESH_SEEDS}",
        by_task(runs, SIX, FRESH_SEEDS),
        f"## Mean test losses on the seeds that shaped Tune, {SEEDS}",
        by_task(runs, TEN + SIX, SEEDS),
        "## Every method on those seeds",
        by_method(runs, list(METHODS)[1:], groups),
    ]
    return "\n\n".join(parts) + "\n"

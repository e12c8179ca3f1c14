"""The stored runs, and the figures that come of them."""

import json
from pathlib import Path
from statistics import fmean

from .methods import SWEEP, ZERO, best

FILE = Path(__file__).parent / "results" / "runs.jsonl"
SEEDS = (0, 1, 2)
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

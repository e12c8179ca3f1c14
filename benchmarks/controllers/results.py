"""The stored curves: one line of JSON for each run."""

import json
from pathlib import Path

import numpy as np
import torch

from .cases import Log

PATH = Path(__file__).with_name("results.jsonl")

Runs = dict[tuple[str, str, int], Log]  # by example, arm and seed

_rounded = np.vectorize(lambda number: float(f"{number:.4g}"))


def load_runs(path: Path = PATH) -> Runs:
    lines = path.read_text().splitlines() if path.exists() else []
    return {
        (name, arm, seed): {key: torch.tensor(curve) for key, curve in log.items()}
        for name, arm, seed, log in map(json.loads, lines)
    }


def save_runs(runs: Runs, path: Path = PATH) -> None:
    rows = (
        [*run, {key: _rounded(np.asarray(curve)).tolist() for key, curve in runs[run].items()}]
        for run in sorted(runs)
    )
    path.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))

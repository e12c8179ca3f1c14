"""The stored outcome of each task's sweep, which every other run is judged against."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from .methods import Fixed
from .task import Score, Task, train

RESULTS = Path(__file__).parent / "results"
SEEDS = (0, 1, 2)
_FILE = RESULTS / "swept.json"


@dataclass(frozen=True)
class Swept:
    """The best constant weights on seed 0, and how a run with them ends on each seed."""

    weights: dict[str, float]  # negative where a held term must be pulled up
    runs: int  # the training runs that the sweep needed, or 0 if the weights came with the task
    scores: list[Score]


def constant_run(task: Task, weights: dict[str, float], seed: int = 0) -> Score:
    """Train once with constant weights."""
    return train(task, lambda goals: Fixed(goals, weights), seed=seed)


def load_swept(task: Task) -> Swept:
    """Read a task's stored sweep."""
    stored = json.loads(_FILE.read_text())[task.name]
    return Swept(stored["weights"], stored["runs"], [Score(**s) for s in stored["scores"]])


def swept_score(task: Task, seed: int) -> Score:
    """How the swept weights' run ends on a seed. It is trained if that seed is not stored."""
    swept = load_swept(task)
    stored = seed < len(swept.scores)
    return swept.scores[seed] if stored else constant_run(task, swept.weights, seed)


def save_swept(task: Task, swept: Swept) -> None:
    """Store a task's sweep, to six digits and one task to a line."""
    stored = json.loads(_FILE.read_text())
    stored[task.name] = json.loads(
        json.dumps(asdict(swept)), parse_float=lambda text: float(f"{float(text):.6g}")
    )
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in stored.items()]
    _FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")

"""Cross a task with an event: did the run land, and if not, did it ruin the model?"""

from __future__ import annotations

import csv
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from itertools import product

import torch

from .events import EVENTS
from .judge import TOLERANCE, Verdict, compare, ruined
from .methods import Setpoint, watched_run
from .swept import RESULTS, constant_run, load_swept, swept_score
from .task import Method, Score, Task

_COLUMNS = ("task", "event", "seed", "miss", "excess", "ruined", "warned")


@dataclass(frozen=True)
class Crossing:
    """The verdict on one run of a task under an event."""

    task: str
    event: str
    seed: int
    verdict: Verdict
    ruined: bool  # and the swept weights survive the same event
    warned: bool  # that a goal is unreachable

    def __str__(self) -> str:
        ending = "RUINED" if self.ruined else "landed" if self.verdict.landed else "missed"
        return (
            f"{self.task:24}{self.event:18} seed {self.seed}  miss {self.verdict.miss:7.1%}  "
            f"excess {self.verdict.excess:7.1%}  {ending}{', warned' if self.warned else ''}"
        )


def cross(
    task: Task, event: str = "calm", seed: int = 0, make: Callable[..., Method] = Setpoint
) -> Crossing | None:
    """Train once and judge; None if the event cannot happen to the task.

    The run is judged against the swept weights' calm run. Where its main loss falls short of that,
    it is forgiven what the same event costs the swept weights.
    """
    crossed = EVENTS[event](task)
    if crossed is None:
        return None
    score, warned, _ = watched_run(crossed, make, seed=seed)
    weights, calm = load_swept(task).weights, swept_score(task, seed)
    untrained = _untrained_main(task, seed)
    verdict = compare(task, weights, calm, score)
    is_ruined = ruined(weights, untrained, calm, score)
    if crossed is not task and (is_ruined or verdict.miss <= TOLERANCE < verdict.excess):
        reference = _reference(crossed, event, weights, seed)
        if ruined(weights, untrained, calm, reference):
            is_ruined = False
        else:
            is_ruined = is_ruined and ruined(weights, untrained, reference, score)
            verdict = min(verdict, compare(task, weights, reference, score), key=lambda v: v.excess)
    return Crossing(task.name, event, seed, verdict, is_ruined, warned)


def trial(
    tasks: Iterable[Task],
    seeds: Iterable[int] = (0,),
    events: Iterable[str] = ("calm",),
    make: Callable[..., Method] = Setpoint,
) -> list[Crossing]:
    """Print and return each run's verdict without storing it, to try out a change to the law."""
    crossings = []
    for task, event, seed in product(tasks, events, seeds):
        if crossing := cross(task, event, seed, make):
            crossings.append(crossing)
            print(crossing, flush=True)
    landed, ruins = sum(c.verdict.landed for c in crossings), sum(c.ruined for c in crossings)
    print(f"{landed} of {len(crossings)} landed, {ruins} ruined")
    return crossings


def load_crossings(method: str = "setpoint") -> list[Crossing]:
    """A method's stored crossings."""
    path = RESULTS / f"{method}_events.csv"
    lines = path.read_text().splitlines()[1:] if path.exists() else []
    return [
        Crossing(task, event, int(seed), Verdict(float(miss), float(excess)), r == "1", w == "1")
        for task, event, seed, miss, excess, r, w in csv.reader(lines)
    ]


def save_crossings(crossings: list[Crossing], method: str = "setpoint") -> None:
    """Replace a method's stored crossings."""
    with (RESULTS / f"{method}_events.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(_COLUMNS)
        for c in sorted(crossings, key=lambda c: (c.task, c.event, c.seed)):
            fractions = f"{c.verdict.miss:.5g}", f"{c.verdict.excess:.5g}"
            writer.writerow((c.task, c.event, c.seed, *fractions, int(c.ruined), int(c.warned)))


def _untrained_main(task: Task, seed: int) -> float:
    torch.manual_seed(seed)
    return task.start().full_terms()["main"].item()


def _reference(crossed: Task, event: str, weights: dict[str, float], seed: int) -> Score:
    """The swept weights' run under an event. Its file is only appended to, so workers share it."""
    path = RESULTS / "swept_events.jsonl"
    key = [crossed.name, event, seed, weights]
    for line in path.read_text().splitlines() if path.exists() else []:
        stored_key, score = json.loads(line)
        if stored_key == key:
            return Score(**score)
    score = constant_run(crossed, weights, seed)
    with path.open("a") as file:
        file.write(json.dumps([key, asdict(score)]) + "\n")
    return score

"""Raw results: one CSV file for each method, with one line for each judged run."""

from __future__ import annotations

import csv
from dataclasses import dataclass

from .judge import Verdict
from .swept import RESULTS

_COLUMNS = ("task", "seed", "unit", "miss", "excess", "runs", "setting", "warned")


@dataclass(frozen=True)
class Outcome:
    """The verdict on one run."""

    task: str
    seed: int
    unit: float
    verdict: Verdict
    runs: int = 1  # training runs spent on the task to choose `setting`
    setting: str = ""
    warned: bool | None = None  # that a goal is unreachable; None where that was not watched for


def load_outcomes(method: str) -> list[Outcome]:
    """A method's stored outcomes; none if it has not run."""
    path = RESULTS / f"{method}.csv"
    lines = path.read_text().splitlines()[1:] if path.exists() else []
    return [
        Outcome(
            task,
            int(seed),
            float(unit),
            Verdict(float(miss), float(excess)),
            int(runs),
            setting,
            warned == "1" if warned else None,
        )
        for task, seed, unit, miss, excess, runs, setting, warned in csv.reader(lines)
    ]


def save_outcomes(method: str, outcomes: list[Outcome]) -> None:
    """Replace a method's stored outcomes."""
    with (RESULTS / f"{method}.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(_COLUMNS)
        for o in sorted(outcomes, key=lambda o: o.task):
            fractions = f"{o.verdict.miss:.5g}", f"{o.verdict.excess:.5g}"
            warned = "" if o.warned is None else int(o.warned)
            writer.writerow((o.task, o.seed, f"{o.unit:g}", *fractions, o.runs, o.setting, warned))

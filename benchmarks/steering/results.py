"""Raw results: one CSV file for each method, with one line for each judged run."""

from __future__ import annotations

import csv
from dataclasses import dataclass

from .judge import Verdict
from .swept import RESULTS

_COLUMNS = ("task", "seed", "unit", "miss", "excess", "runs", "setting", "warned", "met")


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
    met: bool | None = None  # by setpoint's last report


def load_outcomes(method: str) -> list[Outcome]:
    """A method's stored outcomes; none if it has not run."""
    path = RESULTS / f"{method}.csv"
    lines = path.read_text().splitlines() if path.exists() else []
    flags = {"1": True, "0": False}
    return [
        Outcome(
            row["task"],
            int(row["seed"]),
            float(row["unit"]),
            Verdict(float(row["miss"]), float(row["excess"])),
            int(row["runs"]),
            row["setting"],
            flags.get(row["warned"]),
            flags.get(row.get("met")),
        )
        for row in csv.DictReader(lines)
    ]


def save_outcomes(method: str, outcomes: list[Outcome]) -> None:
    """Replace a method's stored outcomes."""
    with (RESULTS / f"{method}.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(_COLUMNS)
        for o in sorted(outcomes, key=lambda o: o.task):
            fractions = f"{o.verdict.miss:.5g}", f"{o.verdict.excess:.5g}"
            flags = ["" if flag is None else int(flag) for flag in (o.warned, o.met)]
            writer.writerow((o.task, o.seed, f"{o.unit:g}", *fractions, o.runs, o.setting, *flags))

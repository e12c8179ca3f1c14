"""The Markdown tables of the steering benchmark."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import median

from .contenders import CONTENDERS, RELEASED
from .crossing import Crossing
from .events import EVENTS
from .judge import TOLERANCE
from .results import Outcome, load_outcomes
from .swept import load_swept
from .task import Task
from .tasks import BLIND, TASKS

PAGE = "steering-benchmark.md"
CLOSE = 0.02


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table whose first column is text and whose others are figures."""
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def summary_table() -> str:
    """One row for each method that has results, on however many of the tasks."""
    blind = {task.name for task in BLIND}
    ours, rows = load_outcomes("setpoint"), []
    for method, outcomes in _stored().items():
        by_task = {o.task: o.runs for o in outcomes}
        runs = [count for count in by_task.values() if count]  # some weights came with their task
        shares = [_share(outcomes, TOLERANCE), _share(outcomes, CLOSE)]
        shares.append(_share([o for o in outcomes if o.task in blind], TOLERANCE))
        shared = [o for o in ours if o.task in by_task]
        shares.append(_share(shared, TOLERANCE) if {o.task for o in shared} == {*by_task} else "")
        spread = f" ({min(runs)} to {max(runs)})" if min(runs) < max(runs) else ""
        tasks = f"{len(by_task)} of {len(TASKS)}"
        rows.append([CONTENDERS[method].label, tasks, *shares, f"{median(runs):g}{spread}"])
    header = ["Method", "Tasks run", "Landed", "Within 2%", "Blind: landed"]
    header += ["setpoint on the same tasks", "Training runs per task: median (range)"]
    return markdown(header, rows) + _truth_of_reports(ours)


def task_table() -> str:
    """One row for each task: the runs that each method landed, and setpoint's worst figures."""
    stored = _stored()
    rows = []
    for task in TASKS:
        verdicts = {m: [o.verdict for o in os if o.task == task.name] for m, os in stored.items()}
        landed = [
            f"{sum(v.landed for v in vs)}/{len(vs)}" if vs else "" for vs in verdicts.values()
        ]
        ours = verdicts.get("setpoint")
        worst = ["", ""]
        if ours:
            worst = [f"{max(v.miss for v in ours):.1%}", f"{max(v.excess for v in ours):.1%}"]
        rows.append(
            [f"`{task.name}`", task.steps, len(task.goals), _weights(task), *landed, *worst]
        )
    header = ["Task", "Steps", "Goals", "Swept weight", *(m.replace("_", " ") for m in stored)]
    return markdown([*header, "setpoint: worst miss", "setpoint: worst excess"], rows)


def event_table(crossings: list[Crossing], released: list[Crossing]) -> str:
    """One row for each event that has results, and one for them all."""
    blind = {task.name for task in BLIND}
    groups = {f"`{event}`": {event} for event in EVENTS} | {"Every event": {*EVENTS} - {"calm"}}
    rows = []
    for label, events in groups.items():
        ours, theirs = ([c for c in runs if c.event in events] for runs in (crossings, released))
        shares = [_share(runs, TOLERANCE) for runs in (ours, theirs)]
        shares.append(_share([c for c in ours if c.task in blind], TOLERANCE))
        ruins = [sum(c.ruined for c in runs) for runs in (ours, theirs)]
        if ours:
            rows.append([label, *shares, *ruins, sum(c.warned and c.verdict.landed for c in ours)])
    header = ["Event", "Landed", f"Under {RELEASED}", "Blind: landed", "Ruined"]
    return markdown([*header, f"Under {RELEASED}", "Landed, but called `unreachable`"], rows)


def _truth_of_reports(outcomes: list[Outcome]) -> str:
    agrees = [o.met == (o.verdict.miss <= TOLERANCE) for o in outcomes if o.met is not None]
    warned = [o.warned for o in outcomes if o.verdict.landed]
    return (
        f"\nThe last report agreed with the judge on whether the goals were met in {sum(agrees)} "
        f"of {len(agrees)} runs. Of the {len(warned)} runs that landed, {sum(map(bool, warned))} "
        "had been called `unreachable`.\n"
    )


def _stored() -> dict[str, list[Outcome]]:
    return {method: outcomes for method in CONTENDERS if (outcomes := load_outcomes(method))}


def _share(outcomes: Sequence[Outcome | Crossing], tolerance: float) -> str:
    count = sum(o.verdict.within(tolerance) for o in outcomes)
    return f"{count / len(outcomes):.0%} ({count}/{len(outcomes)})" if outcomes else ""


def _weights(task: Task) -> str:
    weights = load_swept(task).weights.values()
    return " to ".join(f"{w:.4g}" for w in sorted({min(weights), max(weights)}))

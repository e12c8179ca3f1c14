"""The Markdown tables of the steering benchmark."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import median

from .contenders import CONTENDERS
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
        runs = list(by_task.values())
        groups = outcomes, [o for o in outcomes if o.task in blind]
        shares = [_share(group, within) for group in groups for within in (TOLERANCE, CLOSE)]
        shared = [o for o in ours if o.task in by_task]
        shares.append(
            _share(shared, TOLERANCE) if len({o.task for o in shared}) == len(runs) else ""
        )
        spread = f" ({min(runs)} to {max(runs)})" if min(runs) < max(runs) else ""
        tasks = f"{len(runs)} of {len(TASKS)}"
        rows.append([CONTENDERS[method].label, tasks, *shares, f"{median(runs):g}{spread}"])
    header = ["Method", "Tasks run", "Landed", "Within 2%", "Blind: landed", "Blind: within 2%"]
    header += ["setpoint on the same tasks", "Training runs per task: median (range)"]
    return markdown(header, rows) + _false_warnings(ours)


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


def event_table(crossings: list[Crossing]) -> str:
    """One row for each event that has results, and one for them all."""
    blind = {task.name for task in BLIND}
    groups = {f"`{event}`": [c for c in crossings if c.event == event] for event in EVENTS}
    groups["Every event"] = [c for c in crossings if c.event != "calm"]
    rows = [
        [
            label,
            len({c.task for c in group}),
            _share(group, TOLERANCE),
            _share([c for c in group if c.task in blind], TOLERANCE),
            sum(c.ruined for c in group),
            sum(c.warned and c.verdict.landed for c in group),
        ]
        for label, group in groups.items()
        if group
    ]
    header = ["Event", "Tasks run", "Landed", "Blind: landed", "Ruined"]
    return markdown([*header, "Landed, but warned `unreachable`"], rows)


def _false_warnings(outcomes: list[Outcome]) -> str:
    warned = [o.warned for o in outcomes if o.verdict.landed and o.warned is not None]
    if not warned:
        return ""
    return f"\nsetpoint warned `unreachable` in {sum(warned)} of {len(warned)} runs that landed.\n"


def _stored() -> dict[str, list[Outcome]]:
    return {method: outcomes for method in CONTENDERS if (outcomes := load_outcomes(method))}


def _share(outcomes: Sequence[Outcome | Crossing], tolerance: float) -> str:
    count = sum(o.verdict.within(tolerance) for o in outcomes)
    return f"{count / len(outcomes):.0%} ({count}/{len(outcomes)})" if outcomes else ""


def _weights(task: Task) -> str:
    weights = load_swept(task).weights.values()
    return " to ".join(f"{w:.4g}" for w in sorted({min(weights), max(weights)}))

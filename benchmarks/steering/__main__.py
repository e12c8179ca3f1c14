"""Run methods over tasks, seeds and units, and write the results and their tables."""

from __future__ import annotations

import argparse
import sys
from itertools import product
from multiprocessing import Pool
from pathlib import Path

import torch

import setpoint as sp
from benchmarks.pages import write_block

from .contenders import CONTENDERS, RELEASED
from .crossing import Crossing, cross, load_crossings, save_crossings, trial
from .events import EVENTS
from .plot import plot
from .results import Outcome, load_outcomes, save_outcomes
from .sweep import sweep
from .swept import RESULTS, save_swept
from .tables import PAGE, event_table, summary_table, task_table
from .task import Task
from .tasks import BLIND, DEVELOPMENT, TASKS

GROUPS = {"all": TASKS, "development": DEVELOPMENT, "blind": BLIND}
BY_NAME = {task.name: task for task in TASKS}
INSTALLED, ABSENT = (
    ("released", "setpoint") if sp.__version__ == RELEASED else ("setpoint", "released")
)


def main() -> None:
    args = _parser().parse_args()
    chosen = (
        task
        for name in args.tasks
        for task in (GROUPS[name] if name in GROUPS else [BY_NAME[name]])
    )
    tasks = list({task.name: task for task in chosen}.values())
    torch.set_num_threads(1)
    if args.command == "plot":
        plot(tasks, args.output)
    elif args.command == "trial":
        trial(tasks, args.seeds, args.events)
    elif args.command == "events":
        work = list(product([task.name for task in tasks], args.events, args.seeds))
        _run_events(work, args.jobs, args.fresh)
        table = event_table(load_crossings(), load_crossings("released"))
        write_block(PAGE, "events", table)
        print(table)
    elif args.command == "sweep":
        for task in tasks:
            swept = sweep(task)
            save_swept(task, swept)
            misses = ", ".join(f"{score.miss:.1%}" for score in swept.scores)
            print(f"{task.name}: {swept.weights} after {swept.runs} runs; seeds miss by {misses}")
    else:
        for method in args.methods:
            _run(method, tasks, args.jobs, args.fresh)
        summary = summary_table()
        write_block(PAGE, "summary", summary)
        (RESULTS / "tasks.md").write_text(task_table())
        print(summary)


def _run(method: str, tasks: list[Task], jobs: int, fresh: bool) -> None:
    """Save after each task, so that an interrupted run resumes where it stopped."""
    names = [task.name for task in tasks]
    outcomes = [o for o in load_outcomes(method) if not (fresh and o.task in names)]
    done = {o.task for o in outcomes}
    work = [(method, name) for name in names if name not in done]
    with Pool(jobs, torch.set_num_threads, (1,)) as pool:
        for new in pool.imap_unordered(_outcomes, work):
            outcomes += new
            save_outcomes(method, outcomes)
            landed = sum(o.verdict.landed for o in new)
            print(f"{method} on {new[0].task}: {landed}/{len(new)}", file=sys.stderr)


def _outcomes(job: tuple[str, str]) -> list[Outcome]:
    method, name = job
    return CONTENDERS[method].outcomes(BY_NAME[name])


def _run_events(work: list[tuple[str, str, int]], jobs: int, fresh: bool) -> None:
    """Save after each run."""
    stored = {(c.task, c.event, c.seed): c for c in load_crossings(INSTALLED)}
    kept = {job: c for job, c in stored.items() if not (fresh and job in work)}
    crossings = list(kept.values())
    with Pool(jobs, torch.set_num_threads, (1,)) as pool:
        for new in filter(None, pool.imap_unordered(_crossing, [j for j in work if j not in kept])):
            crossings.append(new)
            save_crossings(crossings, INSTALLED)
            print(new, file=sys.stderr)


def _crossing(job: tuple[str, str, int]) -> Crossing | None:
    name, event, seed = job
    return cross(BY_NAME[name], event, seed)


def _parser() -> argparse.ArgumentParser:
    tasks = {
        "nargs": "+",
        "choices": [*GROUPS, *BY_NAME],
        "metavar": "TASK",
        "help": f"task names, or groups: {', '.join(GROUPS)}",
    }
    jobs = {"type": int, "help": "worker processes"}
    fresh = {"action": "store_true", "help": "redo runs that are already stored"}
    parser = argparse.ArgumentParser("python -m benchmarks.steering", description=__doc__)
    methods = [method for method in CONTENDERS if method != ABSENT]
    parser.add_argument(
        "--methods",
        nargs="*",
        choices=methods,
        default=methods,
        help="all by default; name none to rewrite only the tables",
    )
    parser.add_argument("--tasks", default=["all"], **tasks)
    parser.add_argument("--jobs", default=1, **jobs)
    parser.add_argument("--fresh", **fresh)
    commands = parser.add_subparsers(dest="command")
    sweeping = commands.add_parser("sweep", help="search for constant weights, and store them")
    sweeping.add_argument("tasks", **tasks)
    crossing = commands.add_parser(
        "events", help="run setpoint under events, and store the results"
    )
    crossing.add_argument("--jobs", default=argparse.SUPPRESS, **jobs)
    crossing.add_argument("--fresh", default=argparse.SUPPRESS, **fresh)
    trying = commands.add_parser(
        "trial", help="run setpoint at unit 1, and only print the verdicts"
    )
    for command, events in (crossing, list(EVENTS)), (trying, ["calm"]):
        command.add_argument("--tasks", default=argparse.SUPPRESS, **tasks)
        command.add_argument("--events", nargs="+", choices=EVENTS, default=events)
        command.add_argument("--seeds", nargs="+", type=int, default=[0])
    plotting = commands.add_parser("plot", help="draw setpoint's trajectories")
    plotting.add_argument("--tasks", default=argparse.SUPPRESS, **tasks)
    plotting.add_argument("--output", type=Path, default=Path("docs/images/steering.png"))
    return parser


if __name__ == "__main__":
    main()

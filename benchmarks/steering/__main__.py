"""Run methods over tasks, seeds and units, and write the tables under results/."""

from __future__ import annotations

import argparse
import sys
from multiprocessing import Pool
from pathlib import Path

import torch

from .contenders import CONTENDERS
from .plot import plot
from .results import Outcome, load_outcomes, save_outcomes
from .sweep import sweep
from .swept import RESULTS, save_swept
from .tables import summary_table, task_table
from .task import Task
from .tasks import BLIND, DEVELOPMENT, TASKS

GROUPS = {"all": TASKS, "development": DEVELOPMENT, "blind": BLIND}
BY_NAME = {task.name: task for task in TASKS}


def main() -> None:
    args = _parser().parse_args()
    chosen = (task for name in args.tasks for task in GROUPS.get(name) or [BY_NAME[name]])
    tasks = list({task.name: task for task in chosen}.values())
    torch.set_num_threads(1)
    if args.command == "plot":
        plot(tasks, args.output)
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
        (RESULTS / "summary.md").write_text(summary)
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


def _parser() -> argparse.ArgumentParser:
    tasks = {
        "nargs": "+",
        "choices": [*GROUPS, *BY_NAME],
        "metavar": "TASK",
        "help": f"task names, or groups: {', '.join(GROUPS)}",
    }
    parser = argparse.ArgumentParser("python -m benchmarks.steering", description=__doc__)
    parser.add_argument(
        "--methods",
        nargs="*",
        choices=CONTENDERS,
        default=list(CONTENDERS),
        help="all by default; name none to rewrite only the tables",
    )
    parser.add_argument("--tasks", default=["all"], **tasks)
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--fresh", action="store_true", help="redo runs that are already stored")
    commands = parser.add_subparsers(dest="command")
    sweeping = commands.add_parser("sweep", help="search for constant weights, and store them")
    sweeping.add_argument("tasks", **tasks)
    plotting = commands.add_parser("plot", help="draw setpoint's trajectories")
    plotting.add_argument("--tasks", default=argparse.SUPPRESS, **tasks)
    plotting.add_argument("--output", type=Path, default=Path("docs/images/steering.png"))
    return parser


if __name__ == "__main__":
    main()

"""Run the four comparisons over three seeds, and write their table and pictures into docs/.

setpoint's arm is run each time. The other arms are run only where results.jsonl lacks them.
"""

import argparse
import os
from multiprocessing import Pool

import torch
from PIL import Image

from benchmarks.pages import DOCS, write_block

from .cases import CASES, Case
from .results import Runs, load_runs, save_runs
from .table import table

SEEDS = [0, 1, 2]


def main() -> None:
    args = _parser().parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built
    runs, work = load_runs(), []
    for name in args.examples:
        arms = list(CASES[name].example().ARMS)
        for seed in args.seeds:
            due = [x for x in arms if args.redo in (x, "all") or (name, x, seed) not in runs]
            work += [(name, due, seed)] if due else []
    with Pool(args.jobs, torch.set_num_threads, (1,)) as pool:
        for name, seed, logs in pool.imap_unordered(_run, work):
            runs |= {(name, arm, seed): log for arm, log in logs.items()}
            save_runs(runs)
    runs = load_runs()
    stored = [case for name, case in CASES.items() if (name, "setpoint", 0) in runs]
    for case in stored:
        _draw(case, runs)
    text = table(stored, runs)
    write_block("examples.md", "controllers", text)
    print(text)


def _run(job: tuple[str, list[str], int]) -> tuple[str, int, dict[str, dict]]:
    name, arms, seed = job
    logs = CASES[name].run(arms, seed)
    return name, seed, {arm: {k: x.numpy() for k, x in log.items()} for arm, log in logs.items()}


def _draw(case: Case, runs: Runs) -> None:
    example, path = case.example(), DOCS / "images" / f"example-{case.name}.png"
    example.draw({arm: runs[case.name, arm, 0] for arm in example.ARMS}).savefig(path, dpi=80)
    Image.open(path).convert("RGB").quantize().save(path)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.controllers", description=__doc__)
    parser.add_argument("--examples", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument(
        "--redo",
        choices=["none", "setpoint", "all"],
        default="setpoint",
        help="which stored arms to run again: all of them, after an example has changed",
    )
    return parser


if __name__ == "__main__":
    main()

"""Train what has no stored result yet, and write the tables: python -m benchmarks.tuning"""

import argparse
from functools import partial

import torch

from benchmarks.pages import write_block

from . import development, judging, results
from .methods import METHODS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--again", nargs="+", default=(), choices=METHODS, help="methods to rerun")
    again = parser.parse_args().again
    torch.set_num_threads(1)
    runs = results.load()
    tasks = {task.__name__: task for task in development.TASKS + judging.TASKS}
    for task, method, seed in results.wanted():
        if (task, method, seed) not in runs or method in again:
            runs[task, method, seed] = METHODS[method](partial(tasks[task], seed))
            results.save(runs)
    results.SUMMARY.write_text(results.summary(runs))
    write_block("balancing.md", "tuning", results.headline(runs))


if __name__ == "__main__":
    main()

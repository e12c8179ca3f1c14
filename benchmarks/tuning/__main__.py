"""Train what has no stored result yet, and write the tables: python -m benchmarks.tuning"""

import argparse
from functools import partial
from itertools import product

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
    for task, method, seed in product(development.TASKS + judging.TASKS, METHODS, results.SEEDS):
        if (key := (task.__name__, method, seed)) not in runs or method in again:
            runs[key] = METHODS[method](partial(task, seed))
            results.save(runs)
    results.SUMMARY.write_text(results.summary(runs))
    write_block("balancing.md", "tuning", results.by_method(runs, results.HEADLINE))


if __name__ == "__main__":
    main()

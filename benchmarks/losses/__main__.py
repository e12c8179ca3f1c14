"""Time forward plus backward for every loss beside its fastest peer, and count its operations."""

import argparse
import ctypes
import sys
from pathlib import Path

import torch

from benchmarks.losses import report
from benchmarks.losses.measure import Timing, counted, timed
from benchmarks.losses.workloads import SIZES, by_triton, workloads
from benchmarks.pages import write_block

TABLES = Path(__file__).with_name("results.md")
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.losses", description=__doc__)
    parser.add_argument(
        "--losses", nargs="+", default=[""], metavar="PREFIX", help="such as ssim or depth.silog"
    )
    parser.add_argument("--modes", nargs="+", choices=report.MODES, default=["eager", "counts"])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument(
        "--publish", action="store_true", help=f"rewrite {TABLES.name} and the manual's tables"
    )
    options = parser.parse_args(argv)
    if options.publish and len(argv) > 1:
        parser.error("--publish measures everything, and takes no other option")
    options.chosen = [
        workload
        for workload in workloads() + by_triton()
        if workload.name.startswith(tuple(options.losses)) and workload.size in options.sizes
    ]
    if not options.chosen:
        parser.error("no loss matches --losses and --sizes")
    return options


def keep_freed_memory():
    """As a GPU's allocator does. Otherwise page faults, which fall by chance, can double a time."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def measure(chosen, modes):
    if "counts" in modes:
        # Counts hardly depend on the size, so each loss is counted once.
        first = {}
        for workload in chosen:
            first.setdefault(workload.name, workload)
        yield from map(counted, first.values())
    for mode in [mode for mode in report.TIMED if mode in modes]:
        for workload in chosen:
            if not workload.needs_gpu:
                yield from timed(workload, mode, Timing())


def main(argv):
    options = parse(argv)
    torch.set_num_threads(1)
    keep_freed_memory()
    rows = []
    for row in measure(options.chosen, options.modes):
        print(f"{row['mode']:8}", report.line(row), flush=True)
        rows.append(row)
    if options.publish:
        conditions = report.conditions("cpu")
        TABLES.write_text(f"{conditions}\n\n{report.tables(rows)}\n", "utf-8")
        write_block("loss-speed.md", "summary", f"{conditions}\n\n{report.summary(rows)}")
        write_block("loss-speed.md", "launches", report.launches(rows))


if __name__ == "__main__":
    main(sys.argv[1:])

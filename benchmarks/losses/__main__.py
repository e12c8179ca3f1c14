"""Time forward plus backward for every loss beside its fastest peer, and count its operations."""

import argparse
import json
import sys
import time
from pathlib import Path

import torch

from benchmarks.losses import report
from benchmarks.losses.measure import counted, timed
from benchmarks.losses.workloads import SIZES, workloads
from benchmarks.pages import write_block

ROWS = Path(__file__).with_name("results.jsonl")
TABLES = ROWS.with_suffix(".md")
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.losses", description=__doc__)
    parser.add_argument(
        "--losses", nargs="+", default=[""], metavar="PREFIX", help="such as ssim or depth.silog"
    )
    parser.add_argument("--modes", nargs="+", choices=report.MODES, default=report.MODES)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--clock", choices=CLOCKS, default="wall", help="cpu suits one thread on a busy machine"
    )
    parser.add_argument("--output", type=Path, help="write this run's tables to a file")
    parser.add_argument(
        "--publish", action="store_true", help=f"update these rows in {TABLES.name} and the manual"
    )
    options = parser.parse_args(argv)
    if options.publish and options.device != "cpu":
        parser.error("--publish updates the CPU's tables. Use --output for another device.")
    chosen = [
        workload
        for workload in workloads()
        if workload.name.startswith(tuple(options.losses)) and workload.size in options.sizes
    ]
    if not chosen:
        parser.error("no loss matches --losses and --sizes")
    return options, chosen


def measure(chosen, options):
    if "counts" in options.modes:
        # Counts hardly depend on the size, so each loss is counted once.
        first = {}
        for workload in chosen:
            first.setdefault(workload.name, workload)
        yield from map(counted, first.values())
    for mode in [mode for mode in report.TIMED if mode in options.modes]:
        for workload in chosen:
            yield from timed(workload, mode, options.device, CLOCKS[options.clock])


def publish(rows):
    """Put `rows` in place of their earlier measurements, so that several runs add up."""
    earlier = map(json.loads, ROWS.read_text().splitlines()) if ROWS.exists() else []
    latest = {(r["mode"], r["name"], r["size"], r["holes"]): r for r in [*earlier, *rows]}
    rows = [
        row
        for workload in workloads()
        for row in latest.values()
        if (row["name"], row["size"]) == (workload.name, workload.size)
    ]
    ROWS.write_text("".join(json.dumps(row) + "\n" for row in rows))
    conditions = report.conditions("cpu")
    TABLES.write_text(f"{conditions}\n\n{report.tables(rows)}\n", "utf-8")
    write_block("loss-speed.md", "summary", f"{conditions}\n\n{report.summary(rows)}")


def main(argv):
    options, chosen = parse(argv)
    torch.set_num_threads(options.threads)
    rows = []
    for row in measure(chosen, options):
        print(f"{row['mode']:8}", report.line(row), flush=True)
        rows.append(row)
    if options.output:
        parts = [report.conditions(options.device), report.summary(rows), report.tables(rows)]
        options.output.write_text("\n\n".join(parts) + "\n", "utf-8")
    if options.publish:
        publish(rows)


if __name__ == "__main__":
    main(sys.argv[1:])

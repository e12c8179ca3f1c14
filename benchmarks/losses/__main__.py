"""Time forward plus backward, and peak memory, for every loss beside its fastest peer."""

import argparse
import sys
import time
from pathlib import Path

import torch

from benchmarks.losses import report
from benchmarks.losses.measure import measure
from benchmarks.losses.workloads import SIZES, workloads

RESULTS = Path(__file__).with_name("results.md")
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def main(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.losses", description=__doc__)
    parser.add_argument("--losses", nargs="+", metavar="PREFIX", help="such as ssim or depth.silog")
    parser.add_argument("--modes", nargs="+", choices=report.MODES)
    parser.add_argument("--sizes", nargs="+", choices=SIZES)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--clock", choices=CLOCKS, default="wall", help="cpu suits one thread on a busy machine"
    )
    parser.add_argument("--output", type=Path, help=f"by default, a full run writes {RESULTS.name}")
    options = parser.parse_args(argv)
    chosen = [
        workload
        for workload in workloads()
        if workload.name.startswith(tuple(options.losses or [""]))
        and workload.size in (options.sizes or SIZES)
    ]
    if not chosen:
        parser.error("no loss matches --losses and --sizes")

    torch.set_num_threads(options.threads)
    rows = []
    for workload in chosen:
        for row in measure(
            workload, options.modes or report.MODES, options.device, CLOCKS[options.clock]
        ):
            print(f"{row.mode:8}", report.measurement(row), flush=True)
            rows.append(row)

    is_full = not (options.losses or options.modes or options.sizes)
    output = options.output or (RESULTS if is_full else None)
    if output:
        command = " ".join([parser.prog, *argv])
        output.write_text(report.markdown(rows, command, options.device), "utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])

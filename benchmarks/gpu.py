"""Time SSIM, the other losses and a steering step on a GPU, and write the tables into the manual.

Each runs beside its peers, eager and compiled. `--rehearse` runs the same code on the CPU at a tiny
size, and prints the tables. Set `TRITON_INTERPRET=1` to rehearse the Triton kernels too.
"""

import argparse
import os
import sys
from itertools import cycle

import torch

from benchmarks.losses import peers, report, workloads
from benchmarks.losses.measure import Timing, race, timed
from benchmarks.pages import write_block
from benchmarks.steering import overhead

IMAGES = {"batch": (4, 3, 512, 512), "full HD": (1, 3, 1080, 1920)}
GOALS = (4, 32)
# Compiling takes seconds for each loss and each peer, so only one loss of each kind is compiled.
COMPILED = {
    "l1_loss (masked)",
    "cross_entropy",
    "cross_entropy (binary)",
    "focal_loss",
    "dice_loss",
    "distance_loss",
    "depth.silog_loss",
}
PARTS = ("ssim", "losses", "steering")


def ssim_rows(timing, modes, is_rehearsal):
    sizes = {"tiny": (1, 1, 12, 13)} if is_rehearsal else IMAGES
    peer = {"pytorch-msssim": peers.ssim()["pytorch-msssim"]}
    if not is_rehearsal or os.environ.get("TRITON_INTERPRET"):
        for workload in workloads.ssim(sizes, peer, "triton"):
            yield from timed(workload, "eager", timing)
    for workload in workloads.ssim(sizes, peer, "torch"):
        # Compiled, both backends are torch's operations.
        for mode in ["eager"] if workload.masked else modes:
            yield from timed(workload, mode, timing)


def loss_rows(timing, modes, is_rehearsal):
    for workload in workloads.workloads():
        is_plain_ssim = workload.name in ("ssim_loss", "ssim_loss (over holes)")
        if workload.size == ("small" if is_rehearsal else "large") and not is_plain_ssim:
            workload.holes = workload.holes[:1]
            for mode in modes if workload.name in COMPILED else ["eager"]:
                yield from timed(workload, mode, timing)


def steering_line(goals, mode, timing):
    """A step of each method, on terms that are leaves, so that no model is timed."""
    shapes = {f"term_{i}": () for i in range(goals)}
    makers = overhead._stacked_sum, overhead._setpoint, overhead._cooper
    with torch.device(timing.device):
        methods = [make(shapes) for make in makers]
        batches = [
            {name: (1 + 0.1 * torch.randn(())).requires_grad_() for name in ("main", *shapes)}
            for _ in range(overhead.STEPS)
        ]
    if mode == "compiled":
        torch.compiler.reset()
        methods = [torch.compile(method, backend=timing.compiler) for method in methods]

    def on_next_batch(method):
        terms = cycle(batches)
        return lambda: method(next(terms))

    times = race(dict(enumerate(map(on_next_batch, methods))), timing)
    return report.table_line(str(goals), mode, *map(report.milliseconds, times.values()))


def tables(options):
    timing = Timing("cuda", rounds=20, seconds=0.3)
    if options.rehearse:
        timing = Timing("cpu", rounds=1, seconds=0, compiler="aot_eager")
    yield report.conditions(timing.device)
    for part, rows in (("ssim", ssim_rows), ("losses", loss_rows)):
        if part in options.parts:
            yield report.brief(list(rows(timing, options.modes, options.rehearse)))
    if "steering" in options.parts:
        header = ["Goals", "Mode", "Weighted sum, ms", "setpoint, ms", "Cooper, ms"]
        cases = [(GOALS[0], mode) for mode in options.modes] + [(GOALS[1], "eager")]
        yield report.table(header, [steering_line(*case, timing) for case in cases])


def main(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny size")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--modes", nargs="+", choices=report.TIMED, default=report.TIMED)
    parser.add_argument("--page", help="a page with a block named gpu, in place of the manual's")
    options = parser.parse_args(argv)
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no CUDA device. Use --rehearse to try the command on the CPU.")
    page = options.page or (None if options.rehearse else "loss-speed.md")
    done = []
    for text in tables(options):
        print(text, end="\n\n", flush=True)
        done.append(text)
        if page and len(done) > 1:  # after each table, so that a later failure loses none
            write_block(page, "gpu", "\n\n".join(done))


if __name__ == "__main__":
    main(sys.argv[1:])

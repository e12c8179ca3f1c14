"""Time SSIM, the other losses and a steering step on a GPU, and write the tables into the manual.

Each runs beside its peers, eager and compiled. `--rehearse` runs the same code on the CPU at a tiny
size, and prints the tables. Set `TRITON_INTERPRET=1` to rehearse the Triton kernels too.
"""

import argparse
import os
import sys
from itertools import cycle

import torch

import setpoint as sp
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
    every = workloads.workloads()
    small = {workload.name: workload.shape for workload in every if workload.size == "small"}
    for workload in every:
        if workload.size != "large" or workload.name in ("ssim_loss", "ssim_loss (over holes)"):
            continue
        workload.holes = workload.holes[:1]
        if is_rehearsal:
            workload.shape = small.get(workload.name, tuple(min(x, 7) for x in workload.shape))
        for mode in modes if workload.name in COMPILED else ["eager"]:
            yield from timed(workload, mode, timing)


def compiled_steering(shapes, compiler):
    objective = sp.Objective({"main": 1.0} | {name: sp.AtMost(1.0) for name in shapes})
    weighted_sum = torch.compile(objective, backend=compiler)

    def step(terms):
        weighted_sum(terms).backward()
        objective.step()

    return step


def steering_line(goals, timing, modes):
    """A step of each method, on terms that are leaves, so that no model is timed.

    Cooper's step runs backward twice, which a compiled graph does not allow.
    """
    shapes = {f"term_{i}": () for i in range(goals)}
    with torch.device(timing.device):
        methods = [
            make(shapes) for make in (overhead._stacked_sum, overhead._cooper, overhead._setpoint)
        ]
        if "compiled" in modes:
            methods.append(compiled_steering(shapes, timing.compiler))
        batches = [
            {name: (1 + 0.1 * torch.randn(())).requires_grad_() for name in ("main", *shapes)}
            for _ in range(overhead.STEPS)
        ]

    def on_next_batch(method):
        terms = cycle(batches)
        return lambda: method(next(terms))

    times = race(dict(enumerate(map(on_next_batch, methods))), timing)
    return report.table_line(str(goals), *map(report.milliseconds, times.values()))


def tables(options):
    timing = Timing("cuda", rounds=20, seconds=0.3)
    if options.rehearse:
        timing = Timing("cpu", rounds=1, seconds=0, compiler="aot_eager")
    yield report.conditions(timing.device)
    for part, rows in (("ssim", ssim_rows), ("losses", loss_rows)):
        if part in options.parts:
            yield report.brief(list(rows(timing, options.modes, options.rehearse)))
    if "steering" in options.parts:
        header = ["Goals", "Weighted sum, ms", "Cooper, ms", "setpoint, ms"]
        header += ["setpoint compiled, ms"] * ("compiled" in options.modes)
        yield report.table(header, [steering_line(x, timing, options.modes) for x in GOALS])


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

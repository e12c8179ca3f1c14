"""Time and memory of one check, at a typical size and at ten times that.

Run `python -m benchmarks.checks.timing`. Each cell is the first check in a fresh process.
"""

import multiprocessing
import os
import platform
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.nn import functional as F

from benchmarks.checks.pages import table, write
from setpoint.checks import check

BATCHES = (8, 80)
THREADS = 1


def masked_l1(pred, target, mask):
    return torch.where(mask, pred - target, 0).abs().sum() / mask.sum().clamp(min=1)


def silog(pred, target, mask):
    d = pred[mask].log() - target[mask].log()
    return torch.sqrt(d.square().mean() - 0.85 * d.mean() ** 2)


def ssim(pred, target, mask):
    x, y = pred * mask, target * mask
    window = x.new_ones(1, 1, 1, 11) / 11
    moments = (F.conv2d(F.conv2d(t, window), window.mT) for t in (x, y, x * x, y * y, x * y))
    mx, my, xx, yy, xy = moments
    top = (2 * mx * my + 0.01) * (2 * (xy - mx * my) + 0.09)
    return 1 - (top / ((mx**2 + my**2 + 0.01) * (xx - mx**2 + yy - my**2 + 0.09))).mean()


LOSSES = {"Masked L1": masked_l1, "SILog, faulty": silog, "SSIM, faulty": ssim}


def _peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(loss, batch):
    """Seconds, and megabytes of peak memory beyond the inputs."""
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    pred, target = (torch.empty(batch, 1, 240, 320).uniform_(0.5, 10) for _ in range(2))
    mask = torch.empty(pred.shape, dtype=torch.bool).bernoulli_(0.8)
    memory, start = _peak_megabytes(), time.perf_counter()
    check(loss, pred, target, mask=mask)
    return time.perf_counter() - start, _peak_megabytes() - memory


def main():
    rows = []
    for name, loss in LOSSES.items():
        cells = []
        for batch in BATCHES:
            # A spawned process would start with this one's peak memory on its record.
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                cells.append(pool.submit(measure, loss, batch).result())
        (t1, m1), (t10, m10) = cells
        times = [f"{t1:.2f} s", f"{t10:.2f} s", f"{t10 / t1:.1f}×"]
        rows.append([name, *times, f"{m1:.0f} MB", f"{m10:.0f} MB", f"{m10 / m1:.1f}×"])
    header = ["Loss", "Time, batch 8", "Batch 80", "Ratio", "Memory, batch 8", "Batch 80", "Ratio"]
    machine = f"{os.cpu_count()} {platform.machine()} cores, {THREADS} thread"
    write("timing", table(header, rows), f"Measured on {machine}, torch {torch.__version__}.")


if __name__ == "__main__":
    main()

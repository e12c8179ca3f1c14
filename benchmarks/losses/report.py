"""The results as Markdown: the goals, then every measurement."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

import torch

MODES = ("eager", "compiled")
# The goal, its losses, the figure to judge by, and what that must reach in each mode.
GOALS = [
    ("indexed", "Usually written with `pred[mask]`: 2× each", min, (2, 2)),
    ("indexed", "The same: 5× as a geometric mean", geometric_mean, (5, 5)),
    ("ssim", "SSIM and MS-SSIM: 4× eager, 3× compiled", min, (4, 3)),
    ("dense", "Published in dense form: no slower", min, (1, 1)),
    ("unmasked", "MSE, L1 and Huber with no mask: within 10% of torch", min, (1 / 1.1, 1 / 1.1)),
    ("penalty", "Penalties on 200 tensors: 2× a Python loop", min, (2, 2)),
]


def line(*cells):
    return "| " + " | ".join(cells) + " |"


def _table(header, rows):
    return "\n".join([line(*header), line(*["---"] * len(header)), *rows])


def _goals(rows):
    lines = []
    for goal, text, figure, bounds in GOALS:
        cells = []
        for small in (False, True):
            for mode, bound in zip(MODES, bounds, strict=True):
                speedups = [
                    row.speedup
                    for row in rows
                    if (row.workload.goal, row.mode, row.workload.size == "small")
                    == (goal, mode, small)
                ]
                reached = figure(speedups) if speedups else None
                verdict = "" if reached is None else "pass" if reached >= bound else "**miss**"
                cells.append(verdict and f"{reached:.2f}×, {verdict}")
        lines.append(line(text, *cells))
    return _table(["Goal", "Eager", "Compiled", "Small, eager", "Small, compiled"], lines)


def _milliseconds(seconds):
    return f"{1e3 * seconds:.3g}" if seconds < 0.1 else f"{1e3 * seconds:.0f}"


def measurement(row):
    speedup = f"{row.speedup:.2f}×"
    return line(
        f"`{row.workload.name}`",
        "×".join(map(str, row.workload.shape)),
        f"{row.holes:.0%}" if row.holes else "",
        _milliseconds(row.function),
        _milliseconds(row.module),
        " / ".join(_milliseconds(time) for time in (row.peer, row.peer_module) if time),
        row.peer_name,
        speedup if row.speedup >= 1 else f"**{speedup}**",
        f"{row.memory / 2**20:.1f} / {row.peer_memory / 2**20:.1f}",
    )


def _hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.processor()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def markdown(rows, command, device):
    packages = ("torch", "kornia", "pytorch-msssim", "torchmetrics", "monai")
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    parts = [
        f"Measured by `{command}` on {_hardware(device)}, "
        f"with Python {platform.python_version()}, {versions}.",
        "### Goals",
        _goals(rows),
    ]
    header = [
        "Loss",
        "Shape",
        "Holes",
        "Function, ms",
        "Module, ms",
        "Peer, ms",
        "Fastest peer",
        "Speed-up",
        "Peak MiB, setpoint / peer",
    ]
    for mode in MODES:
        lines = [measurement(row) for row in rows if row.mode == mode]
        if lines:
            parts += [f"### {mode.capitalize()}", _table(header, lines)]
    return "\n\n".join(parts) + "\n"

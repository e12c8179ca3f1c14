"""The rows as Markdown: a summary by goal, and whole tables."""

import platform
import re
from importlib.metadata import distributions
from pathlib import Path

import torch

from benchmarks.losses.peers import PACKAGES

TIMED = ("eager", "compiled")
MODES = (*TIMED, "counts")
ALLOWED_EXCESS = 1.1
# What each goal covers, the least speed-up that meets it in eager mode, and which rows it judges.
GOALS = [
    ("Masked losses, against `pred[mask]`", 2, "full", "indexed"),
    ("Distance, angle and confidence, masked", 2, "full", "vectors"),
    ("Focal and Dice", 2, "full", "segmentation"),
    ("Cross-entropy", 0.91, "full", "cross-entropy"),
    ("SSIM, 3-D SSIM and MS-SSIM", 4, "full", "ssim"),
    ("Every other loss", 0.95, "full", None),
    ("SSIM on small inputs", 4, "small", "ssim"),
    ("Every loss on small inputs", 0.8, "small", "all"),
]


def speedup(row):
    """The lesser of the function's and the module's."""
    return min(peer / ours for peer, ours in zip(row["peer_seconds"], row["seconds"], strict=True))


def _excess(row, figure):
    return row[figure][0] / row[figure][1]


def _line(*cells):
    return "| " + " | ".join(cells) + " |"


def _table(header, lines):
    return "\n".join([_line(*header), _line(*["---"] * len(header)), *lines])


def _bold(text, condition):
    return f"**{text}**" if condition else text


def summary(rows):
    """The range of speed-ups under each goal, and the losses that miss it."""
    lines = []
    for text, least, size, goal in GOALS:
        judged = [
            row
            for row in rows
            if (row["size"] == "small") == (size == "small") and goal in (row["goal"], "all")
        ]
        eager, compiled = [[row for row in judged if row["mode"] == mode] for mode in TIMED]
        below = _names(row for row in eager if speedup(row) < least)
        lines.append(_line(text, f"{least:g}×", _range(eager), _range(compiled), below))
    parts = [_table(["Losses", "Goal", "Eager", "Compiled", "Below the goal, eager"], lines)]
    counts = [row for row in rows if row["mode"] == "counts"]
    if counts:
        lines = []
        for figure in ("operations", "bytes"):
            over = [row for row in counts if _excess(row, figure) > ALLOWED_EXCESS]
            within = f"{len(counts) - len(over)} of {len(counts)}"
            lines.append(_line(figure.capitalize(), within, _names(over)))
        parts.append(_table(["Count", "Within 10% of the usual form", "Over"], lines))
    return "\n\n".join(parts)


def _range(rows):
    speedups = [speedup(row) for row in rows]
    return f"{min(speedups):.2f}–{max(speedups):.1f}×" if rows else ""  # noqa: RUF001


def _names(rows):
    return ", ".join(dict.fromkeys(f"`{row['name']}`" for row in rows))


def _milliseconds(seconds):
    return f"{1e3 * seconds:.3g}" if seconds < 0.1 else f"{1e3 * seconds:.0f}"


def _mebibytes(pair):
    return " / ".join(f"{size / 2**20:.1f}" for size in pair)


def _cells(row):
    cells = {
        "Loss": f"`{row['name']}`",
        "Shape": "×".join(map(str, row["shape"])),
        "Holes": f"{row['holes']:.0%}" if row["holes"] else "",
        "Peer": row["peer"],
    }
    if row["mode"] == "counts":
        over = {name: _excess(row, name) > ALLOWED_EXCESS for name in ("operations", "bytes")}
        return cells | {
            "Operations, setpoint / peer": _bold(
                "{} / {}".format(*row["operations"]), over["operations"]
            ),
            "MiB moved": _bold(_mebibytes(row["bytes"]), over["bytes"]),
            "Waits for the device": "{} / {}".format(*row["waits"]),
        }
    return cells | {
        "Function / module, ms": " / ".join(map(_milliseconds, row["seconds"])),
        "Peer, ms": " / ".join(map(_milliseconds, dict.fromkeys(row["peer_seconds"]))),
        "Speed-up": _bold(f"{speedup(row):.2f}×", speedup(row) < 1),
        "Peak MiB, setpoint / peer": _mebibytes(row["memory"]),
    }


def line(row):
    return _line(*_cells(row).values())


def tables(rows):
    parts = []
    for mode in MODES:
        chosen = [row for row in rows if row["mode"] == mode]
        if chosen:
            parts += [f"### {mode.capitalize()}", _table(_cells(chosen[0]), map(line, chosen))]
    return "\n\n".join(parts)


def _hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.processor()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def conditions(device):
    """One sentence on the hardware and the versions."""
    installed = {package.name.lower(): package.version for package in distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    return f"Measured on {_hardware(device)}, with Python {platform.python_version()}, {versions}."

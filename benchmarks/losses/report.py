"""The rows as Markdown: summaries for the manual, and whole tables."""

import platform
import re
from importlib.metadata import distributions
from pathlib import Path

import torch

from benchmarks.losses.peers import PACKAGES
from benchmarks.losses.workloads import CLASSES, INDEXED, OTHERS, SSIM

TIMED = ("eager", "compiled")
MODES = (*TIMED, "counts")
ALLOWED_EXCESS = 1.1
LEVEL = 0.95


def speedup(row):
    """The lesser of the function's and the module's."""
    return min(peer / ours for peer, ours in zip(row["peer_seconds"], row["seconds"], strict=True))


def _excess(row, figure):
    return row[figure][0] / row[figure][1]


def table_line(*cells):
    return "| " + " | ".join(cells) + " |"


def table(header, lines):
    return "\n".join([table_line(*header), table_line(*["---"] * len(header)), *lines])


def _bold(text, condition):
    return f"**{text}**" if condition else text


def summary(rows):
    """The range of speed-ups in each group, and the slowest losses in it."""
    lines, eager = [], [row for row in rows if row["mode"] == "eager"]
    for group in (INDEXED, CLASSES, SSIM, OTHERS):
        members = [row for row in eager if row["size"] != "small" and row["group"] == group]
        least = 2 if group == INDEXED else LEVEL
        below = ", ".join(_names(row for row in members if speedup(row) < least))
        lines.append(table_line(group, _range(members), below and f"Under {least}×: {below}"))
    small = [row for row in eager if row["size"] == "small"]
    below = _names(row for row in small if speedup(row) < LEVEL)
    text = f"Under {LEVEL}×: {len(below)} of {len(_names(small))}"
    lines.append(table_line("Every loss on small inputs", _range(small), text))
    return table(["Losses", "Speed-up", "The slowest"], lines)


def launches(rows):
    """The fused SSIM's launches, and each loss that has more than its usual form, by reason."""
    counts = [row for row in rows if row["mode"] == "counts"]
    reasons = {}
    for row in counts:
        if is_over(row) or "Triton" in row["name"]:
            text = "`{}` {} / {}".format(row["name"], *row["operations"])
            reasons.setdefault(row["reason"], []).append(text)
    lines = [table_line(", ".join(texts), reason) for reason, texts in reasons.items()]
    within = sum(not is_over(row) for row in counts)
    opening = f"{within} of {len(counts)} launch no more than 10% over their usual form."
    return f"{opening}\n\n" + table(["Launches, setpoint / usual form", "Why"], lines)


def is_over(row):
    return _excess(row, "operations") > ALLOWED_EXCESS


def _range(rows):
    speedups = [speedup(row) for row in rows]
    return f"{min(speedups):.2f}–{max(speedups):.1f}×"  # noqa: RUF001


def _names(rows):
    return list(dict.fromkeys(f"`{row['name']}`" for row in rows))


def milliseconds(seconds):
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
    formula = row["formula_seconds"]
    return cells | {
        "Function / module, ms": " / ".join(map(milliseconds, dict.fromkeys(row["seconds"]))),
        "Peer, ms": " / ".join(map(milliseconds, dict.fromkeys(row["peer_seconds"]))),
        "Speed-up": _bold(f"{speedup(row):.2f}×", speedup(row) < 1),
        "By the formula alone": f"{row['peer_seconds'][0] / formula:.2f}×" if formula else "",
        "Peak MiB, setpoint / peer": _mebibytes(row["memory"]),
    }


def line(row):
    return table_line(*_cells(row).values())


def tables(rows):
    parts = []
    for mode in MODES:
        chosen = [row for row in rows if row["mode"] == mode]
        if chosen:
            parts += [f"### {mode.capitalize()}", table(_cells(chosen[0]), map(line, chosen))]
    return "\n\n".join(parts)


def brief(rows):
    """One table of eager and compiled rows, for a page of the manual."""
    lines = [
        table_line(
            *[_cells(row)[name] for name in ("Loss", "Shape")],
            row["mode"],
            milliseconds(row["seconds"][0]),
            f"{row['peer']}, {milliseconds(row['peer_seconds'][0])}",
            _cells(row)["Speed-up"],
        )
        for row in rows
    ]
    return table(["Loss", "Shape", "Mode", "setpoint, ms", "Peer, ms", "Speed-up"], lines)


def _hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = model[1] if model else platform.processor()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), one thread"


def conditions(device):
    """One sentence on the hardware and the versions."""
    installed = {package.name.lower(): package.version for package in distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    return f"Measured on {_hardware(device)}, with Python {platform.python_version()}, {versions}."

"""`setpoint demo`: its options, its progress bar and its closing summary."""

import argparse
import math
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import setpoint as sp
from setpoint._messages import require_extra
from setpoint.cli import _demo_problem as problem

TOLERANCE = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the demo's options."""
    parser.add_argument(
        "--lidar-target",
        type=_target,
        default=problem.LIDAR_NOISE,
        metavar="ERROR",
        help="largest mean error on the lidar samples, in m (default: %(default)s, their noise)",
    )
    parser.add_argument(
        "--stereo-target",
        type=_target,
        default=problem.STEREO_NOISE,
        metavar="ERROR",
        help="largest mean error on the stereo samples, in 1/m (default: %(default)s, their noise)",
    )
    parser.add_argument(
        "--steps", type=_steps, default=problem.STEPS, help="optimizer steps (default: %(default)s)"
    )
    parser.add_argument(
        "--device", type=_device, default="cpu", help="torch device (default: %(default)s)"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default="setpoint-demo",
        metavar="FOLDER",
        help="where the pictures go (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    """Train, print the results and save the pictures. Return the exit status."""
    try:
        require_extra("demo", "`setpoint demo`", "matplotlib", "scipy", "skimage", "tqdm")
        _prepare_folder(args.output)
    except (ImportError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    from setpoint.cli._demo_pictures import save_pictures

    scene = problem.load_scene(args.device)
    targets = {"lidar": args.lidar_target, "stereo": args.stereo_target}
    print(
        "Finding the smoothest depth map that fits two noisy sensors. No weight is tuned:\n"
        f"  lidar   {problem.LIDAR_SHARE:.0%} of the pixels, "
        f"error at most {args.lidar_target:g} m\n"
        f"  stereo  {problem.STEREO_SHARE:.0%} of the pixels, "
        f"error at most {args.stereo_target:g} 1/m\n",
        flush=True,
    )
    model = problem.DepthPyramid(scene)
    objective = problem.make_objective(**targets).to(args.device)
    _show_progress(problem.train(model, scene, objective, args.steps), args.steps, objective)

    result = model().detach()
    nearest, filtered = problem.fill_without_training(scene)
    print(objective.report(), end="\n\n", flush=True)
    print(_compare(scene, nearest, filtered, result), end="\n\n")
    print(_verdict(problem.measure(result, scene), targets), end="\n\n")

    save_pictures(args.output, scene, nearest, result, objective)
    print(
        f"Pictures are in {args.output.resolve()}\n"
        "  depth.png     input, result, truth and error\n"
        "  steering.png  each term against its target, and its weight"
    )
    return 0


def _show_progress(training: Iterable[int], steps: int, objective: sp.Objective) -> None:
    """Exhaust `training` under a bar, with a line per term on a terminal and one line in a log."""
    from tqdm import tqdm

    on_terminal = sys.stderr.isatty()
    # tqdm's own probe hides every line on a terminal that reports no size, as containers do.
    columns, rows = shutil.get_terminal_size()
    style: dict[str, Any] = (
        {"ncols": columns, "nrows": rows, "leave": False} if on_terminal else {"mininterval": 2}
    )
    with ExitStack() as stack:
        bar = stack.enter_context(tqdm(total=steps, unit="step", **style))
        lines = {
            name: stack.enter_context(tqdm(bar_format="{desc}", **style))
            for name in objective.weights
            if on_terminal
        }
        for step in training:
            if step % 10 == 0 or step == steps - 1:
                metrics = objective.metrics()
                texts = {name: _describe(name, metrics) for name in objective.weights}
                for name, line in lines.items():
                    line.set_description_str("  {:<11}{:<14}{:<15}{}".format(*texts[name]))
                if not on_terminal:
                    summary = " | ".join(" ".join(filter(None, x)) for x in texts.values())
                    bar.set_postfix_str(summary, refresh=False)
            bar.update()


def _describe(name: str, metrics: Mapping[str, float]) -> tuple[str, str, str, str]:
    value, target, weight = (
        metrics.get(f"{name}/{key}", math.nan) for key in ("value", "target", "weight")
    )
    aim = "" if math.isnan(target) else f"target {target:g}"
    return name, "" if math.isnan(value) else f"{value:.4g}", aim, f"weight {weight:.3g}"


def _compare(scene: problem.Scene, nearest: Tensor, filtered: Tensor, result: Tensor) -> str:
    rows = [
        ("nearest sample", nearest, scene.unseen),
        ("nearest sample, median-filtered", filtered, scene.unseen),
        ("result", result, scene.unseen),
        ("(the samples, at their own pixels)", scene.samples, sp.depth.valid(scene.samples)),
    ]
    lines = [
        f"Depth metrics on the {int(scene.unseen.sum()):,} pixels that no sensor read:",
        f"{'':<36}{'AbsRel':>8}{'RMSE':>10}{'delta1':>9}",
    ]
    for label, depth, mask in rows:
        scores = sp.depth.metrics(depth, scene.truth, mask=mask)
        lines.append(
            f"{label:<36}{scores['abs_rel']:>8.2%}{scores['rmse']:>8.3f} m{scores['delta1']:>9.2%}"
        )
    return "\n".join(lines)


def _verdict(terms: Mapping[str, Tensor], targets: Mapping[str, float]) -> str:
    """Judge the final map itself, since the report shows smoothed values."""
    lines, missed = [], False
    for name, target in targets.items():
        value = terms[name].item()
        reached = value <= (1 + TOLERANCE) * target
        missed |= not reached
        lines.append(
            f"{name} {'reached' if reached else 'DID NOT REACH'} its target of {target:g}: "
            f"the final map has {value:.4g} ({value / target - 1:+.1%})."
        )
    if missed:
        lines.append("Try more --steps, or a target closer to the sensor's noise.")
    return "\n".join(lines)


def _prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            f"--output must be a folder that you can write to, but got {str(folder)!r} "
            f"({error.strerror}). Choose another."
        ) from None


def _target(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a finite number above 0, but got {text!r}")


def _steps(text: str) -> int:
    if text.isdecimal() and int(text) > 0:
        return int(text)
    raise argparse.ArgumentTypeError(f"must be a whole number above 0, but got {text!r}")


def _device(text: str) -> torch.device:
    try:
        torch.zeros(1, device=text).item()
    except Exception as error:  # Each backend raises its own kind.
        reason = str(error).splitlines()[0].split(". ")[0]
        raise argparse.ArgumentTypeError(
            f"cannot run on {text!r} ({reason}). Pass a device that torch has here, such as cpu"
        ) from None
    return torch.device(text)

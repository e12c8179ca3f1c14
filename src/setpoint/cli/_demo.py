"""`setpoint demo`: its options, its progress bar and its closing summary."""

import argparse
import contextlib
import math
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import setpoint as sp
from setpoint._messages import require_extra
from setpoint.cli import _demo_problem as problem

TOLERANCE = 0.05
_STATE = "{0} {1.value:.4f} target {1.target:g} weight {1.weight:#.3g}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    add_target = partial(parser.add_argument, type=partial(_above_zero, float), metavar="ERROR")
    add_target("--lidar-target", default=problem.LIDAR_NOISE, help="largest mean error, in m")
    add_target("--stereo-target", default=problem.STEREO_NOISE, help="largest mean error, in 1/m")
    count = partial(_above_zero, int)
    parser.add_argument("--steps", type=count, default=problem.STEPS, help="optimizer steps")
    parser.add_argument("--device", type=_device, default="cpu", help="torch device")
    parser.add_argument("--output", type=Path, default="setpoint-demo", help="folder for pictures")


def run(args: argparse.Namespace) -> int:
    """Train, print the results and save the pictures. Return the exit status."""
    try:
        require_extra("demo", "`setpoint demo`", "matplotlib", "scipy", "skimage", "tqdm")
        args.output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=args.output).close()
    except ImportError as error:
        print(error, file=sys.stderr)
        return 1
    except OSError as error:
        print(f"--output must be a folder that you can write to. {error}", file=sys.stderr)
        return 1
    from setpoint.cli._demo_pictures import draw_depth

    scene = problem.load_scene(args.device)
    targets = {"lidar": args.lidar_target, "stereo": args.stereo_target}
    print("Finding the smoothest depth map that fits two sensors on average. No weight is tuned:")
    print(f"  lidar   {problem.LIDAR_SHARE:.0%} of pixels, within {args.lidar_target} m")
    print(f"  stereo  {problem.STEREO_SHARE:.0%} of pixels, within {args.stereo_target} 1/m\n")
    model = problem.DepthPyramid(scene)
    objective = problem.make_objective(**targets).to(args.device)
    _show_progress(problem.train(model, scene, objective, args.steps), args.steps, objective)

    result = model().detach()
    nearest, filtered = problem.fill_without_training(scene)
    print(objective.report(), end="\n\n", flush=True)
    _print_metrics(scene, nearest, filtered, result)
    _print_verdict(problem.measure(result, scene), targets)

    draw_depth(scene, nearest, result).savefig(args.output / "depth.png")
    objective.plot().savefig(args.output / "steering.png", dpi=120)
    print(f"\nThe pictures, depth.png and steering.png, are in {args.output.resolve()}")
    return 0


def _show_progress(training: Iterable[int], steps: int, objective: sp.Objective) -> None:
    """Exhaust `training` under a bar, and write each goal's state above it now and then."""
    from tqdm import tqdm

    # tqdm's own probe hides the bar on a terminal that reports no size, as containers do.
    columns, rows = shutil.get_terminal_size()
    for step in tqdm(training, total=steps, unit="step", ncols=columns, nrows=rows, mininterval=1):
        if step % 100 == 99 or step == steps - 1:
            goals = {name: objective.report()[name] for name in ("lidar", "stereo")}
            tqdm.write(" | ".join(_STATE.format(*goal) for goal in goals.items()), sys.stderr)


def _print_metrics(scene: problem.Scene, nearest: Tensor, filtered: Tensor, result: Tensor) -> None:
    rows = [
        ("nearest sample", nearest, scene.unseen),
        ("nearest sample, median-filtered", filtered, scene.unseen),
        ("result", result, scene.unseen),
        ("(the samples, at their own pixels)", scene.samples, sp.depth.valid(scene.samples)),
    ]
    print(f"Depth metrics on the {int(scene.unseen.sum()):,} pixels that no sensor read:")
    print(f"{'':<36}{'AbsRel':>8}{'RMSE':>10}{'delta1':>9}")
    for label, depth, mask in rows:
        score = sp.depth.metrics(depth, scene.truth, mask=mask)
        print(f"{label:<36}{score['abs_rel']:>8.2%}{score['rmse']:>8.3f} m{score['delta1']:>9.2%}")
    print()


def _print_verdict(terms: Mapping[str, Tensor], targets: Mapping[str, float]) -> None:
    """Judge the final map itself, since the report shows smoothed values."""
    missed = [name for name in targets if not terms[name] <= (1 + TOLERANCE) * targets[name]]
    for name, target in targets.items():
        verdict = "DID NOT REACH" if name in missed else "reached"
        print(f"{name} {verdict} its target of {target:g}: the final map has {terms[name]:.4g}")
    if missed:
        print("Try more --steps, or a target closer to the sensor's noise.")


def _above_zero(kind: type[float], text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < kind(text) < math.inf:
            return kind(text)
    number = "a whole number" if kind is int else "a finite number"
    raise argparse.ArgumentTypeError(f"must be {number} above 0, but got {text!r}")


def _device(text: str) -> torch.device:
    try:
        torch.zeros(1, device=text).item()
    except Exception as error:  # Each backend raises its own kind.
        reason = str(error).splitlines()[0].split(". ")[0]
        raise argparse.ArgumentTypeError(f"cannot run on {text!r} ({reason}). Try cpu") from None
    return torch.device(text)

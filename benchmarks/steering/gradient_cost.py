"""The share of a training run that goes to measuring goals' gradients, for two of the examples.

    python -m benchmarks.steering.gradient_cost

A run counts from its first measurement to its last step, without loading and plotting. Without a
GPU it counts CPU time, so set OMP_NUM_THREADS=1. A second table shows how the cost grows with the
number of goals.
"""

import argparse
import runpy
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from time import perf_counter, process_time
from unittest import mock

import torch

import setpoint as sp
from setpoint.objective import _recording

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ["depth", "finetune_kl"]


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        return perf_counter()
    return process_time()


def timed(owner: object, name: str, spans: list[tuple[float, float]]):
    """A context in which each call of `owner.name` adds its start and end to `spans`."""
    function = getattr(owner, name)

    def call(*arguments):
        start = now()
        function(*arguments)
        spans.append((start, now()))

    return mock.patch.object(owner, name, call)


def row(name: str, options: list[str]) -> str:
    measurements: list[tuple[float, float]] = []
    steps: list[tuple[float, float]] = []
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]
    with (
        timed(_recording, "_for_goals", measurements),
        timed(sp.Objective, "step", steps),
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(sys.stderr),
    ):
        example([*options, "--output", f"{folder}/plot.png"])
    measuring = sum(end - start for start, end in measurements)
    training = steps[-1][1] - measurements[0][0] - measuring
    each = measuring / len(measurements) / (training / len(steps))
    return (
        f"| `{name}.py` | {len(steps)} | {training:.1f} s | {len(measurements)} | "
        f"{each:.2f} steps | {measuring / training:.1%} |"
    )


SPLITS = {
    "unbind": torch.unbind,
    "split": lambda x: x.split(1),
    "split by sizes": lambda x: x.split([1] * len(x)),
    "index": lambda x: [x[i] for i in range(len(x))],
}


def measuring_time(split: str, goals: int) -> float:
    """The least of five first calls, each of which measures every goal."""
    model, names = torch.nn.Linear(8, goals), list(map(str, range(goals)))
    times = []
    for _ in range(5):
        objective = sp.Objective({"main": 1.0} | dict.fromkeys(names, sp.AtMost(0.1)))
        errors = model(torch.randn(16, 8)).square().mean(0)
        terms = dict(zip(names, SPLITS[split](errors), strict=True)) | {"main": errors.mean()}
        start = now()
        objective(terms)
        times.append(now() - start)
    return min(times)


def print_growth() -> None:
    print("\n| Terms from | 100 goals | 1,000 goals | Ratio |\n|---|---|---|---|")
    for split in SPLITS:
        few, many = measuring_time(split, 100), measuring_time(split, 1000)
        print(f"| {split} | {few:.3f} s | {many:.3f} s | {many / few:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--examples", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--steps", help="by default, each example's own number")
    args = parser.parse_args()
    rows = [row(name, ["--steps", args.steps] if args.steps else []) for name in args.examples]
    print("| Example | Steps | Training | Measurements | Each costs | Added |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")
    print_growth()


if __name__ == "__main__":
    main()

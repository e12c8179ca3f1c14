"""The share of a training run that goes to measuring goals' gradients, for two of the examples.

    python -m benchmarks.steering.gradient_cost

A run counts from its first measurement to its last step, without loading and plotting. Without a
GPU it counts CPU time, so set OMP_NUM_THREADS=1.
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
from setpoint.objective.measure import _recording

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--examples", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--steps", help="by default, each example's own number")
    args = parser.parse_args()
    rows = [row(name, ["--steps", args.steps] if args.steps else []) for name in args.examples]
    print("| Example | Steps | Training | Measurements | Each costs | Added |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()

"""Time each rule's step, and `Share` in examples/depth.py: python -m benchmarks.balancing.cost"""

import platform
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch

import setpoint as sp
from benchmarks.steering.tables import markdown
from examples import depth

from .methods import EQUAL, METHODS, training
from .problems import PROBLEMS

ROUNDS, WARM_UP = 30, 8
FIXED = "A fixed weight"


def depth_training(rule: object, where: str, scene: torch.Tensor) -> Iterator[None]:
    """The example's step with `rule` on its smoothness term. Its batches are made beforehand."""
    torch.manual_seed(0)
    model, objective = depth.DepthNet(), sp.Objective({"error": 1.0, "smoothness": rule})
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    batches = [depth.make_batch(scene) for _ in range(2)]
    while True:
        for image, readings, target in batches:
            pred = model(image, readings)
            at = pred if where == "output" else model.parameters()
            loss = objective(depth.measure(pred, image, target), at=at)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            objective.step()
            yield


def step_times(loops: dict[str, Iterator[None]], steps: int) -> dict[str, list[float]]:
    """Each loop's CPU seconds a step, in each of several interleaved rounds."""

    def seconds(loop: Iterator[None], count: int) -> float:
        start = time.process_time()
        for _ in range(count):
            next(loop)
        return (time.process_time() - start) / count

    for loop in loops.values():
        seconds(loop, WARM_UP)
    times = [[seconds(loop, steps) for loop in loops.values()] for _ in range(ROUNDS)]
    return dict(zip(loops, map(list, zip(*times, strict=True)), strict=True))


def table(title: str, times: dict[str, list[float]], baseline: str) -> str:
    rows = []
    for name, own in times.items():
        added = median(a / b for a, b in zip(own, times[baseline], strict=True)) - 1
        rows.append(
            [name, f"{1e3 * median(own):.3g}", "" if name == baseline else f"{round(100 * added)}%"]
        )
    return markdown([title, "ms a step", "Added"], rows)


def main() -> None:
    torch.set_num_threads(1)
    scene, _ = depth.load_scene()
    loops = {
        FIXED: depth_training(0.1, "output", scene),
        "`Share(0.25)` at the output": depth_training(sp.Share(0.25), "output", scene),
        "`Share(0.25, every=4)` at the output": depth_training(
            sp.Share(0.25, every=4), "output", scene
        ),
        "`Share(0.25)` at all parameters": depth_training(sp.Share(0.25), "parameters", scene),
    }
    large = table("Smoothness in `examples/depth.py`", step_times(loops, 4), FIXED)

    problem = PROBLEMS[0]
    loops = {
        name: training(problem, problem.start(), rules(problem.terms))
        for name, rules in METHODS.items()
    }
    small = table(f"{problem.name}, three terms", step_times(loops, 30), EQUAL)

    text = (
        f"{large}\n{small}\nCPU time on one thread (torch {torch.__version__}, "
        f"{platform.machine()}): the median of {ROUNDS} interleaved rounds. "
        "Every row goes through `Objective`. The depth step leaves out making the batch.\n"
    )
    (Path(__file__).parent / "results" / "cost.md").write_text(text, "utf-8")
    print(text)


if __name__ == "__main__":
    main()

"""Each example, and what it is judged by."""

import runpy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

ROOT = Path(__file__).parents[2]
BLOCKS = 100  # each curve is kept as this many means

Log = dict[str, Tensor]


@dataclass(frozen=True)
class Case:
    """The curves of `examples/<name>.py` that hold the steered value and the main objective."""

    name: str
    steered: str
    main: str
    is_maximised: bool
    tolerance: float

    def example(self) -> SimpleNamespace:
        return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{self.name}.py")))

    def run(self, arms: list[str], seed: int, steps: int | None = None) -> dict[str, Log]:
        """The logs that the example itself gets for `seed`, in blocks."""
        example = self.example()
        steps = steps or example.STEPS
        torch.manual_seed(seed)
        prepared, logs = example.prepare(steps), {}
        for arm in arms:
            log = example.train(arm, example.ARMS[arm](steps), prepared, steps, seed)
            logs[arm] = {key: _in_blocks(curve) for key, curve in log.items()}
        return logs


def _in_blocks(curve: Tensor) -> Tensor:
    return torch.stack([x.mean(0) for x in curve.tensor_split(min(len(curve), BLOCKS))])


CASES = {
    case.name: case
    for case in [
        Case("grpo_kl", "KL", "reward", is_maximised=True, tolerance=0.1),
        Case("ppo_cost", "cost", "return", is_maximised=True, tolerance=0.1),
        Case(
            "sparse_autoencoder", "L0", "unexplained variance", is_maximised=False, tolerance=0.05
        ),
        Case("class_caps", "errors", "overall loss", is_maximised=False, tolerance=0.05),
    ]
}

"""Which of humancompatible-train's dual optimizers to take as the peer.

    python -m benchmarks.steering.humancompatible

Each is run on seed 0 of a few quick development tasks: at its defaults, and then with settings
from a grid until one lands. `SSG` is left out, since it replaces the model's optimizer step.
"""

from functools import partial

import torch

from .judge import judge
from .peers import HumanCompatible
from .tables import markdown
from .task import Task, train
from .tasks import DEVELOPMENT

NAMES = ["policy_kl", "unlearning", "false_alarms", "exploration", "gate_pruning", "image_codec"]
NAMES += ["grpo", "ppo_cost", "actor_critic", "weight_budget_sgd"]
RATES = (1e-2, 1e-3, 1e-1, 1e-4, 1e-5)
GRIDS = {
    "ALM": [{"lr": rate, "penalty": 100 * rate} for rate in RATES],
    "iALM": [{"beta": 100 * rate, "gamma": rate} for rate in RATES],
    "nuPI": [{"ki": rate, "kp": 100 * rate} for rate in RATES],
    "PBM": [{"gamma": 1 - rate, "init_duals": 0.01} for rate in (0.5, 0.1, 0.03, 0.01, 0.001)],
}


def lands(task: Task, method: str, setting: dict[str, float]) -> bool:
    return judge(task, train(task, partial(HumanCompatible, method=method, **setting))).landed


def main() -> None:
    torch.set_num_threads(1)
    tasks = [task for task in DEVELOPMENT if task.name in NAMES]
    rows = []
    for method, grid in GRIDS.items():
        missed = [task for task in tasks if not lands(task, method, {})]
        hopeless = [task for task in missed if not any(lands(task, method, s) for s in grid)]
        rows.append([method, len(tasks) - len(missed), len(tasks) - len(hopeless)])
    print(markdown([f"Landed, of {len(tasks)}", "Defaults", "Tuned"], rows))


if __name__ == "__main__":
    main()

"""Steer the `beta` and `reward_weights` of TRL's GRPO and RLOO trainers (`trl` extra)."""

import copy
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from setpoint._messages import SetpointWarning, require_extra
from setpoint.objective import Controller, Goal, Report

require_extra("trl", "setpoint.integrations.trl", "trl")

import trl  # noqa: E402
from packaging.version import Version  # noqa: E402
from transformers import TrainerCallback  # noqa: E402

__all__ = ["Steerer", "steer"]

STATE_FILE = "controllers.pt"
LEAST_BETA = 1e-30  # at 0, as before a goal's `start`, TRL would stop measuring the KL


def steer(
    trainer: Any, *, beta: Goal | None = None, rewards: Mapping[str, Goal] | None = None
) -> "Steerer":
    """Steer a `GRPOTrainer` or `RLOOTrainer` from its own values, and log and save with it.

    Args:
        trainer: The trainer, before `train()`.
        beta: A goal for the `kl` that the trainer logs, in nats a token.
        rewards: By a reward function's name, a goal for its mean. The goal gives its entry in
            `reward_weights` the sign: negative under `AtMost`, and positive under `AtLeast`.
    """
    if Version(trl.__version__).release < (1, 21):
        raise ImportError(f"steer needs TRL 1.21, got {trl.__version__}. Run `pip install -U trl`.")
    if not isinstance(trainer, trl.GRPOTrainer | trl.RLOOTrainer):
        raise TypeError(f"trainer must be a GRPOTrainer or RLOOTrainer, got {type(trainer)}.")
    if any(isinstance(x, Steerer) for x in trainer.callback_handler.callbacks):
        raise ValueError("trainer is already steered. Give a new one all its goals in one call.")
    if not isinstance(rewards or {}, Mapping):
        raise TypeError(f"rewards must be a dict, got {rewards!r}. Pass {{name: goal}}.")
    if beta is None and not rewards:
        raise ValueError("steer got no goal. Pass beta=AtMost(0.05), rewards={name: goal} or both.")
    if beta is not None and not trainer.beta:
        raise ValueError(
            "beta needs a reference model, but the trainer was built with beta=0.0 and has none. "
            "Give its config a value to start from, such as beta=0.04."
        )
    goals = {} if beta is None else {"kl": _starting_at(trainer.beta, beta, "beta")}
    names = trainer.reward_func_names
    for name, goal in (rewards or {}).items():
        if names.count(name) != 1 or name == "kl":
            raise ValueError(
                f"rewards must name one of the trainer's reward functions, {names}, got {name!r}. "
                "Use the function's __name__, which must be unique and not 'kl'."
            )
        penalty = -trainer.reward_weights[names.index(name)].item()
        goals[name] = _starting_at(penalty, goal, f"rewards[{name!r}]")
    return Steerer(trainer, goals)


class Steerer(TrainerCallback):
    """What `steer` returns. Its `controllers` are named `"kl"`, and after the reward functions."""

    def __init__(self, trainer: Any, goals: Mapping[str, Goal]) -> None:
        self.controllers = {name: Controller(goal, name=name) for name, goal in goals.items()}
        self._trainer, self._goals = trainer, goals
        # Callbacks hear of a log only once it is recorded, and never of a checkpoint's folder.
        self._own_log, trainer.log = trainer.log, self._log
        self._own_save, trainer._save_checkpoint = trainer._save_checkpoint, self._save
        self._own_load = trainer._load_optimizer_and_scheduler
        trainer._load_optimizer_and_scheduler = self._load
        trainer.add_callback(self)

    def report(self) -> Report:
        """One report of all the goals."""
        reports = [controller.report() for controller in self.controllers.values()]
        return Report([row for x in reports for row in x.values()], reports[0].steps, False)

    def metrics(self, *, averaged: bool = False) -> dict[str, float]:
        """The metrics of all the controllers."""
        each = [controller.metrics(averaged=averaged) for controller in self.controllers.values()]
        return {key: x for metrics in each for key, x in metrics.items()}

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._measured_before = {name: len(self._measured(name)) for name in self.controllers}
        for name, controller in self.controllers.items():
            penalty = float(controller.weight) * (self._goals[name].side or 1)
            if name == "kl":
                self._trainer.beta = penalty or LEAST_BETA
            else:
                self._trainer.reward_weights[self._trainer.reward_func_names.index(name)] = -penalty

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        for name, controller in self.controllers.items():
            values = self._measured(name)[self._measured_before[name] :]  # none on old completions
            if name != "kl":  # a reward that was None for every completion has a mean of NaN
                values = [x for x in values if not math.isnan(x)]
            controller.update(fmean(values) if values else None)

    def _measured(self, name: str) -> list[float]:
        """What TRL has measured in training since its last log, already pooled over the ranks."""
        key = name if name == "kl" else f"rewards/{name}/mean"
        return self._trainer._metrics["train"].get(key, [])

    def _log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self.metrics(averaged=True))
        self._own_log(logs, start_time)

    def _save(self, model: torch.nn.Module, trial: Any) -> None:
        if self._trainer.args.should_save:
            step = self._trainer.state.global_step
            folder = Path(self._trainer._get_output_dir(trial), f"checkpoint-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            states = {name: x.state_dict() for name, x in self.controllers.items()}
            torch.save(states, folder / STATE_FILE)
        self._own_save(model, trial)

    def _load(self, checkpoint: str | None) -> None:
        self._own_load(checkpoint)
        if checkpoint is None:
            return
        path = Path(checkpoint, STATE_FILE)
        saved = torch.load(path, weights_only=True) if path.exists() else {}
        for name, controller in self.controllers.items():
            if controller.load_state_dict(saved.get(name, {}), strict=False).missing_keys:
                message = f"{checkpoint} has no such goal for {name!r}, so it starts afresh."
                warnings.warn(message, SetpointWarning, stacklevel=2)


def _starting_at(penalty: float, goal: Goal, argument: str) -> Goal:
    """`goal` with the trainer's own `penalty` as its `initial_weight`, unless it has one."""
    if not isinstance(goal, Goal) or goal.shape:
        raise TypeError(f"{argument} must be a scalar goal, got {goal!r}. Pass, say, AtMost(0.05).")
    if not (goal.initial_weight or penalty):
        raise ValueError(
            f"{argument} needs a weight to start from, but the trainer's is 0. Put the constant "
            "that you would otherwise use in reward_weights, or in the goal's initial_weight."
        )
    goal = copy.copy(goal)
    vars(goal)["initial_weight"] = goal.initial_weight or (abs(penalty) if goal.side else penalty)
    return goal

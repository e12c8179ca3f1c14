"""The callback that keeps an objective in step with a `Trainer`."""

import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

from setpoint._messages import SetpointWarning
from setpoint.objective._usage_warnings import EMPTY_STEPS

if TYPE_CHECKING:
    from setpoint.integrations.transformers import ObjectiveTrainer


class Stepper(TrainerCallback):
    """Steps a trainer's objective after each optimizer step that was not skipped.

    Attributes:
        first_state: The objective's state when this call of `train()` first began to train.
    """

    def __init__(self, trainer: "ObjectiveTrainer") -> None:
        self._trainer = trainer
        self.first_state: dict[str, Any] | None = None
        self._scale_before = 1.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        objective = self._trainer.loss_objective
        if self.first_state is None:
            self.first_state = objective.state_dict()
        else:  # `auto_find_batch_size` has started the run again
            objective.load_state_dict(self.first_state)
        if objective._steering.layout.validated_slots:
            held_out = self._trainer._held_out()
            objective._lent_validation = partial(self._trainer._validation_loss, held_out)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._scale_before = self._loss_scale()

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        # DeepSpeed has no scaler, and a fused optimizer skips without Accelerate's noticing.
        skipped = self._trainer.accelerator.optimizer_step_was_skipped
        if not skipped and self._loss_scale() >= self._scale_before:
            self._trainer.loss_objective.step()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        objective = self._trainer.loss_objective
        objective._lent_validation = None
        metrics, report = objective.metrics(), objective.report()
        if not 0 < report.steps <= EMPTY_STEPS:  # in a longer run the objective warns by itself
            return
        for name, row in report.items():
            if row.target is None and row.weight != 0 and f"{name}/loss" not in metrics:
                warnings.warn(
                    f"The main term {name!r} has had no finite value in {report.steps} steps, so "
                    "the model has not been trained on it. If it is outputs.loss, give the model "
                    "labels: without them, outputs.loss is None.",
                    SetpointWarning,
                    stacklevel=2,
                )

    def _loss_scale(self) -> float:
        scaler = self._trainer.accelerator.scaler
        return 1.0 if scaler is None else scaler.get_scale()

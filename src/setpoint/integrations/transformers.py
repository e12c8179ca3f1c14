"""A Hugging Face `Trainer` that steers an `Objective` (`transformers` extra)."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from setpoint._messages import SetpointWarning, require_extra

require_extra("transformers", "setpoint.integrations.transformers", "transformers", "accelerate")

from transformers import Trainer, TrainerCallback  # noqa: E402
from transformers.trainer_pt_utils import find_batch_size  # noqa: E402

from setpoint.integrations._shared import check_objective, loss_scale, objectives_in  # noqa: E402
from setpoint.objective import Objective, Term  # noqa: E402
from setpoint.objective._term import Terms  # noqa: E402

__all__ = ["ObjectiveTrainer"]

STATE_FILE = "objective.pt"
IGNORED_LABEL = -100


class ObjectiveTrainer(Trainer):
    """A `Trainer` that steps, logs and checkpoints an objective as it does its scheduler.

    Every loss is a mean over its own batch. The trainer weights micro-batches and ranks by their
    numbers of labels, so that the gradient is that of the joined batch.

    To combine it with another subclass, put it first: `class Mine(ObjectiveTrainer, Other)`.

    Args:
        *args: As for `Trainer`.
        objective: The objective. By default, the one that is a submodule of the model.
        compute_terms: A function from the model's outputs and inputs to the terms. Leave it out
            if the model's `forward`, `compute_loss_func` or a subclass calls the objective itself.
        **kwargs: As for `Trainer`.
    """

    loss_is_scaled_for_ga = False  # so `Trainer` divides by the length of the window

    def __init__(
        self,
        *args: Any,
        objective: Objective | None = None,
        compute_terms: Callable[[Any, dict[str, Any]], Terms] | None = None,
        **kwargs: Any,
    ) -> None:
        check_objective(objective)
        self.compute_terms = compute_terms
        self._objective = objective
        self._initial_state = None if objective is None else objective.state_dict()
        self._mean_count: Tensor | None = None
        super().__init__(*args, **kwargs)
        if compute_terms is not None and (self.compute_loss_func or self.label_smoother):
            option = "compute_loss_func" if self.compute_loss_func else "label_smoothing_factor"
            raise ValueError(
                f"compute_terms defines the whole loss, but got {option} too. "
                f"Leave {option} out, and compute that loss as one of the terms."
            )
        self.model_accepts_loss_kwargs = False  # keeps the model's own loss a mean over its batch
        self.loss_objective.train()
        self.add_callback(_Stepper(self))

    @property
    def loss_objective(self) -> Objective:
        """The objective being steered. (`Trainer.objective` is a hyperparameter search's score.)"""
        if self._objective is not None:
            return self._objective
        found = objectives_in(cast(nn.Module, self.model))
        if len(found) > 1:
            raise ValueError(
                f"objective was not given, and the model holds several: {list(found)}. "
                "Pass objective= the one to steer."
            )
        return next(iter(found.values()))

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list, None]:
        """Fetch one optimizer step's batches, and find their mean number of labels on all ranks."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches:
            counts = torch.stack([self._count(batch) for batch in batches])
            self._mean_count = self.accelerator.reduce(counts.mean().to(device), "mean")
        return batches, None

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The objective's value; in training, weighted by this batch's number of labels."""
        count = self._count(inputs)
        if self.compute_terms is None:
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        else:
            outputs = model(**inputs)
            loss = self.loss_objective(_counted(self.compute_terms(outputs, inputs), count))
        if model.training and self._mean_count is not None:
            loss = loss * torch.where(self._mean_count > 0, count / self._mean_count, 1.0)
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add `objective.metrics()` to the training logs."""
        if "loss" in logs:
            logs.update(self.loss_objective.metrics())
        super().log(logs, start_time)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """Start the objective afresh with each new model, as in a hyperparameter search."""
        if self._initial_state is not None:
            self.loss_objective.load_state_dict(self._initial_state)
        return super().call_model_init(trial)

    def _count(self, batch: Mapping[str, Any]) -> Tensor:
        """How many labels the model's own loss averages over; without labels, the batch size."""
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor):
            return torch.tensor(find_batch_size(batch) or 1, dtype=torch.float32)
        if self._loss_shifts_labels and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return labels.ne(IGNORED_LABEL).sum(dtype=torch.float32)

    # The file is written even for a submodule, since a model with adapters saves only those.
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            torch.save(self.loss_objective.state_dict(), Path(output_dir, STATE_FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        if (path := Path(checkpoint, STATE_FILE)).exists():
            self.loss_objective.load_state_dict(torch.load(path, weights_only=True))
        elif self._objective is not None:
            warnings.warn(
                f"{checkpoint} has no {STATE_FILE}, so the objective is not restored. To resume "
                "it too, save with ObjectiveTrainer and without save_only_model.",
                SetpointWarning,
                stacklevel=2,
            )


class _Stepper(TrainerCallback):
    """Steps a trainer's objective after each optimizer step that was not skipped."""

    def __init__(self, trainer: ObjectiveTrainer) -> None:
        self._trainer = trainer
        self._scale_before = 1.0

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._scale_before = loss_scale(self._trainer.accelerator.scaler)

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if loss_scale(self._trainer.accelerator.scaler) >= self._scale_before:
            self._trainer.loss_objective.step()


def _counted(terms: Terms, count: Tensor) -> Terms:
    """`terms`, measured with the weight that their gradient gets unless they bring a count."""
    if not isinstance(terms, Mapping):
        raise TypeError(
            f"compute_terms must return a dict from name to loss, got {type(terms).__name__}. "
            "Return the terms themselves: the trainer calls the objective."
        )
    counted = dict(terms)
    for name, term in terms.items():
        if isinstance(term, Tensor):
            counted[name] = Term(term, count=count)
        elif isinstance(term, Term) and term.count is None:
            counted[name] = Term(term.loss, term.measured, count)
    return counted

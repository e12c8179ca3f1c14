"""A Hugging Face `Trainer` that steers an `Objective` (`transformers` extra)."""
# ruff: noqa: E402

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from setpoint._messages import SetpointWarning, require_extra
from setpoint._validate import flag

require_extra("transformers", "setpoint.integrations.transformers", "transformers", "accelerate")

from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from setpoint.integrations._held_out import HeldOut, restoring
from setpoint.integrations._shared import check_objective, objectives_in
from setpoint.integrations._trainer import counts
from setpoint.integrations._trainer.outputs import ForwardPass, Outputs
from setpoint.integrations._trainer.stepper import Stepper
from setpoint.objective import Objective, Terms
from setpoint.objective.measure._at_argument import ModelOutputs

__all__ = ["ObjectiveTrainer"]

STATE_FILE = "objective.pt"


class ObjectiveTrainer(Trainer):
    """A `Trainer` that steps, logs and checkpoints an objective as it does its scheduler.

    Every loss is a mean over its own batch. The trainer weights micro-batches and ranks by their
    numbers of labels, so that the gradient is that of the joined batch.

    To combine it with another subclass, put it first: `class Mine(ObjectiveTrainer, DPOTrainer)`.
    That trainer's loss is then `outputs.loss`, and batches are weighted as it weights them.

    `Tune` follows the main terms' loss on batches from `eval_dataset`, the first of several.

    Args:
        *args: As for `Trainer`.
        objective: The objective. By default, the one that is a submodule of the model.
        compute_terms: A function from the model's outputs and inputs to the terms. Leave it out
            if the model's `forward`, `compute_loss_func` or a subclass calls the objective itself.
            `Share` and `GradNorm` measure at the outputs, such as the logits, where a term and
            the main loss both depend on them, and otherwise where a goal would.
        strict_loading: If false, a run resumes from a checkpoint with other terms: those that
            match are kept, and the others start afresh.
        **kwargs: As for `Trainer`.
    """

    # Hides the parent's setting: `Trainer` then divides by the window's length, in every version,
    # unless there is a `compute_loss_func`.
    loss_is_scaled_for_ga: bool | None = None

    def __init__(
        self,
        *args: Any,
        objective: Objective | None = None,
        compute_terms: Callable[[Any, dict[str, Any]], Terms] | None = None,
        strict_loading: bool = True,
        **kwargs: Any,
    ) -> None:
        check_objective(objective)
        self.compute_terms = compute_terms
        self.strict_loading = flag(strict_loading, "strict_loading")
        self._objective = objective
        self._initial_state = None if objective is None else objective.state_dict()
        self._window = counts.Window()
        self._stepper = Stepper(self)
        super().__init__(*args, **kwargs)
        if compute_terms is not None and (kwargs.get("compute_loss_func") or self.label_smoother):
            option = "label_smoothing_factor" if self.label_smoother else "compute_loss_func"
            raise ValueError(
                f"compute_terms defines the whole loss, but got {option} too. "
                f"Leave {option} out, and compute that loss as one of the terms."
            )
        self._parent_predivides: bool | None = vars(self).pop(
            "loss_is_scaled_for_ga", getattr(super(), "loss_is_scaled_for_ga", None)
        )
        self.loss_objective.train()
        self.add_callback(self._stepper)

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

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As `Trainer.train`."""
        self._stepper.first_state = None
        return super().train(*args, **kwargs)

    def _held_out(self) -> HeldOut:
        if (data := self.eval_dataset) is None:
            return HeldOut(())
        with torch.random.fork_rng(devices=[]):
            own = self.get_eval_dataloader(next(iter(data)) if isinstance(data, dict) else None)
        # Reading Accelerate's loader would tell it that the training data had ended.
        size = self.args.per_device_eval_batch_size
        return HeldOut(DataLoader(own.dataset, size, collate_fn=own.collate_fn))

    def _validation_loss(self, held_out: HeldOut) -> Tensor:
        if not isinstance(batch := held_out.draw(), Mapping):
            raise TypeError(
                f"Tune needs evaluation batches that are dicts, got {type(batch).__name__}. "
                "With prompts alone, as under GRPO, give the term a goal or a fixed weight."
            )
        with restoring(self):  # a parent trainer may collect metrics in `compute_loss`
            self._window = counts.Window()
            return self.compute_loss(cast(nn.Module, self.model), self._prepare_inputs(dict(batch)))

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list, None]:
        """Fetch one optimizer step's batches, and settle how they are weighted."""
        batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, device)
        predivided = self._parent_predivides
        if self._parent_loss_is_a_term:  # computed and weighted as without the mix-in
            if predivided is None:
                takes_count = self.model_accepts_loss_kwargs and num_items is not None
                predivided = takes_count or self.compute_loss_func is not None
            by_count = predivided and num_items is not None
        else:
            num_items = None  # which makes the model's own loss a mean over its batch
            by_count = bool(batches) and isinstance(batches[0], Mapping)  # GRPO's are prompts
        mean_count = None  # of what `compute_loss` will be given, over `batches` and all ranks
        if by_count:
            own = torch.stack([counts.row_counts(x, self.model).sum() for x in batches]).mean()
            if counts.labels_of(batches[0]) is not None:
                own = own / self._parallel_size("cp")  # each sequence is yet to be split
            mean_count = self.accelerator.reduce(own.to(device), "mean")
        self._window = counts.Window(len(batches), mean_count, num_items, bool(predivided))
        return batches, None

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The objective's value; in training, weighted by this batch's share of the window."""
        if (size := self._parallel_size("sp")) > 1:
            raise ValueError(
                f"parallelism_config.sp_size must be 1, got {size}: DeepSpeed adds up the "
                "gradients of a sequence's parts, which would multiply each term's weight. "
                "Use context parallelism (cp_size) instead."
            )
        window = self._window if model.training else counts.Window()
        rows = counts.row_counts(inputs, self.model)
        share = window.share(rows.sum())
        replicated = self.args.n_gpu > 1 or isinstance(model, nn.DataParallel)

        if self.compute_terms is None:
            loss, outputs = self._parent_loss(model, inputs, return_outputs, window)
            loss = counts.pool_replicas(loss, rows) if replicated else loss
        elif self._parent_loss_is_a_term:
            forward = ForwardPass(model)
            with model.register_forward_hook(forward.keep, with_kwargs=True):
                own, outputs = self._parent_loss(model, inputs, return_outputs, window)
            own = own.mean() / torch.where(share > 0, share, 1.0)
            loss = self._weigh_terms(Outputs(forward, own), inputs, share)
        else:
            outputs = model(**inputs)
            if replicated and isinstance(outputs, dict) and outputs.get("loss") is not None:
                outputs["loss"] = counts.pool_replicas(outputs["loss"], rows)
            loss = self._weigh_terms(outputs, inputs, share)

        loss = loss * share
        if self.compute_loss_func is not None:
            loss = loss / window.length
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add `objective.metrics()` to the logs, as means since the last log, like the loss."""
        if "loss" in logs:
            logs.update(self.loss_objective.metrics(averaged=True))
        super().log(logs, start_time)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """Start the objective afresh with each new model, as in a hyperparameter search."""
        if self._initial_state is not None:
            self.loss_objective.load_state_dict(self._initial_state)
        return super().call_model_init(trial)

    @property
    def _parent_loss_is_a_term(self) -> bool:
        """Whether `outputs.loss` comes from another trainer's `compute_loss`, not the model."""
        inherited = super(ObjectiveTrainer, type(self)).compute_loss
        return self.compute_terms is not None and inherited is not Trainer.compute_loss

    def _parent_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool, window: counts.Window
    ) -> tuple[Tensor, Any]:
        """The parent's loss, not divided by the window's length, and its outputs if asked for."""
        result: Any = super().compute_loss(
            model,
            copy.copy(inputs),  # it may take the labels out
            return_outputs=return_outputs,
            num_items_in_batch=window.num_items,
        )
        loss, outputs = result if return_outputs else (result, None)
        return loss * window.length if window.predivided else loss, outputs

    def _weigh_terms(self, outputs: Any, inputs: dict[str, Any], share: Tensor) -> Tensor:
        """The objective's value. Each term is measured with the weight that its gradient gets."""
        terms = cast(Callable, self.compute_terms)(outputs, inputs)
        if not isinstance(terms, Mapping):
            raise TypeError(
                f"compute_terms must return a dict from name to loss, got {type(terms).__name__}. "
                "Return the terms themselves: the trainer calls the objective."
            )
        fields = outputs.values() if isinstance(outputs, Mapping) else [outputs]
        arrays = ModelOutputs(x for x in fields if isinstance(x, Tensor) and x.numel() > 1)
        return self.loss_objective(counts.with_count(terms, share), at=arrays)

    def _parallel_size(self, kind: str) -> int:
        return getattr(getattr(self.accelerator, "parallelism_config", None), f"{kind}_size", 1)

    # The file is written even for a submodule, since a model with adapters saves only those.
    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        args = self.args
        if args.should_save and (args.load_best_model_at_end or not args.save_only_model):
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = Path(self._get_output_dir(trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(self.loss_objective.state_dict(), folder / STATE_FILE)
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self._load_objective(checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._load_objective(cast(str, self.state.best_model_checkpoint))

    def _load_objective(self, checkpoint: str) -> None:
        if (path := Path(checkpoint, STATE_FILE)).exists():
            saved = torch.load(path, weights_only=True)
            self.loss_objective.load_state_dict(saved, strict=self.strict_loading)
        elif self._objective is not None or not self.loss_objective.report().steps:
            warnings.warn(
                f"{checkpoint} has no {STATE_FILE}, so the objective is not restored. To resume "
                "it too, save with ObjectiveTrainer and without save_only_model.",
                SetpointWarning,
                stacklevel=3,
            )

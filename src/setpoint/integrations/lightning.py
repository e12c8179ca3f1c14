"""Step, log and checkpoint an `Objective` under Lightning (`lightning` extra)."""
# ruff: noqa: E402

import inspect
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from setpoint._messages import SetpointWarning, require_extra

require_extra("lightning", "setpoint.integrations.lightning", "lightning")

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torchmetrics import Metric

from setpoint.integrations._held_out import HeldOut, restoring
from setpoint.integrations._shared import check_objective, objectives_in
from setpoint.objective import Objective

__all__ = ["ObjectiveCallback"]


class ObjectiveCallback(Callback):
    """Calls `objective.step()` after each batch in which an optimizer stepped, and logs it.

    That is once for a window of accumulated batches, for an LBFGS step and for a batch in which
    several optimizers step, and not for a step that float16 training skips.

    For `Tune`, it runs `validation_step` on batches from the first validation loader, and takes the
    loss that it returns. What that call logs, or adds to metrics and lists, is discarded.

    Args:
        objective: An objective that is not a submodule of the `LightningModule`. It is saved with
            the callback. By default, every objective that is a submodule; with several, their
            metrics are prefixed by their attribute names. Either way, the module's
            `strict_loading = False` lets a run resume with other terms.
        prefix: Put before each key of `objective.metrics()` in the logs.
    """

    def __init__(self, objective: Objective | None = None, *, prefix: str = "") -> None:
        check_objective(objective)
        self.objective = objective
        self.prefix = prefix
        self._by_prefix: dict[str, Objective] = {}
        self._step_before = 0
        self._is_strict = True
        self._undo = ExitStack()
        # A step that float16 training skips never reaches an optimizer, unless that is fused: it
        # is then told of the overflow by a tensor, `found_inf`.
        self._steps: list[tuple[Optimizer, Tensor | None]] = []

    @property
    def state_key(self) -> str:
        """Tells the callbacks of several objectives apart in a checkpoint."""
        terms = None if self.objective is None else sorted(self.objective.weights)
        return self._generate_state_key(prefix=self.prefix, terms=terms)

    def state_dict(self) -> dict[str, Any]:
        """The state of an objective that the module does not save."""
        return {} if self.objective is None else self.objective.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if self.objective is not None:
            self.objective.load_state_dict(state_dict, strict=self._is_strict)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Restore the objectives that the strategy has passed over."""
        inside = [x for x in pl_module.modules() if isinstance(x, Objective)]
        path = Path(str(trainer.ckpt_path))
        if inside and isinstance(trainer.strategy, ModelParallelStrategy) and path.is_file():
            _load_objectives(pl_module, path)
        is_saved = self.state_key in checkpoint["callbacks"] or self.objective in (None, *inside)
        self._is_strict = pl_module.strict_loading
        if (
            not is_saved
            and not self._is_strict
            and (state := self._nearest_state(trainer, checkpoint))
        ):
            self.load_state_dict(state)
        elif not is_saved and trainer.state.fn == TrainerFn.FITTING:
            warnings.warn(
                f"{path} has no state for {self.state_key}, so the objective is not restored. To "
                "resume it too, give the callback the terms and prefix that it was saved with, "
                "or set the module's strict_loading = False to keep the terms that match.",
                SetpointWarning,
                stacklevel=2,
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Find the objectives, and start to watch the optimizers."""
        found = objectives_in(pl_module) if self.objective is None else {"": self.objective}
        self._by_prefix = {
            self.prefix + (f"{path}/" if len(found) > 1 else ""): objective
            for path, objective in found.items()
        }
        for objective in found.values():
            objective.train()  # Lightning does not, and in eval() it would record nothing
            if objective._steering.layout.validated_slots:
                held_out = HeldOut(_validation_loader(trainer))
                objective._lent_validation = partial(_validation_loss, pl_module, held_out)
                self._undo.callback(setattr, objective, "_lent_validation", None)
        self._undo.enter_context(register_optimizer_step_post_hook(self._note_step))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Note how far the optimizers have come."""
        self._step_before = trainer.global_step
        self._steps.clear()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Step and log, if an optimizer has stepped."""
        # Lightning counts skipped steps, and none under `use_pl_optimizer=False`. Where it does
        # count one, the update may be made by an optimizer inside its own, as under DeepSpeed.
        counted = trainer.global_step != self._step_before
        stepped = any(not inf for x, inf in self._steps if counted or x in trainer.optimizers)
        if not (counted or stepped):
            return
        # `metrics()` waits for the device, so it is read only when it will be used.
        logs = trainer._logger_connector.should_update_logs or trainer.is_last_batch
        for prefix, objective in self._by_prefix.items():
            if stepped:
                objective.step()
            if logs:
                pl_module.log_dict(
                    {prefix + key: x for key, x in objective.metrics(averaged=True).items()}
                )

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """Stop watching the optimizers, and take the validation data back."""
        self._undo.close()
        self._steps.clear()

    on_exception = on_train_end

    def _note_step(self, optimizer: Optimizer, *args: Any) -> None:
        self._steps.append((optimizer, getattr(optimizer, "found_inf", None)))

    def _nearest_state(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """The unclaimed state with this prefix that has most of this objective's terms, if any."""
        stem = self._generate_state_key(prefix=self.prefix).removesuffix("}") + ","
        claimed = {callback.state_key for callback in trainer.callbacks}  # type: ignore[attr-defined]
        names = set(self.objective.weights if self.objective else ())

        def shared(state: dict[str, Any]) -> int:
            return len(names & {key.rpartition("/")[0] for key in state})

        saved = checkpoint["callbacks"].items()
        states = [
            x for key, x in saved if key.startswith(stem) and key not in claimed and shared(x)
        ]
        return max(states, key=shared, default={})


def _validation_loader(trainer: Trainer) -> Any:
    loop = trainer.fit_loop.epoch_loop.val_loop
    if trainer.enable_validation:
        loop.setup_data()  # which Lightning leaves until the first epoch that validates
    return () if loop._combined_loader is None else loop._combined_loader.flattened[0]


def _validation_loss(module: LightningModule, held_out: HeldOut) -> Tensor:
    trainer = module.trainer
    batch = module._on_before_batch_transfer(
        trainer.precision_plugin.convert_input(held_out.draw())
    )
    arguments = trainer.strategy.batch_to_device(batch), 0, 0  # the batch's and loader's indices
    metrics = [x for x in module.modules() if isinstance(x, Metric)]
    with restoring(module, *metrics):
        vars(module)["log"] = lambda *args, **kwargs: None
        for metric in metrics:
            metric.reset()  # which replaces the tensors that an update would change in place
        step = module.validation_step
        try:
            returned = step(*arguments[: len(inspect.signature(step).parameters)])
        except (RuntimeError, ValueError) as error:
            error.args = (f"{error} (Tune ran validation_step with grad, in training mode.)",)
            raise
    if (loss := returned.get("loss") if isinstance(returned, Mapping) else returned) is None:
        raise ValueError(
            f"validation_step must return its loss for Tune to follow, got {returned!r:.80}. "
            "Return the loss, or a dict with a 'loss', or pass validation= to the objective."
        )
    return loss


def _load_objectives(module: LightningModule, path: Path) -> None:
    """Load what `ModelParallelStrategy` leaves in a whole checkpoint: it reads only parameters."""
    # Lightning has just unpickled this file, under the user's own `weights_only`.
    saved = torch.load(path, map_location="cpu", mmap=True, weights_only=False)["state_dict"]
    for name, objective in objectives_in(module).items():
        own = {k.removeprefix(f"{name}."): x for k, x in saved.items() if k.startswith(f"{name}.")}
        objective.load_state_dict(own, strict=module.strict_loading)

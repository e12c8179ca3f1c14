"""Step, log and checkpoint an `Objective` under Lightning (`lightning` extra)."""

from typing import Any

from setpoint._messages import require_extra

require_extra("lightning", "setpoint.integrations.lightning", "lightning")

from lightning.pytorch import Callback, LightningModule, Trainer  # noqa: E402

from setpoint.integrations._shared import check_objective, loss_scale, objectives_in  # noqa: E402
from setpoint.objective import Objective  # noqa: E402

__all__ = ["ObjectiveCallback"]


class ObjectiveCallback(Callback):
    """Calls `objective.step()` after each batch in which an optimizer stepped, and logs it.

    That is once for a window of accumulated batches, for an LBFGS step and for a batch in which
    several optimizers step, and not for a step that float16 training skips.

    Args:
        objective: An objective that is not a submodule of the `LightningModule`. It is saved with
            the callback. By default, every objective that is a submodule; with several, their
            metrics are prefixed by their attribute names.
        prefix: Put before each key of `objective.metrics()` in the logs.
    """

    def __init__(self, objective: Objective | None = None, *, prefix: str = "") -> None:
        check_objective(objective)
        self.objective = objective
        self.prefix = prefix
        self._by_prefix: dict[str, Objective] = {}
        self._step_before = 0
        self._scale_before = 1.0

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
            self.objective.load_state_dict(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Find the objectives."""
        found = objectives_in(pl_module) if self.objective is None else {"": self.objective}
        self._by_prefix = {
            self.prefix + (f"{path}/" if len(found) > 1 else ""): objective
            for path, objective in found.items()
        }
        for objective in found.values():
            objective.train()  # Lightning does not, and in eval() it would record nothing

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Note how far the optimizers have come."""
        self._step_before, self._scale_before = trainer.global_step, _loss_scale(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Step and log, if an optimizer has stepped."""
        if trainer.global_step == self._step_before:
            return
        skipped = _loss_scale(trainer) < self._scale_before
        # `metrics()` waits for the device, so it is read only when it will be used.
        logs = trainer._logger_connector.should_update_logs or trainer.is_last_batch
        for prefix, objective in self._by_prefix.items():
            if not skipped:
                objective.step()
            if logs:
                pl_module.log_dict({prefix + key: x for key, x in objective.metrics().items()})


def _loss_scale(trainer: Trainer) -> float:
    return loss_scale(getattr(trainer.precision_plugin, "scaler", None))

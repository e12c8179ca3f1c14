"""Sees which optimizer steps change the parameters, without asking a `GradScaler`."""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle


class OptimizerSteps:
    """The steps of all optimizers in this process, between `start()` and `stop()`.

    A step that float16 training skips never reaches the optimizer, unless that is fused: it is
    then told of the overflow by a tensor, `found_inf`.
    """

    def __init__(self) -> None:
        self._seen: list[tuple[Optimizer, Tensor | None]] = []
        self._hook: RemovableHandle | None = None

    def start(self) -> None:
        self.stop()
        self._hook = register_optimizer_step_post_hook(self._record)

    def stop(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = None
        self.clear()

    def clear(self) -> None:
        self._seen.clear()

    def any_applied(self, among: Collection[Optimizer] | None) -> bool:
        """Whether a step was applied since `clear()`. Only a `found_inf` waits for the device."""
        return any(
            not found_inf
            for optimizer, found_inf in self._seen
            if among is None or optimizer in among
        )

    def _record(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
        self._seen.append((optimizer, getattr(optimizer, "found_inf", None)))
